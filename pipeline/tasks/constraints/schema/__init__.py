"""Turns a user's JSON Schema into one that a grammar can enforce, a validator and an Arrow type."""
