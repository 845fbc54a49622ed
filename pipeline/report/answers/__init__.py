"""What a job answered, how well, and how that compares with other jobs."""
