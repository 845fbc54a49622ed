"""The user's Jinja templates over a row's cells, and the sandbox that they run in."""
