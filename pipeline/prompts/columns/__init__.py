"""Finds the columns of a dataset that hold its prompts and name its LoRA adapters."""
