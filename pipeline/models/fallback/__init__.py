"""Decoders that are not built in. They run as transformers' own modules, with our kernels in their linear layers."""
