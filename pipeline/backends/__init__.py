"""The operations that a model is written against, and their implementations."""
