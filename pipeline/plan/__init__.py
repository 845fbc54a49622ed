"""What a job will do, settled before it runs: its tasks, its fingerprint and its models."""
