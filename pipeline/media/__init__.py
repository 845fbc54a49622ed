"""From cells to pixels and samples. No model is known here."""
