"""torch has FlashAttention only for CUDA. This gives its operator a plain CPU form, so that our code around it runs."""

from contextlib import contextmanager
from itertools import pairwise

import torch


def reference(queries, keys, values, query_edges, key_edges, most_queries, most_keys, dropout, causal, debug, **window):
    assert query_edges.dtype == key_edges.dtype == torch.int32
    assert queries.dtype == keys.dtype == values.dtype
    assert all(x.dim() == 3 and x.stride(2) == 1 for x in (queries, keys, values))
    assert (query_edges[-1], key_edges[-1]) == (len(queries), len(keys))
    assert (query_edges.diff().max(), key_edges.diff().max()) == (most_queries, most_keys)
    assert not dropout
    assert queries.shape[2] <= 256

    keys, values = (x.float().repeat_interleave(queries.shape[1] // keys.shape[1], 1) for x in (keys, values))
    results, log_sums = [], []
    for (first, last), (start, end) in zip(pairwise(query_edges.tolist()), pairwise(key_edges.tolist()), strict=True):
        scores = torch.einsum("qhd,khd->hqk", queries[first:last].float(), keys[start:end]) / queries.shape[2] ** 0.5
        behind = torch.arange(end - (last - first), end)[:, None] - torch.arange(start, end)
        hidden = ((behind < 0) & causal) | (behind > window.get("window_size_left", end))
        scores = scores.masked_fill(hidden, -torch.inf)
        results.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), values[start:end]))
        log_sums.append(scores.logsumexp(-1))
    return torch.cat(results).to(queries.dtype), torch.cat(log_sums, 1), *(torch.empty(0) for _ in range(3))


@contextmanager
def flash_kernel_on_cpu(kernel=reference):
    library = torch.library.Library("aten", "IMPL", "CPU")
    library.impl("_flash_attention_forward", kernel)
    try:
        yield
    finally:
        library._destroy()
