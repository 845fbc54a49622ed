"""Finds, checks and reads a checkpoint's files."""
