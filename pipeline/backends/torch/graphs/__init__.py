"""CUDA graphs: a decode step's forward pass is captured once, and later steps of its size replay it in one launch."""
