"""The CPU backend, over our C++ kernels."""
