"""Each operation of each backend against plain torch."""

import random
from array import array

import numpy as np
import pytest
import torch
from torch.nn.functional import gelu, layer_norm, rms_norm, silu

from pipeline.backends.bridge import to_mlx, to_numpy, to_torch
from pipeline.backends.device import blocks
from pipeline.backends.moe_routing import Router
from pipeline.backends.select import open_backend
from pipeline.backends.specs import Attention, KvCacheSpec, MoeRouting, Rope
from pipeline.backends.torch import flash
from pipeline.config.validate import validate
from pipeline.core.step import SamplingMetadata, Step
from tests.support.engines import merged
from tests.support.hardware import DEVICES, MLX, TORCH, only


def backend_on(hardware, layers=(), dtype="float32", **groups):
    return open_backend(validate(merged(hardware.groups(dtype), groups)), layers)


def given(hardware, tensor, dtype="float32"):
    tensor = tensor.to(getattr(torch, dtype), copy=True)
    if hardware.name in TORCH:
        return tensor.to("cuda" if "cuda" in hardware.name else "cpu")
    return (to_mlx if hardware.name in MLX else to_numpy)(tensor)


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed + sum(shape)))


def distance(found, expected):
    return (to_torch(found).cpu().float() - expected).abs().max().item()


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("rows", [1, 37])
def test_linear_with_norm_bias_gate_and_residual(hardware, rows, gated):
    backend = backend_on(hardware)
    x, scale, residual = noise(rows, 72), noise(72), noise(rows, 50 if gated else 100, seed=1)
    parts, biases = [noise(50, 72, seed=seed) / 8 for seed in (1, 2)], [noise(50, seed=seed) for seed in (3, 4)]
    first, second = (rms_norm(x, [72], scale, 0.1) @ part.T + bias for part, bias in zip(parts, biases, strict=True))
    expected = residual + (silu(first) * second if gated else torch.cat([first, second], 1))
    with backend.active():
        matrix, norm = backend.weights.matrix(parts, biases, gated), backend.weights.norm(scale, 0.1)
        assert (
            distance(backend.ops.linear(given(hardware, x), matrix, norm, given(hardware, residual)), expected) < 1e-4
        )


@only("cpu", *MLX)
def test_rounded_experts(hardware):
    backend, x, router = backend_on(hardware, model={"precision": "int8"}), noise(9, 72), noise(5, 72) / 8
    experts = [
        (noise(40, 72, seed=at) / 8, noise(40, 72, seed=at + 5) / 8, noise(72, 40, seed=at + 10) / 8) for at in range(5)
    ]
    rows = rms_norm(x, [72], None, 0.1)
    weights, chosen = (rows @ router.T).softmax(1).topk(2)
    outputs = torch.stack([(silu(rows @ gate.T) * (rows @ up.T)) @ down.T for gate, up, down in experts], 1)
    expected = (outputs[torch.arange(9)[:, None], chosen] * weights[:, :, None]).sum(1)
    with backend.active():
        loaded = backend.weights.experts(router, experts, MoeRouting(2, normalised=False))
        found = backend.ops.moe(given(hardware, rows), loaded)
        assert 1e-4 < distance(found, expected) < 0.03 * expected.abs().max()


@only(*DEVICES)
def test_a_routers_logits_are_not_rounded(hardware, monkeypatch):
    backend, x, weight = backend_on(hardware, dtype="bfloat16"), noise(9, 72).bfloat16(), noise(5, 72)
    experts, logits, route = [(noise(8, 72), noise(8, 72), noise(72, 8))] * 5, [], Router.route
    monkeypatch.setattr(Router, "route", lambda router, found: logits.append(found) or route(router, found))
    with backend.active():
        loaded = backend.weights.experts(weight, experts, MoeRouting(2, normalised=False))
        backend.ops.moe(given(hardware, x, "bfloat16"), loaded)
        assert distance(logits[0], x.float() @ weight.T) < 1e-4


def test_layer_norm_and_gelu(hardware):
    backend = backend_on(hardware)
    x, weight, scale, shift = noise(9, 72) + 3, noise(50, 72) / 4, noise(72), noise(72, seed=1)
    with backend.active():
        found = backend.ops.gelu(
            backend.ops.linear(
                given(hardware, x), backend.weights.matrix([weight]), backend.weights.norm(scale, 0.1, shift)
            )
        )
        assert distance(found, gelu(layer_norm(x, [72], scale, shift, 0.1) @ weight.T)) < 1e-4


@only("cpu", *MLX)
@pytest.mark.parametrize(("precision", "least", "most"), [("int8", 0.001, 0.06), ("int4", 0.06, 0.6)])
@pytest.mark.parametrize("inputs", [128, 100])
def test_rounded_products(hardware, precision, least, most, inputs):
    backend = backend_on(hardware, model={"precision": precision})
    x, weight = noise(9, inputs), noise(70, inputs) / inputs**0.5
    with backend.active():
        assert (
            least
            < distance(backend.ops.linear(given(hardware, x), backend.weights.matrix([weight])), x @ weight.T)
            < most
        )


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


def expected_attention(qkv, step, histories, attention, rope):
    angles = torch.tensor(step.positions)[:, None, None] * torch.tensor(rope.frequencies)
    heads = qkv.unflatten(1, (-1, attention.cache.head_size))
    queries, keys, values = heads.split([attention.heads, attention.cache.kv_heads, attention.cache.kv_heads], 1)
    rotated = (torch.complex(*x.chunk(2, 2)) * rope.scale * torch.exp(1j * angles) for x in (queries, keys))
    queries, keys = (torch.cat([x.real, x.imag], 2) for x in rotated)
    visible = torch.zeros(len(qkv), len(qkv), dtype=torch.bool)
    for index, history in histories.items():
        visible[index, history[-(attention.window or len(history)) :]] = True
    by_head = (x.transpose(0, 1) for x in (queries, keys, values))
    return (
        torch.nn.functional.scaled_dot_product_attention(*by_head, visible, enable_gqa=True).transpose(0, 1).flatten(1)
    )


def check_attention(hardware, seed, dtype="float32", bound=1e-4):
    rng = random.Random(seed)
    heads, kv_heads = rng.choice([(4, 4), (6, 2), (4, 1)])
    attention = Attention(heads, KvCacheSpec(kv_heads, rng.choice([16, 64])), rng.choice([None, None, 20]))
    rope = Rope(tuple(50.0 ** (-2 * i / attention.cache.head_size) for i in range(attention.cache.head_size // 2)), 1.1)
    step, histories = random_step(rng, page_size=rng.choice([1, 4, 16]))
    step.logits_indexes = array("i", sorted(rng.choices(range(len(step.tokens)), k=20)))
    qkv = noise(len(step.tokens), (attention.heads + 2 * attention.cache.kv_heads) * attention.cache.head_size)
    expected = expected_attention(qkv, step, histories, attention, rope)

    backend = backend_on(hardware, [attention], dtype, scheduler={"share_attention": seed % 5 > 0})
    with backend.active():
        cache, paged = backend.caches.allocate(attention.cache, 4000 * step.page_size), backend.attention
        if hardware.name in TORCH:  # as unwritten memory may be
            cache.rows.fill_(torch.nan)
        batch = paged.prepare(step)
        queries = paged.write_kv(cache, given(hardware, qkv, dtype), batch, paged.rope_table(batch, rope))
        assert distance(paged.attend(cache, queries, paged.plan(batch, attention)), expected) < bound
        only = list(step.logits_indexes)
        queries, plan = queries[backend.ops.upload(np.array(only))], paged.plan(batch, attention, only)
        assert distance(paged.attend(cache, queries, plan), expected[only]) < bound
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


def sampled(hardware, logits, sampling, top):
    """An identity head, so that the rows of `logits` reach the sampler as they are."""
    rows, vocabulary = logits.shape
    attention, places = Attention(1, KvCacheSpec(1, 16)), array("i", range(rows))
    step = Step(rows, places, places, places, array("i", [0] * rows), array("i", [0]), logits_indexes=places)
    step.sampling, step.top_logprobs = sampling, top
    backend = backend_on(hardware, [attention])
    with backend.active():
        cache, head = backend.caches.allocate(attention.cache, rows), backend.weights.matrix([torch.eye(vocabulary)])
        batch, sampler = backend.attention.prepare(step), backend.sampler
        rope = backend.attention.rope_table(batch, Rope((1.0,) * 8))
        backend.attention.write_kv(cache, given(hardware, torch.zeros(rows, 48)), batch, rope)
        return sampler.submit(batch, given(hardware, logits), (head, None), None)()


def random_metadata(rng):
    penalty = rng.choice([1, 1.7, 0.5])
    return SamplingMetadata(
        temperature=rng.choice([0, 1e-40, 0.6, 1, 5]),
        top_k=rng.choice([0, 0, 1, 7, 1000]),
        top_p=rng.choice([1, 1, 0.8, 1e-50]),
        min_p=rng.choice([0, 0, 0.1, 1]),
        repetition_penalty=penalty,
        uniform=rng.random(),
        penalised=rng.sample(range(90), rng.randint(1, 40)) if penalty != 1 else [],
        allowed=rng.choice([b"", b"", bytes(token % 3 == 1 for token in range(90)), bytes(89) + b"\1"]),
        processed=rng.random() < 0.5,
    )


@only(*DEVICES)
@pytest.mark.parametrize("top", [None, 0, 5, 1024])
def test_the_sampler_samples_what_the_native_one_does(hardware, top, monkeypatch):
    monkeypatch.setattr("pipeline.backends.device.sampler.LOGITS_BYTES", 4 * 90 * 70)
    rng, logits = random.Random(top or 0), 3 * noise(300, 90)
    logits[7, 3], logits[100, 0] = torch.nan, torch.inf
    sampling = [random_metadata(rng) for _ in logits]
    found, expected = (sampled(where, logits, sampling, top) for where in (hardware, type(hardware)("cpu")))
    assert [output.token for output in found] == [output.token for output in expected]
    assert found[7].token == found[100].token == -1
    assert all(
        metadata.allowed[output.token]
        for metadata, output in zip(sampling, found, strict=True)
        if metadata.allowed and output.token >= 0
    )
    for ours, native in zip(found, expected, strict=True):
        if top is not None and native.token >= 0:
            assert ours.logprob == pytest.approx(native.logprob, abs=1e-4)
            np.testing.assert_allclose(ours.top, native.top, atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "tokens"), [({}, [1, 4]), ({"top_k": 2}, [1, 2]), ({"temperature": 0}, [1, 1])], ids=str
)
def test_ties_and_the_ends_of_the_noise(hardware, settings, tokens):
    logits = torch.tensor([[-500.0, 2, 2, -500, 2, -500]] * 2)
    sampling = [SamplingMetadata(1, 0, 1, 0, 1, uniform, [])._replace(**settings) for uniform in (0, 1 - 2**-53)]
    assert [output.token for output in sampled(hardware, logits, sampling, None)] == tokens
