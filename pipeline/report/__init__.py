"""What a run tells its user: progress, metrics, summaries and the sweep report."""
