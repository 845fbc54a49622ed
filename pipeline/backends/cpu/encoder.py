"""Puts our matrix and attention kernels into one of transformers' encoders. torch keeps the small operations."""

from collections.abc import Callable
from typing import Any

import numpy as np
import prefold_native as native
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

ATTENTION_NAME = "prefold_encoder"
NOTHING = np.empty(0, np.int32)


class _Linear(nn.Module):
    def __init__(self, kernels: native.Device, matrix: native.Matrix, original: nn.Linear) -> None:
        super().__init__()
        self._kernels = kernels
        self._matrix = matrix
        # Some modules ask a layer for its sizes, or its weight for its type.
        self.in_features, self.out_features, self.weight = original.in_features, original.out_features, torch.empty(0)

    def forward(self, x: Tensor) -> Tensor:
        product = self._kernels.linear(x.reshape(-1, x.shape[-1]).float().contiguous().numpy(), self._matrix)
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
    attention_mask: Tensor | None = None,
    scaling: float | None = None,
    **more: Any,
) -> tuple[Tensor, None]:
    """Our kernel for plain attention both ways, and torch's for any other."""
    is_causal = getattr(module, "is_causal", True) if more.get("is_causal") is None else more["is_causal"]
    is_plain = query.shape[2:] == key.shape[2:] == value.shape[2:] and query.shape[3] % 2 == 0 and not is_causal
    is_plain &= more.get("position_bias") is None and more.get("softcap") is None
    if not (is_plain and (seen := _keys_seen(attention_mask, len(key), key.shape[2]))):
        return sdpa_attention_forward(module, query, key, value, attention_mask, scaling=scaling, **more)
    scale = scaling or query.shape[3] ** -0.5
    return torch.stack(
        [module.native_attention(*row, scale) for row in zip(query, key, value, seen, strict=True)]
    ), None


def _keys_seen(mask: Tensor | None, batch: int, keys: int) -> list[int] | None:
    """How many keys the queries of each sequence see, if the mask does no more than hide the last ones."""
    if mask is None:
        return [keys] * batch
    if mask.ndim != 4 or (mask.is_floating_point() and ((mask != 0) & (mask > torch.finfo(mask.dtype).min)).any()):
        return None
    visible = (mask == 0 if mask.is_floating_point() else mask).expand(batch, -1, -1, keys)
    seen = visible[:, :1, :1].sum(-1, keepdim=True)
    return seen.flatten().tolist() if seen.all() and (visible == (torch.arange(keys) < seen)).all() else None


AttentionInterface.register(ATTENTION_NAME, _attend)
AttentionMaskInterface.register(ATTENTION_NAME, sdpa_mask)


def swap_kernels(encoder: nn.Module, kernels: native.Device, pack: Callable[..., native.Matrix]) -> None:
    """`pack` takes a list of weights and a list of biases."""
    attention = _Attention(kernels)
    for module in list(encoder.modules()):
        module.native_attention = attention  # type: ignore[assignment]
        if getattr(config := getattr(module, "config", None), "_attn_implementation", None) == "sdpa":
            config._attn_implementation_internal = ATTENTION_NAME  # type: ignore[union-attr]
        for name, child in module.named_children():
            if type(child) is nn.Linear:  # the owner of a subclass may read its weight
                matrix = pack([child.weight], [] if child.bias is None else [child.bias])
                setattr(module, name, _Linear(kernels, matrix, child))
