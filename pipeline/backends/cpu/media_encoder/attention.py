"""A media encoder's attention, on the decoder's kernels."""

from typing import Any

import numpy as np
import prefold_native as native
import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from pipeline.backends.host_sampling import Floats

ATTENTION_NAME = "prefold_encoder"
NOTHING = np.empty(0, np.int32)


class Attention:
    """Bidirectional attention from the causal kernel, by putting every query at the last key's position."""

    def __init__(self, kernels: native.Device, cache_dtype: str) -> None:
        self._kernels, self._cache_dtype = kernels, cache_dtype
        self._shape = (0, 0, 0)

    def __call__(self, qkv: Floats, seen: int, kv_heads: int, head_size: int, scale: float) -> Floats:
        tokens = len(qkv)
        page_size = -(-tokens // 16) * 16
        if page_size > self._shape[0] or (kv_heads, head_size) != self._shape[1:]:
            self._shape = page_size, kv_heads, head_size
            self._cache = native.LayerCache(*self._shape, self._cache_dtype)

        slots, zeros = np.arange(tokens, dtype=np.int32), np.zeros(tokens, np.int32)
        self._kernels.write_cache(self._cache, qkv, np.empty((tokens, 0), np.float32), slots, NOTHING, NOTHING)
        queries, positions = qkv[:, : -2 * kv_heads * head_size], zeros + (seen - 1)
        return self._kernels.attend(self._cache, queries, positions, zeros, zeros[:1], page_size, None, scale)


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
    if not (is_plain and (seen := keys_seen(attention_mask, len(key), key.shape[2]))):
        return sdpa_attention_forward(module, query, key, value, attention_mask, scaling=scaling, **more)
    scale = scaling or query.shape[3] ** -0.5
    packed = torch.cat([part.transpose(1, 2) for part in (query, key, value)], 2).flatten(2).numpy()
    rows = [module.native_attention(*row, key.shape[1], key.shape[3], scale) for row in zip(packed, seen, strict=True)]
    joined = rows[0][None] if len(rows) == 1 else np.stack(rows)
    return torch.from_numpy(joined).unflatten(2, (query.shape[1], -1)), None


def keys_seen(mask: Tensor | None, batch: int, keys: int) -> list[int] | None:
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
