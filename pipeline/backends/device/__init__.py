"""What the MLX and torch backends share: steps are planned on the host in NumPy, and run on a device."""
