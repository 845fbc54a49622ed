"""Continuous batching: prompts in, generated tokens out."""
