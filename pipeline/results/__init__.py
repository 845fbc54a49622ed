"""The result folder: its parts, journal and lock, and what a job needs to resume in it."""
