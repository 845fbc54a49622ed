"""NVIDIA's GPUs, through torch. The same code runs on a CPU, where it is tested."""
