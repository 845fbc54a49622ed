"""Tool calls in each model's own format: forcing one, and parsing those that it writes."""
