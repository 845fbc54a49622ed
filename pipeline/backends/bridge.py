"""Moves arrays between torch, MLX and NumPy."""

from typing import Any

import torch


def to_mlx(arrays: Any, *, narrow: bool = False) -> Any:
    """Copy a tensor or a NumPy array, or a nest of them, into MLX."""
    import mlx.core as mx

    if isinstance(arrays, dict):
        return {key: to_mlx(item, narrow=narrow) for key, item in arrays.items()}
    if isinstance(arrays, list | tuple):
        return type(arrays)(to_mlx(item, narrow=narrow) for item in arrays)
    if isinstance(arrays, mx.array):
        return arrays
    tensor = torch.as_tensor(arrays).detach().cpu().contiguous()
    if tensor.dtype == torch.float64 and not narrow:
        raise TypeError("MLX would round float64 to float32. Pass narrow=True.")
    return mx.from_dlpack(tensor, copy=True)
