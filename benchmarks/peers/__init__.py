"""Scripts that time one other engine. They import nothing of ours, so they run in its own environment."""
