"""Chat prompts: messages, tools, the model's chat template, and how it marks reasoning."""
