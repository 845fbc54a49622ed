"""OpenAI batch files: request lines in, response lines out."""
