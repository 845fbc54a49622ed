"""Paged attention on our Triton kernels: three launches for a layer, which are the write, the attention and its merge.

In a step where every row has one token, all shapes follow from the number of rows, so a CUDA graph can replay it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pipeline.backends.device.operations import Norm
from pipeline.backends.device.queries import Queries
from pipeline.backends.positions import in_long_context, in_window_pages, positions_by_axis, selection
from pipeline.backends.specs import Attention, Rope
from pipeline.backends.torch.arrays import TorchArrays
from pipeline.backends.torch.attention_tiles import TileSize, tile
from pipeline.backends.torch.caches import TorchPool
from pipeline.backends.torch.kernels import attention as kernels
from pipeline.backends.torch.kernels.cache_write import Heads, Rotation, Writes, write
from pipeline.core.step import Step

PROGRAMS_PER_PROCESSOR = 8  # two or three run at once, and several rounds of them even out their lengths
PROCESSORS_OF_A_CPU = 8  # for the interpreter


@dataclass
class Batch:
    step: Step
    queries: Queries
    pages: Tensor
    writes: Writes
    load_slots: Tensor | None
    finite: list[Tensor]  # one array for all layers, of whether each token's KV was finite


class Plan(NamedTuple):
    attention: Attention
    layout: kernels.Layout
    tables: kernels.Tables


class TritonAttention:
    name = "triton"

    def __init__(self, xp: TorchArrays, dtype: str, cache_dtype: str, share_prefixes: bool) -> None:
        self._xp, self._share_prefixes = xp, share_prefixes
        self._item_size = max(getattr(torch, name).itemsize for name in (dtype, cache_dtype))
        gpu = torch.cuda.get_device_properties(xp.device) if xp.device.type == "cuda" else None
        self._ample_programs = PROGRAMS_PER_PROCESSOR * (gpu.multi_processor_count if gpu else PROCESSORS_OF_A_CPU)

    def prepare(self, step: Step) -> Batch:
        return self._batch(step, self._xp.upload(np.ones((len(step.tokens), 1), np.bool_)))

    def prepare_windows(self, batch: Batch) -> Batch:
        return self._batch(in_window_pages(batch.step), batch.writes.finite)

    def rope_table(self, batch: Batch, rope: Rope, only: Sequence[int] | None = None) -> Rotation:
        step, count = batch.step, len(rope.frequencies)
        positions = np.column_stack([positions_by_axis(step), in_long_context(step)])[selection(only)]
        table = *rope.frequencies, *(rope.long_frequencies or rope.frequencies), *(rope.axes or [0] * count), rope.scale
        return Rotation(self._xp.upload(positions), self._xp.upload(np.array(table, np.float32)), count)

    def plan(self, batch: Batch, attention: Attention, only: Sequence[int] | None = None) -> Plan:
        queries = batch.queries if only is None else batch.queries.only(np.array(only, np.int64))
        if attention.causal:
            queries = replace(queries, last_keys=queries.positions)
        layout, count = kernels.layout_of(attention, batch.step.page_size, self._item_size), len(queries.positions)
        ample = -(-self._ample_programs // (layout.kv_heads * layout.head_tiles))
        size = TileSize(layout.block.rows // layout.tile_heads, layout.block.keys, ample)
        tiles, of_queries, is_decoding = tile(queries, attention, self._share_prefixes, size)
        if is_decoding:  # the program of an empty tile ends at once
            tiles = np.concatenate([tiles, np.zeros((size.most_tiles(count) - len(tiles), tiles.shape[1]), np.int32)])
        merges = is_decoding or bool(of_queries[:, -1].any())
        uploads = self._xp.upload(tiles), self._xp.upload(of_queries)
        # Always the bound, so that the profile run takes as much memory as any step.
        return Plan(attention, layout, kernels.Tables(*uploads, batch.pages, size.most_results(count), merges))

    def write_kv(
        self,
        cache: TorchPool,
        qkv: Tensor,
        batch: Batch,
        rope: Rotation,
        norms: tuple[Norm, Norm] | None = None,
        value_norm: Norm | None = None,
    ) -> Tensor:
        width = cache.rows.shape[1] // 2 * cache.rows.shape[2]
        queries, keys, values = qkv.split([qkv.shape[1] - 2 * width, width, width], 1)
        query_norm, key_norm = norms or (None, None)
        queries = queries if queries.shape[1] else keys  # the kernel needs some
        parts = Heads(queries, query_norm), Heads(keys, key_norm), Heads(values, value_norm)
        return write(cache.rows, parts, rope, batch.writes)

    def rotate_queries(self, cache: TorchPool, queries: Tensor, rope: Rotation, norm: Norm | None = None) -> Tensor:
        heads = Heads(queries, norm)
        no_writes = Writes(queries.new_empty(0, dtype=torch.int32), queries.new_empty(0, dtype=torch.bool))
        return write(cache.rows, (heads, heads, heads), rope, no_writes)

    def write_latent(
        self,
        cache: TorchPool,
        latent: Tensor,
        absorbed: Tensor,
        rope_parts: Sequence[Tensor],
        batch: Batch,
        rope: Rotation,
    ) -> Tensor:
        (tokens, rank), (of_queries, of_key) = latent.shape, rope_parts
        queries = torch.cat([absorbed.reshape(tokens, -1, rank), of_queries.unflatten(1, (-1, of_key.shape[1]))], 2)
        key = Heads(torch.cat([latent, of_key], 1))
        return write(cache.rows, (Heads(queries.flatten(1)), key, key), rope, batch.writes, rope_start=rank)

    def attend(self, cache: TorchPool, queries: Tensor, plan: Plan, sinks: Tensor | None = None) -> Tensor:
        return kernels.attend(cache.rows, queries, plan.tables, plan.layout, plan.attention, sinks)

    def _batch(self, step: Step, finite: Tensor) -> Batch:
        xp = self._xp
        load_slots = xp.upload(np.array(step.load_slots, np.int64)) if step.load_slots else None
        pages, writes = xp.upload_ragged(np.asarray(step.pages)), Writes(xp.upload(_writes(step)), finite)
        return Batch(step, Queries.of(step), pages, writes, load_slots, [finite])


def _writes(step: Step) -> NDArray[np.int32]:
    """The source and slot of each token, and then of each copy. A slot that the step writes is named by its token."""
    slots, originals = np.array(step.slots, np.int32), np.array(step.copy_from, np.int32)
    own = np.stack([np.arange(len(slots), dtype=np.int32), slots], 1)
    if not step.copy_from:
        return own
    order = slots.argsort()
    nearest = order[np.searchsorted(slots, originals, sorter=order).clip(max=len(slots) - 1)]
    sources = np.where(slots[nearest] == originals, nearest, ~originals)
    return np.concatenate([own, np.stack([sources, np.array(step.copy_to)], 1, dtype=np.int32)])
