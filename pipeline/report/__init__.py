"""What a run tells its user: progress, metrics, summaries and the report on the answers."""
