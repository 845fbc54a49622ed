"""Datasets in, result folders out."""
