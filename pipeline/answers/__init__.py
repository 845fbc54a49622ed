"""What a model is asked for, and how its tokens become columns."""
