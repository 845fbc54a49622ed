"""GGUF, llama.cpp's format, in which one file holds a model's weights, settings, tokenizer and chat template."""
