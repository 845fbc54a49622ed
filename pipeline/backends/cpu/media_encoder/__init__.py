"""Runs one of transformers' encoders of pictures or audio on our kernels and threads."""
