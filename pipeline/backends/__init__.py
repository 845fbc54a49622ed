"""The operations that models are written against, and their implementations for the CPU, torch and MLX."""
