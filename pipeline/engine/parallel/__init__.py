"""One model spread over several processes, each with a GPU."""
