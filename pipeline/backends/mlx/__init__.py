"""Apple's GPUs, through MLX's built-in operations only. Those run on a CPU too, where they are tested."""
