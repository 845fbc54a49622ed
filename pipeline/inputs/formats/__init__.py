"""A reader for each file format. `registry.py` lists them."""
