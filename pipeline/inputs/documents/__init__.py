"""The text of a document, with a module for each kind of file. `formats/documents.py` makes rows of them."""
