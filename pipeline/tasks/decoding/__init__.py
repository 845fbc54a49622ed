"""Text generation for one row: its sampling options, constraint and stop conditions, and the parsing of its output."""
