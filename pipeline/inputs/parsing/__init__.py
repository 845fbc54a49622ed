"""The parsing that file formats build on: decoding text, finding a header, and typing JSON."""
