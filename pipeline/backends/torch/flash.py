"""Attention through FlashAttention's variable-length kernel, which returns each query's log-sum-exp.

So a group's prefix is one segment, read once for all its queries, and its result is merged with each row's own. Those
segments and the decode rows need no mask, and go in one call. Chunks of prompts go in a causal one.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pipeline.backends.device.arrays import Arrays
from pipeline.backends.device.blocks import keys_within
from pipeline.backends.device.queries import Integers, Queries, ranges
from pipeline.backends.specs import Attention, KvCacheSpec

MAX_HEAD_SIZE = 256
GATHERED_BYTES = 512 * 2**20
# The kernel launches every segment with room for the most queries of any. Past this, prefixes get a call of their own.
MAX_LAUNCHED_QUERIES = 2**19


class Call(NamedTuple):
    queries: Tensor  # indexes
    keys: Tensor  # slots
    query_edges: Tensor
    key_edges: Tensor
    most_queries: int
    most_keys: int
    causal: bool


class Plan(NamedTuple):
    calls: list[Call]
    window: int | None
    # Where each query's two results lie among those of the calls. Without a prefix both are its own.
    own: Tensor
    shared: Tensor | None


class FlashAttention:
    def __init__(self, xp: Arrays, name: str) -> None:
        self._xp = xp
        self.name = name

    def computes(self, attention: Attention) -> bool:
        """Whether it computes this attention. torch's operator has no argument for a soft cap."""
        cache = attention.cache
        return isinstance(cache, KvCacheSpec) and cache.head_size <= MAX_HEAD_SIZE and not attention.soft_cap

    def plan(self, queries: Queries, attention: Attention, share: bool) -> Plan:
        runs, upload = queries.runs(attention, share), self._xp.upload
        leaders = np.flatnonzero(np.diff(runs.group, prepend=-1))
        counts, none = np.add.reduceat(runs.size, leaders), np.zeros_like(leaders)
        # A segment is a column: its first query, its number of queries, its page table, and its span of keys.
        prefixes = np.stack([runs.first[leaders], counts, runs.table[leaders], none, runs.shared[leaders]])
        prefixes = prefixes[:, runs.shared[leaders] > 0]
        suffixes = np.stack([runs.first, runs.size, runs.table, runs.start, runs.end])
        whole = np.hstack([prefixes, suffixes[:, runs.size == 1]])
        causal = suffixes[:, runs.size > 1]

        group = attention.heads // attention.cache.kv_heads
        most_keys = keys_within(GATHERED_BYTES, attention)
        lopsided = whole.shape[1] * whole[1].max(initial=0) * group > MAX_LAUNCHED_QUERIES
        parts = np.hsplit(whole, [prefixes.shape[1]]) if lopsided else [whole]
        calls = [call for part in parts for call in self._calls(queries, part, most_keys, group, causal=False)]
        calls += self._calls(queries, causal, most_keys, 1, causal=True)
        answered, merged = ranges(*np.hstack([whole, causal])[:2]), prefixes[1].sum()
        own = np.empty_like(queries.positions)
        own[answered[merged:]] = np.arange(merged, len(answered))
        shared = own.copy()
        shared[answered[:merged]] = np.arange(merged)
        return Plan(calls, attention.window, upload(own), upload(shared) if merged else None)

    def attend(self, pool: Tensor, queries: Tensor, plan: Plan, sinks: Tensor | None = None) -> Tensor:
        parts = [_run(pool, queries, call, plan.window) for call in plan.calls]
        results: Tensor = self._xp.concatenate([result for result, _ in parts], 0)
        if plan.shared is None and sinks is None:
            return results[plan.own]
        sums: Tensor = self._xp.concatenate([log_sum for _, log_sum in parts], 0)
        result = results[plan.own].float()
        if plan.shared is not None:
            prefix_share = torch.sigmoid(sums[plan.shared] - sums[plan.own]).unsqueeze(2)
            result = result.lerp(results[plan.shared].float(), prefix_share)
        if sinks is not None:  # a sink has no value, so it only takes its share of the softmax from the keys
            result = result * torch.sigmoid(_whole_log_sums(sums, plan) - sinks).unsqueeze(2)
        return result.to(queries.dtype)

    def _calls(self, queries: Queries, segments: Integers, most_keys: int, group: int, causal: bool) -> list[Call]:
        """The calls for these segments: one, unless the keys that it gathers would pass the bound on memory."""
        upload, calls = self._xp.upload, []
        lengths = segments[4] - segments[3]
        cuts = np.flatnonzero(np.diff(np.cumsum(lengths) // most_keys)) + 1
        for first, count, table, start, end in np.hsplit(segments, cuts) if segments.size else []:
            sizes = count * group, end - start
            query_edges, key_edges = (upload(np.append(0, np.cumsum(size)).astype(np.int32)) for size in sizes)
            indexes, slots = upload(ranges(first, count)), upload(queries.slots(table, start, end))
            calls.append(Call(indexes, slots, query_edges, key_edges, int(sizes[0].max()), int(sizes[1].max()), causal))
        return calls


def _whole_log_sums(sums: Tensor, plan: Plan) -> Tensor:
    """Each query's log-sum-exp over its prefix and its own keys together."""
    own = sums[plan.own]
    if plan.shared is None:
        return own
    has_prefix = (plan.shared != plan.own).unsqueeze(1)
    return torch.where(has_prefix, own.logaddexp(sums[plan.shared]), own)


def _run(pool: Tensor, all_queries: Tensor, call: Call, window: int | None) -> tuple[Tensor, Tensor]:
    keys, values = pool[call.keys].to(all_queries.dtype).chunk(2, 1)
    queries, kv_heads = all_queries[call.queries], keys.shape[1]
    tokens, heads, size = queries.shape
    if not call.causal:  # a KV head's query heads become more queries, so that the kernel reads it once
        queries = queries.unflatten(1, (kv_heads, -1)).transpose(1, 2).reshape(-1, kv_heads, size)
    # The operator behind `varlen_attn`, whose arguments change less between releases. Causal is aligned at the end.
    result, log_sums, *_ = torch.ops.aten._flash_attention_forward(
        *(queries, keys, values, call.query_edges, call.key_edges, call.most_queries, call.most_keys),
        dropout_p=0.0,
        is_causal=call.causal,
        return_debug_mask=False,
        **({"window_size_left": window - 1, "window_size_right": 0} if window and call.causal else {}),
    )
    if call.causal:
        return result, log_sums.T
    result = result.unflatten(0, (tokens, -1)).transpose(1, 2).reshape(tokens, heads, size)
    return result, log_sums.unflatten(1, (tokens, -1)).transpose(0, 1).reshape(tokens, heads)
