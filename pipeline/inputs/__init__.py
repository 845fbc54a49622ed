"""Datasets: finding their files, and reading them as Arrow batches of one schema."""
