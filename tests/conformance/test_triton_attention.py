"""Triton's attention and cache write: each feature once in the interpreter, and a real model's sizes on a GPU.

`make test-exhaustive` runs the rest of this folder in the interpreter too.
"""

from array import array
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from pipeline.backends.specs import Attention, KvCacheSpec, LatentCacheSpec, Rope
from pipeline.backends.torch.attention_trial import AttentionTrial, trial_shape
from pipeline.backends.torch.trials import Trials
from pipeline.core.step import Step
from tests.conformance import test_attention as attention_tests
from tests.conformance.test_attention import check_attention
from tests.support.engines import random_tokens
from tests.support.hardware import only, slow_on
from tests.support.operations import backend_on, given, noise, one_row
from tests.support.parity import logprob_errors, save_named

SMALL = Attention(2, KvCacheSpec(1, 16))


@pytest.fixture(autouse=True)
def without_trials(hardware, monkeypatch):
    """These tests are the check of the kernels, and the interpreter would take long to make it twice."""
    if hardware.name == "torch triton":
        monkeypatch.setattr(Trials, "fault", lambda *_: "")


@only("torch triton")
def test_rows_that_share_prefixes_within_a_step(hardware):
    check_attention(hardware, 33, has_sinks=True, soft_cap=1.5, scale=0.2, head_size=24)


@slow_on("torch triton")
@pytest.mark.parametrize(
    ("seed", "dtype", "bound"), [(9, "float32", 1e-4), (30, "float16", 0.02), (6, "float16", 0.02)]
)
def test_more_steps(hardware, seed, dtype, bound):
    check_attention(hardware, seed, dtype, bound, has_sinks=seed == 9)


@only("torch triton")
@pytest.mark.parametrize("name", attention_tests.ROPES)
def test_norms_and_rope(hardware, name):
    attention_tests.test_norms_and_rope_of_queries_and_of_the_stored_kv(hardware, name)


@only("torch triton")
@pytest.mark.parametrize("causal", [False, True])
def test_bidirectional_spans(hardware, causal):
    attention_tests.test_a_causal_layer_ignores_bidirectional_spans(hardware, causal)


@slow_on("torch triton", "cuda")
@pytest.mark.parametrize(
    ("layer", "page_size", "dtype", "cache_dtype"),
    [
        (Attention(14, KvCacheSpec(2, 80)), 5, "float16", "float16"),
        (Attention(3, KvCacheSpec(3, 128)), 1, "float16", "float16"),
        (Attention(2, KvCacheSpec(1, 256), soft_cap=50), 512, "float16", "float32"),
        (Attention(71, KvCacheSpec(1, 64)), 16, "float16", "float16"),  # more heads than a tile has rows
        (Attention(2, KvCacheSpec(1, 512)), 16, "float16", "float16"),
        (Attention(4, LatentCacheSpec(512, 576)), 16, "float16", "float16"),
        (Attention(4, LatentCacheSpec(24, 32)), 16, "float32", "float16"),
    ],
)
def test_heads_of_every_form(hardware, layer, page_size, dtype, cache_dtype):
    backend = backend_on(hardware, [layer], dtype, cache={"dtype": cache_dtype, "page_size": page_size})
    assert backend.attention.name == "triton"
    with backend.active():
        trial = AttentionTrial(backend.ops.xp, trial_shape(layer), page_size, dtype, cache_dtype)
        assert trial.agrees(backend.attention)


@slow_on("torch triton")
@pytest.mark.parametrize(
    "name", ["qwen3 windows", "llama4_text", "gpt_oss", "gemma2", "gemma4_text small", "deepseek_v3", "starcoder2"]
)
def test_models_give_transformers_logprobs(hardware, tmp_path, name):
    path, tokens = save_named(name, tmp_path), random_tokens(40, seed=1)
    engine = hardware.engine(path, scheduler={"chunk_tokens": 37}, cache={"page_size": 4})
    assert logprob_errors(engine, path, [tokens, [*tokens[:34], 5]], 2).max() < 5e-4


def written(hardware, step, qkv, rope=None, slots=32):
    """The pool, which held ones, the queries and the flags."""
    backend = backend_on(hardware, [SMALL], cache={"dtype": "float16"})
    with backend.active():
        cache, paged = backend.caches.allocate(SMALL.cache, slots), backend.attention
        cache.rows.fill_(1)
        batch = paged.prepare(step)
        queries = paged.write_kv(cache, given(hardware, qkv), batch, paged.rope_table(batch, rope or Rope(())))
        return cache.rows.flatten(1).cpu(), queries.cpu(), torch.cat(batch.finite, 1).all(1).tolist()


@only("torch triton", "cuda")
def test_kv_that_is_not_finite_is_flagged_and_never_stored(hardware):
    qkv = noise(6, 64)
    qkv[0, 3], qkv[1, 40], qkv[2, 60], qkv[5, 40] = torch.nan, torch.nan, 1e5, torch.nan  # 1e5 is past float16
    step = replace(
        one_row(6), slots=array("i", [0, 1, 2, 3, 4, -1]), copy_from=array("i", [1]), copy_to=array("i", [9])
    )
    pool, _, finite = written(hardware, step, qkv)
    assert finite == [True, False, False, True, True, True]
    assert pool.isfinite().all()
    assert torch.equal(pool[9], pool[1])
    assert (pool[5:9] == 1).all()
    assert (pool[10:] == 1).all()  # the last token pads the step


@only("torch triton", "cuda")
def test_no_copy_waits_for_a_write(hardware, monkeypatch):
    """A GPU runs programs in any order, and the interpreter in the order of the writes. So those are turned round."""
    from pipeline.backends.torch import triton_attention

    writes, qkv = triton_attention._writes, noise(20, 64)
    monkeypatch.setattr(triton_attention, "_writes", lambda step: writes(step)[::-1].copy())
    pool, *_ = written(hardware, one_row(20, copy_from=array("i", [0, 25]), copy_to=array("i", [30, 31])), qkv)
    assert torch.equal(pool[30], qkv[0, 32:].half())
    assert (pool[31] == 1).all()


@only("torch triton", "cuda")
def test_angles_are_accurate_at_long_positions(hardware):
    positions, rope, qkv = [131_071, 1_000_003, 9_999_999], Rope(tuple(0.6**at for at in range(8))), noise(3, 64)
    _, queries, _ = written(hardware, replace(one_row(3), positions=array("i", positions)), qkv, rope)
    angles = (torch.tensor(positions)[:, None] * torch.tensor(rope.frequencies)).double()
    expected = attention_tests.rotated(qkv[:, :32].view(3, 2, 16).double(), angles, 1.0)
    assert (queries - expected.flatten(1)).abs().max() < 1e-5


def check_decoding(hardware, layer, dtype, rows, prefix, own, first_page=0):
    """Rows over one prefix, in a pool that is NaN wherever they have no key."""
    size, spec, step = 16, layer.cache, Step(16)
    shared, each, length = prefix // size, -(-own // size), prefix + own
    tables = np.hstack([np.tile(np.arange(shared), (rows, 1)), shared + np.arange(rows * each).reshape(rows, each)])
    slots = ((first_page + tables)[:, :, None] * size + np.arange(size)).reshape(rows, -1)[:, :length]
    step.pages.extend((first_page + tables).ravel().tolist())
    step.tokens, step.positions = array("i", [0] * rows), array("i", [length - 1] * rows)
    step.slots, step.table_starts = array("i", slots[:, -1]), array("i", range(0, tables.size, tables.shape[1]))
    backend = backend_on(hardware, [layer], dtype)
    assert backend.attention.name == "triton"
    with backend.active():
        cache, paged = backend.caches.allocate(spec, (first_page + tables.max() + 1) * size), backend.attention
        cache.rows[first_page * size :] = torch.nan
        old = np.unique(slots[:, :-1])
        cache.rows[old] = given(hardware, noise(len(old), *spec.slot_shape), dtype)
        qkv = given(hardware, 3 * noise(rows, (layer.heads + 2 * spec.kv_heads) * spec.head_size), dtype)
        batch = paged.prepare(step)
        queries, plan = paged.write_kv(cache, qkv, batch, paged.rope_table(batch, Rope(()))), paged.plan(batch, layer)
        found = paged.attend(cache, queries, plan)
        assert plan.tables.queries[:, 3].all()  # each has partial results
        assert torch.equal(found, paged.attend(cache, queries, plan))
        for row in {0, rows // 2, rows - 1}:
            keys, values = cache.rows[slots[row]].float().transpose(0, 1).chunk(2)
            heads = queries[row].float().view(spec.kv_heads, -1, spec.head_size)
            expected = scaled_dot_product_attention(heads, keys, values).flatten()
            assert (found[row] - expected).abs().max() < {"float16": 4e-3, "bfloat16": 3e-2}[
                dtype
            ] * expected.abs().max()


@only("torch triton")
@pytest.mark.parametrize(("rows", "prefix", "own"), [(1, 0, 600), (3, 320, 5)])
def test_splits_and_shared_prefixes_are_merged(hardware, rows, prefix, own):
    check_decoding(hardware, SMALL, "float16", rows, prefix, own)


@slow_on("torch triton", "cuda")
def test_a_pool_of_more_than_2_to_the_31_numbers(hardware):
    """On a CPU the pages before the first are never touched, and take no memory."""
    check_decoding(hardware, SMALL, "float16", 3, 320, 5, first_page=2**31 // (16 * 32) + 1)


@only("cuda")
@pytest.mark.parametrize("head_size", [64, 128, 256])
@pytest.mark.parametrize(("rows", "prefix", "own"), [(1, 0, 100_000), (1024, 2048, 21), (7, 4096, 3000)])
def test_a_real_models_sizes_in_bfloat16(hardware, head_size, rows, prefix, own):
    check_decoding(hardware, Attention(32, KvCacheSpec(8, head_size)), "bfloat16", rows, prefix, own)
