"""From a row's cells to token ids, and from generated tokens back to text."""
