"""Each backend's attention against plain torch."""

import random
from array import array
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.functional import rms_norm

from pipeline.backends.device import blocks, online_softmax
from pipeline.backends.specs import (
    Attention,
    KvCacheSpec,
    Rope,
)
from pipeline.backends.torch import flash
from pipeline.core.step import Step
from tests.support.hardware import DEVICES, TORCH, only
from tests.support.operations import backend_on, distance, given, noise, one_row


def random_step(rng, page_size):
    """Cold rows that share prefixes within the step, each ending in one query or a few. Also each query's history."""
    step, rows, pages = Step(page_size), [], iter(rng.sample(range(4000), 4000))
    for _ in range(rng.randint(1, 24)):
        table, history = rng.choice(rows) if rows and rng.random() < 0.8 else ([], [])
        shared = rng.choice([len(history), rng.randint(0, len(history))])
        length = shared + rng.choice([1, 1, 2, 9, 60])
        whole = shared // page_size
        own = table[:whole] + [next(pages) for _ in range(whole, -(-length // page_size))]
        slots = [own[at // page_size] * page_size + at % page_size for at in range(length)]
        step.copy_from.extend(step.slots[index] for index in history[whole * page_size : shared])
        step.copy_to.extend(slots[whole * page_size : shared])
        history = history[:shared] + list(range(len(step.slots), len(step.slots) + length - shared))
        step.tokens.extend([0] * (length - shared))
        step.positions.extend(range(shared, length))
        step.slots.extend(slots[shared:])
        step.table_starts.extend([len(step.pages)] * (length - shared))
        step.pages.extend(own)
        rows.append((own, history))
    return step, {index: history[: at + 1] for _, history in rows for at, index in enumerate(history)}


def rotated(heads, angles, scale):
    """RoPE over the first dimensions of [tokens, heads, size], by angles of [tokens, frequencies]."""
    half = angles.shape[1]
    pairs = torch.complex(heads[..., :half], heads[..., half : 2 * half]) * scale * torch.exp(1j * angles[:, None])
    return torch.cat([pairs.real, pairs.imag, heads[..., 2 * half :]], 2)


def expected_attention(qkv, step, histories, attention, rope, sinks=None):
    angles = torch.tensor(step.positions)[:, None] * torch.tensor(rope.frequencies)
    heads, kv_heads = qkv.unflatten(1, (-1, attention.cache.head_size)), attention.cache.kv_heads
    queries, keys, values = heads.split([attention.heads, kv_heads, kv_heads], 1)
    queries, keys = (rotated(x, angles, rope.scale) for x in (queries, keys))
    keys, values = (x.repeat_interleave(attention.heads // kv_heads, 1) for x in (keys, values))
    visible = torch.zeros(len(qkv), len(qkv), dtype=torch.bool)
    for index, history in histories.items():
        visible[index, history[-(attention.window or len(history)) :]] = True
    scores = torch.einsum("qhd,khd->hqk", queries, keys) * (attention.scale or queries.shape[2] ** -0.5)
    if attention.soft_cap:
        scores = attention.soft_cap * torch.tanh(scores / attention.soft_cap)
    scores = scores.masked_fill(~visible, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(qkv), 1)], 2)
    return torch.einsum("hqk,khd->qhd", scores.softmax(2)[:, :, : len(qkv)], values).flatten(1)


def check_attention(hardware, seed, dtype="float32", bound=1e-4, has_sinks=False, head_size=None, **features):
    rng = random.Random(seed)
    heads, kv_heads = rng.choice([(4, 4), (6, 2), (4, 1)])
    cache_spec = KvCacheSpec(kv_heads, head_size or rng.choice([16, 64]))
    attention = Attention(heads, cache_spec, rng.choice([None, None, 20]), **features)
    rope = Rope(tuple(50.0 ** (-2 * i / attention.cache.head_size) for i in range(attention.cache.head_size // 2)), 1.1)
    step, histories = random_step(rng, page_size=rng.choice([1, 4, 16]))
    step.logits_indexes = array("i", sorted(rng.choices(range(len(step.tokens)), k=20)))
    qkv = noise(len(step.tokens), (attention.heads + 2 * attention.cache.kv_heads) * attention.cache.head_size)
    sinks = 2 + 2 * noise(heads) if has_sinks else None
    expected = expected_attention(qkv, step, histories, attention, rope, sinks)

    backend = backend_on(hardware, [attention], dtype, scheduler={"share_attention": seed % 5 > 0})
    with backend.active():
        cache, paged = backend.caches.allocate(attention.cache, 4000 * step.page_size), backend.attention
        if hardware.name in TORCH:  # as unwritten memory may be
            cache.rows.fill_(torch.nan)
        batch, sinks = paged.prepare(step), backend.weights.sinks(sinks) if has_sinks else None
        queries = paged.write_kv(cache, given(hardware, qkv, dtype), batch, paged.rope_table(batch, rope))
        assert distance(paged.attend(cache, queries, paged.plan(batch, attention), sinks), expected) < bound
        only = list(step.logits_indexes)
        queries, plan = queries[backend.ops.upload(np.array(only))], paged.plan(batch, attention, only)
        assert distance(paged.attend(cache, queries, plan, sinks), expected[only]) < bound
    backend.close()


@pytest.mark.parametrize("seed", range(20))
def test_attention(hardware, seed):
    check_attention(hardware, seed)


@only(*DEVICES)
@pytest.mark.parametrize("seed", range(6))
def test_attention_in_16_bits(hardware, seed):
    check_attention(hardware, seed, "float16", bound=0.02)


@only(*DEVICES)
@pytest.mark.parametrize("seed", range(6))
def test_attention_cut_into_calls_by_its_bounds_on_memory(hardware, seed, monkeypatch):
    monkeypatch.setattr(blocks, "GATHERED_BYTES", 50_000)
    monkeypatch.setattr(blocks, "MAX_PRODUCTS", 1000)
    monkeypatch.setattr(flash, "GATHERED_BYTES", 25_000)
    monkeypatch.setattr(flash, "MAX_LAUNCHED_QUERIES", 10)
    check_attention(hardware, seed)


# Small steps: two in which only some rows share a prefix, without a window and with one, and one with no sharing.
FEW_SEEDS = [9, 33, 30]


@pytest.mark.parametrize("seed", FEW_SEEDS)
def test_attention_with_sinks(hardware, seed):
    check_attention(hardware, seed, has_sinks=True, scale=0.2 if seed % 2 else None)


@pytest.mark.parametrize("seed", FEW_SEEDS)
def test_attention_with_a_soft_cap(hardware, seed, monkeypatch):
    monkeypatch.setattr(online_softmax, "MAX_KEYS", 1)
    monkeypatch.setattr(online_softmax, "MIN_KEYS", 37)
    check_attention(hardware, seed, has_sinks=seed % 2 == 1, soft_cap=1.5, scale=0.2 if seed > 9 else None)


@only(*DEVICES)
@pytest.mark.parametrize("soft_cap", [None, 1.5])
def test_sinks_and_a_soft_cap_in_16_bits(hardware, soft_cap):
    check_attention(hardware, 33, "float16", bound=0.02, has_sinks=True, soft_cap=soft_cap)


@pytest.mark.parametrize("head_size", [256, 512])
def test_attention_with_wide_heads(hardware, head_size):
    check_attention(hardware, 6, head_size=head_size)


@pytest.mark.parametrize("causal", [False, True])
def test_a_causal_layer_ignores_bidirectional_spans(hardware, causal):
    attention, step = Attention(2, KvCacheSpec(1, 16), causal=causal), one_row(12, bidirectional=[(3, 6)])
    histories = {at: list(range(9 if 3 <= at < 9 and not causal else at + 1)) for at in range(12)}
    backend, qkv = backend_on(hardware, [attention]), noise(12, 64)
    with backend.active():
        cache, paged = backend.caches.allocate(attention.cache, 12), backend.attention
        batch = paged.prepare(step)
        queries = paged.write_kv(cache, given(hardware, qkv), batch, paged.rope_table(batch, Rope(())))
        found = paged.attend(cache, queries, paged.plan(batch, attention))
        assert distance(found, expected_attention(qkv, step, histories, attention, Rope(()))) < 1e-4
    backend.close()


PARTIAL = Rope((1.0, 0.6, 0.3, 0.1, 0.02), scale=1.2)
ROPES = {
    "none": Rope(()),
    "partial": PARTIAL,
    "with zeros": Rope((1.0, 0.3, *[0.0] * 6)),
    "interleaved axes": replace(PARTIAL, axes=(0, 1, 2, 0, 1)),
    "long": replace(PARTIAL, long_frequencies=(0.9, 0.4, 0.1, 0.03, 0.001)),
}


@pytest.mark.parametrize("name", ROPES)
def test_norms_and_rope_of_queries_and_of_the_stored_kv(hardware, name):
    """The KV is read as the lower tiers read it, so this also holds a head's dimensions to their natural order."""
    rope, attention, step = ROPES[name], Attention(2, KvCacheSpec(2, 16)), one_row(12, long_context=[(2, 3), (8, 4)])
    positions, frequencies = torch.arange(12)[:, None].repeat(1, 3), torch.tensor(rope.frequencies).repeat(12, 1)
    if rope.axes or not rope.frequencies:
        step.mrope_positions = [(4, [(4, 9, 5), (4, 7, 11), (5, 3, 8)])]
        positions[4:7] = torch.tensor(step.mrope_positions[0][1])
    if rope.long_frequencies:
        frequencies[[2, 3, 4, 8, 9, 10, 11]] = torch.tensor(rope.long_frequencies)
    angles = positions[:, list(rope.axes) or [0]] * frequencies
    qkv, weights, only = noise(12, 7, 16), noise(3, 16), [1, 4, 4, 6, 9]
    parts = zip(qkv.split([3, 2, 2], 1), weights, strict=True)
    queries, keys, values = (rms_norm(part, [16], weight, 0.1) for part, weight in parts)
    queries, keys = rotated(queries, angles, rope.scale).flatten(1), rotated(keys, angles, rope.scale)

    backend = backend_on(hardware, [attention])
    with backend.active():
        cache, paged = backend.caches.allocate(attention.cache, 12), backend.attention
        batch, norms = paged.prepare(step), [backend.weights.norm(weight, 0.1) for weight in weights]
        table = paged.rope_table(batch, rope)
        found = paged.write_kv(cache, given(hardware, qkv.flatten(1)), batch, table, tuple(norms[:2]), norms[2])
        assert distance(found.reshape(12, -1), queries) < 1e-4
        table = paged.rope_table(batch, rope, only)
        found = paged.rotate_queries(cache, given(hardware, qkv[only, :3].flatten(1)), table, norms[0])
        assert distance(found.reshape(5, -1), queries[only]) < 1e-4
        (stored,) = backend.caches.read([cache], range(12))()
        assert distance(stored.view(np.float32), torch.cat([keys, values], 1).flatten(1)) < 1e-4
    backend.close()
