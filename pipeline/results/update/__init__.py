"""`output.update=true`: keeps the answers of a changed dataset's unchanged rows. docs/updates.md describes it."""
