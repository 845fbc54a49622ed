"""Turns a user's JSON Schema into one that a grammar can enforce, a validator and an Arrow type.

The passes, in order: `references`, `normalize`, `unsupported_keywords`, `relax` if it is needed, and `close_objects`.
"""
