"""Checkpoints, and architectures written once against the backend protocol."""
