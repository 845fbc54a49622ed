"""Constrained decoding: JSON schemas, regexes and grammars as masks on the next token."""
