"""Measures speed, memory and quality. docs/performance.md has the commands and the figures."""
