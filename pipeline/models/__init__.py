"""Reads checkpoints, and runs their models through the backend protocols."""
