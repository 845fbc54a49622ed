"""Reads and decodes the images, audio and video that cells name or hold. Nothing here depends on a model."""
