"""The trial of Triton's attention: one small step with every kind of work in it, held to stock PyTorch in float32."""

from array import array
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from pipeline.backends.device.operations import DeviceOperations, Norm
from pipeline.backends.specs import Attention, LatentCacheSpec, Rope
from pipeline.backends.torch.arrays import TorchArrays
from pipeline.backends.torch.attention import StockAttention, TorchAttention
from pipeline.backends.torch.caches import TorchPool
from pipeline.backends.torch.trials import TOLERANCES, agree
from pipeline.core.step import Step

if TYPE_CHECKING:
    from pipeline.backends.torch.triton_attention import TritonAttention

PREFIX = 272  # long enough to be split
WINDOW = 24
SHARPNESS = 2.0  # the spread of the scores, and their cap. A flat softmax would hide a wrong key


def trial_shape(layer: Attention) -> Attention:
    """What the kernels are compiled for. A layer's other settings are their arguments, and the trial has its own."""
    scale = SHARPNESS * layer.cache.head_size**-0.5
    return Attention(layer.heads, layer.cache, scale=scale, soft_cap=SHARPNESS if layer.soft_cap else None)


class AttentionTrial:
    def __init__(self, xp: TorchArrays, shape: Attention, page_size: int, dtype: str, cache_dtype: str) -> None:
        self._xp, self._shape, self._step = xp, shape, _step(page_size)
        self._dtype, self._cache_dtype = getattr(torch, dtype), getattr(torch, cache_dtype)
        self._stock = TorchAttention(DeviceOperations(xp, "float32"), "float32", False, StockAttention(xp))
        self._generator = torch.Generator().manual_seed(0)

    def agrees(self, kernels: "TritonAttention") -> bool:
        """Both attend over what the kernels wrote, so that its rounding is not counted twice."""
        if self._xp.device.type == "cpu" and self._dtype == torch.bfloat16:
            raise ValueError("Triton's interpreter has no bfloat16, so it needs another hardware.dtype")
        shape, step, stock, spec = self._shape, self._step, self._stock, self._shape.cache
        pool = self._noise((max(step.pages) + 1) * step.page_size, *spec.slot_shape).to(self._cache_dtype)
        cache, stock_cache = TorchPool(pool), TorchPool(pool.to(torch.float32, copy=True))
        batch, stock_batch = kernels.prepare(step), stock.prepare(step)
        given = self._noise(len(step.tokens), (shape.heads + spec.slot_shape[0]) * spec.head_size)
        weights = 1 + self._noise(3, spec.head_size) / 4
        queries = write(kernels, shape, cache, batch, given, weights)
        expected = write(stock, shape, stock_cache, stock_batch, given.float(), weights.float()).flatten(1)
        coarser = max(self._dtype, self._cache_dtype, key=TOLERANCES.__getitem__)
        if not (agree(queries, expected) and agree(pool, stock_cache.rows, coarser) and batch.finite[0].all()):
            return False

        stock_cache = TorchPool(pool.to(self._dtype).float())
        for attention, sinks in (shape, None), (replace(shape, window=WINDOW), 4 + self._noise(shape.heads)):
            found = kernels.attend(cache, queries, kernels.plan(batch, attention), sinks)
            plan, stock_sinks = stock.plan(stock_batch, attention), None if sinks is None else sinks.float()
            if not agree(found, stock.attend(stock_cache, queries.float(), plan, stock_sinks)):
                return False
        return True

    def _noise(self, *shape: int) -> Tensor:
        return torch.randn(*shape, generator=self._generator).to(self._xp.device, self._dtype)


def write(paged: Any, shape: Attention, cache: TorchPool, batch: Any, given: Tensor, weights: Tensor) -> Any:
    """Store a projection with every norm and a multimodal RoPE, and return its queries."""
    spec, heads = shape.cache, shape.heads
    rank = spec.rank if isinstance(spec, LatentCacheSpec) else 0
    half = (spec.head_size - rank) // 2
    rope = Rope(tuple(1e4 ** (-at / half) for at in range(half)), 1.1, tuple(at % 3 for at in range(half)))
    table = paged.rope_table(batch, rope)
    if rank:
        latent, absorbed, *rope_parts = given.split([rank, heads * rank, heads * 2 * half, 2 * half], 1)
        return paged.write_latent(cache, latent, absorbed, rope_parts, batch, table)
    query_norm, key_norm, value_norm = (Norm(weight.clone(), 0.1, None) for weight in weights)
    return paged.write_kv(cache, given, batch, table, (query_norm, key_norm), value_norm)


def _step(page_size: int) -> Step:
    """Two decoding rows over one prefix, of which the second copies old and new slots of the first, and a prompt."""
    step, shared = Step(page_size), -(-PREFIX // page_size)
    prefix, slots = shared * page_size, []
    for pages, start, end in (shared, prefix + 2, prefix + 3), (shared, prefix + 3, prefix + 4), (0, 50, 69):
        unused = max(step.pages, default=shared) + 1
        table = [*range(pages, 0, -1), *range(unused, unused - pages + -(-end // page_size))]
        slots.append(array("i", [table[at // page_size] * page_size + at % page_size for at in range(end)]))
        step.tokens.extend([0] * (end - start))
        step.positions.extend(range(start, end))
        step.slots += slots[-1][start:]
        step.table_starts.extend([len(step.pages)] * (end - start))
        step.pages.extend(table)
    step.copy_from, step.copy_to = slots[0][prefix:], slots[1][prefix:-1]
    step.bidirectional = [(5, 4)]
    step.mrope_positions = [(1, [(1_000_003, 130_001, 7)])]  # a fast sine goes wrong at such angles
    return step
