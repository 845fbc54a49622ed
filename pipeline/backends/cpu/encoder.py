"""Puts our matrix and attention kernels into one of transformers' encoders. torch keeps the small operations."""

from collections.abc import Callable
from typing import Any

import numpy as np
import prefold_native as native
import torch
from torch import Tensor, nn
from transformers import AttentionInterface

ATTENTION_NAME = "prefold_encoder"
NOTHING = np.empty(0, np.int32)


class _Linear(nn.Module):
    def __init__(self, kernels: native.Device, matrix: native.Matrix) -> None:
        super().__init__()
        self._kernels = kernels
        self._matrix = matrix

    def forward(self, x: Tensor) -> Tensor:
        product = self._kernels.linear(x.reshape(-1, x.shape[-1]).contiguous().numpy(), self._matrix)
        return torch.from_numpy(product).reshape(*x.shape[:-1], -1)


class _Attention:
    """Bidirectional attention from the decoder's causal kernel, by putting every query at the last key's position."""

    def __init__(self, kernels: native.Device) -> None:
        self._kernels = kernels
        self._shape = (0, 0, 0)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, seen: int, scale: float) -> Tensor:
        heads, tokens, size = query.shape
        page_size = -(-tokens // 16) * 16
        if page_size > self._shape[0] or (len(key), size) != self._shape[1:]:
            self._shape = page_size, len(key), size
            self._cache = native.LayerCache(*self._shape, "float32")

        qkv = torch.cat([part.transpose(0, 1) for part in (query, key, value)], 1).flatten(1).numpy()
        no_rope = np.repeat(np.array([[1, 0]], np.float32), size // 2, 1).repeat(tokens, 0)
        slots, zeros = np.arange(tokens, dtype=np.int32), np.zeros(tokens, np.int32)
        self._kernels.write_cache(self._cache, qkv, no_rope, slots, NOTHING, NOTHING)
        queries, positions = qkv[:, : heads * size], zeros + (seen - 1)
        result = self._kernels.attend(self._cache, queries, positions, zeros, zeros[:1], page_size, None, scale)
        return torch.from_numpy(result).reshape(tokens, heads, size)


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None,
    **_: Any,
) -> tuple[Tensor, None]:
    seen = key.shape[2] if attention_mask is None else int(attention_mask.sum())
    assert len(query) == 1, "items are encoded one by one"
    assert attention_mask is None or attention_mask.flatten()[:seen].all(), "a mask may hide only the last keys"
    return module.native_attention(query[0], key[0], value[0], seen, scaling or query.shape[3] ** -0.5)[None], None


AttentionInterface.register(ATTENTION_NAME, _attend)


def swap_kernels(encoder: nn.Module, kernels: native.Device, pack: Callable[..., native.Matrix]) -> None:
    """`pack` takes a list of weights and a list of biases."""
    attention = _Attention(kernels)
    for module in list(encoder.modules()):
        module.native_attention = attention  # type: ignore[assignment]
        if config := getattr(module, "config", None):
            config._attn_implementation = ATTENTION_NAME
        for name, child in module.named_children():
            if isinstance(child, nn.Linear):
                matrix = pack([child.weight], [] if child.bias is None else [child.bias])
                setattr(module, name, _Linear(kernels, matrix))
