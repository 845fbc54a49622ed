"""From a row's cells to the token ids of its prompt. Start at `builder.PromptBuilder`."""
