"""Each operation of each backend against plain torch."""

import random
from array import array
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.functional import gelu, layer_norm, rms_norm, silu

from pipeline.backends.bridge import to_mlx, to_numpy, to_torch
from pipeline.backends.device import blocks, online_softmax
from pipeline.backends.select import open_backend
from pipeline.backends.specs import (
    GELU_TANH,
    Attention,
    ClampedSwiglu,
    ExpertBiases,
    KvCacheSpec,
    LogitTransform,
    MoeRouting,
    Rope,
)
from pipeline.backends.torch import flash
from pipeline.config.validate import validate
from pipeline.core.masks import packed, unpacked
from pipeline.core.step import Biases, SamplingMetadata, Step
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


@pytest.mark.parametrize(("has_norm", "scale"), [(True, None), (True, 0.3), (False, 0.3), (False, None)])
def test_a_branch_joins_the_residual_stream(hardware, has_norm, scale):
    backend, x, y, weight = backend_on(hardware), noise(9, 72), noise(9, 72, seed=1), noise(72)
    expected = x + (rms_norm(y, [72], weight, 0.1) if has_norm else y) * (scale or 1)
    with backend.active():
        norm = backend.weights.norm(weight, 0.1) if has_norm else None
        assert distance(backend.ops.add_residual(given(hardware, x), given(hardware, y), norm, scale), expected) < 1e-4


CLAMPED = ClampedSwiglu(alpha=1.7, limit=0.8)
GATES = {
    "silu": lambda x, values: silu(x) * values,
    "gelu_tanh": lambda x, values: gelu(x, approximate="tanh") * values,
    "sigmoid": lambda x, values: x.sigmoid() * values,
    CLAMPED: lambda x, values: silu(1.7 * x.clamp(max=0.8)) / 1.7 * (values.clamp(-0.8, 0.8) + 1),
}


@pytest.mark.parametrize("activation", GATES, ids=str)
def test_gates(hardware, activation):
    backend, x, plain = backend_on(hardware), 3 * noise(9, 100), GATES[activation]
    x[0, 0], x[1, 0] = 200, -200
    with backend.active():
        for size in (30, 50, 99):
            backend.ops.expect_gate(activation, size)
        both, gate = given(hardware, x), backend.ops.gate
        assert distance(gate(both, activation), plain(x[:, :50], x[:, 50:])) < 1e-4
        assert distance(gate(both[:, 70:], activation, both[:, 5:35]), plain(x[:, 70:], x[:, 5:35])) < 1e-4
        assert distance(gate(both[:, :1], activation, both[:, 1:]), plain(x[:, :1], x[:, 1:])) < 1e-4


@only("cpu")
def test_the_cpus_gates_and_norm_keep_their_released_bits_in_any_batch(hardware):
    backend, x, weight = backend_on(hardware), 3 * noise(70, 2002).numpy(), noise(2002)
    ops, norm, (first, second) = backend.ops, backend.weights.norm(weight, 0.1), np.hsplit(x, 2)
    released = {
        lambda x: ops.gate(x, "silu"): first / (1 + np.exp(-first)) * second,
        lambda x: ops.normalise(x, norm): x / np.sqrt(np.square(x).mean(1)[:, None] + np.float32(0.1)) * weight.numpy(),
    }
    with np.errstate(over="ignore"):
        inner = first * (GELU_TANH[0] + GELU_TANH[1] * first * first)
        released[lambda x: ops.gate(x, "gelu_tanh")] = first / (1 + np.exp(-inner)) * second
    for operation, expected in released.items():
        assert operation(x).tobytes() == expected.tobytes()
        assert b"".join(operation(row[None]).tobytes() for row in x) == expected.tobytes()


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh", CLAMPED], ids=str)
def test_experts_with_biases_scales_and_a_router_with_its_own_input(hardware, activation):
    backend, x, router_input, router = backend_on(hardware), noise(9, 72), noise(9, 72, seed=1), noise(5, 72) / 8
    gates, ups, downs = noise(5, 40, 72) / 8, noise(5, 40, 72, seed=1) / 8, noise(5, 72, 40, seed=2) / 8
    biases = ExpertBiases(noise(5, 40), noise(5, 40, seed=1), noise(5, 72, seed=2))
    logit_bias, scales = noise(5), noise(5, seed=1)
    logits, picked = (router_input @ router.T + logit_bias).topk(2)
    inner = GATES[activation](x @ gates.mT + biases.gate[:, None], x @ ups.mT + biases.up[:, None])
    outputs = (inner @ downs.mT + biases.down[:, None])[picked, torch.arange(9)[:, None]]
    expected = (outputs * (logits.softmax(1) * scales[picked])[:, :, None]).sum(1)
    routing = MoeRouting(2, True, logit_bias=tuple(logit_bias.tolist()), expert_scales=tuple(scales.tolist()))
    with backend.active():
        loaded = backend.weights.experts(router, zip(gates, ups, downs, strict=True), routing, activation, biases)
        assert distance(backend.ops.moe(given(hardware, x), loaded, given(hardware, router_input)), expected) < 1e-4


def test_the_routings_epsilon_shrinks_small_weights(hardware):
    backend, x, expert = backend_on(hardware), torch.ones(1, 8), (noise(8, 8), noise(8, 8, seed=1), noise(8, 8, seed=2))
    router, score = torch.full((2, 8), -1.75), torch.tensor(-14.0).sigmoid()
    expected = (silu(x @ expert[0].T) * (x @ expert[1].T)) @ expert[2].T * score / (score + 1e-6)
    with backend.active():
        loaded = backend.weights.experts(router, [expert] * 2, MoeRouting(1, True, sigmoid=True, epsilon=1e-6))
        assert distance(backend.ops.moe(given(hardware, x), loaded), expected) < 1e-4


@only("cpu", *MLX, "torch", "torch triton", "cuda")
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
    experts, logits = [(noise(8, 72), noise(8, 72), noise(72, 8))] * 5, []
    with backend.active():
        loaded = backend.weights.experts(weight, experts, MoeRouting(2, normalised=False))
        route = loaded.router.route
        monkeypatch.setattr(loaded.router, "route", lambda found: logits.append(found) or route(found))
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


@only("cpu", *MLX, "torch", "torch triton", "cuda")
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


def one_row(tokens, **fields):
    places = array("i", range(tokens))
    return Step(tokens, places, places, places, array("i", [0] * tokens), array("i", [0]), **fields)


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


def sampled(hardware, logits, sampling, top, transform=None, uniforms=()):
    """An identity head, so that the rows of `logits` reach the sampler as they are."""
    rows, vocabulary = logits.shape
    attention = Attention(1, KvCacheSpec(1, 16))
    step = one_row(rows, logits_indexes=array("i", range(rows)), sampling=sampling, top_logprobs=top)
    step.uniforms.extend(uniforms)
    backend = backend_on(hardware, [attention])
    backend.sampler.expect(vocabulary, transform)
    with backend.active():
        cache, head = backend.caches.allocate(attention.cache, rows), backend.weights.matrix([torch.eye(vocabulary)])
        batch, sampler = backend.attention.prepare(step), backend.sampler
        rope = backend.attention.rope_table(batch, Rope((1.0,) * 8))
        backend.attention.write_kv(cache, given(hardware, torch.zeros(rows, 48)), batch, rope)
        return sampler.submit(batch, given(hardware, logits), (head, None), None, transform)()


GREEDY = SamplingMetadata(0, 0, 1, 0, 1)


@pytest.mark.parametrize(("scale", "soft_cap"), [(0.25, None), (-2.0, None), (1.0, 4.0), (0.3, 2.0)])
def test_the_logits_are_scaled_and_capped(hardware, scale, soft_cap):
    logits, transform = 3 * noise(5, 90), LogitTransform(scale, soft_cap)
    expected = (soft_cap * torch.tanh(logits * scale / soft_cap) if soft_cap else logits * scale).log_softmax(1)
    for top in (None, 0):
        outputs = sampled(hardware, logits, [GREEDY] * 5, top, transform)
        assert [output.token for output in outputs] == expected.argmax(1).tolist()
    assert [output.logprob for output in outputs] == pytest.approx(expected.amax(1).tolist(), abs=1e-4)


def test_a_tie_that_the_soft_cap_makes_is_broken_alike_with_and_without_logprobs(hardware):
    logits, transform = torch.tensor([[0.0, 50, 60]]), LogitTransform(soft_cap=2.0)
    assert [sampled(hardware, logits, [GREEDY], top, transform)[0].token for top in (None, 0)] == [1, 1]


def test_biases_are_added_after_the_processor_and_change_no_raw_logprob(hardware):
    logits, biases = torch.tensor([[0.0, 1, 4]]), Biases(array("i", [1, 0, 1]), array("d", [1, 1.75, 0.5]))
    (output,) = sampled(hardware, logits, [GREEDY._replace(processor=lambda scores: scores / 2, biases=biases)], 0)
    assert (output.token, output.logprob) == (1, pytest.approx(logits.log_softmax(1)[0, 1].item(), abs=1e-5))


def random_biases(rng):
    tokens = rng.sample(range(90), rng.randint(1, 9)) + rng.sample(range(90), rng.randint(0, 40))
    return Biases(array("i", tokens), array("d", [rng.uniform(-4, 4) for _ in tokens]))


def random_metadata(rng):
    penalty = rng.choice([1, 1.7, 0.5])
    return SamplingMetadata(
        temperature=rng.choice([0, 1e-40, 0.6, 1, 5]),
        top_k=rng.choice([0, 0, 1, 7, 1000]),
        top_p=rng.choice([1, 1, 0.8, 1e-50]),
        min_p=rng.choice([0, 0, 0.1, 1]),
        repetition_penalty=penalty,
        penalised=rng.sample(range(90), rng.randint(1, 40)) if penalty != 1 else [],
        allowed=rng.choice([b"", b"", packed(token % 3 == 1 for token in range(90)), packed([False] * 89 + [True])]),
        biases=rng.choice([None, random_biases(rng)]),
        processed=rng.random() < 0.5,
    )


@only(*DEVICES)
@pytest.mark.parametrize("top", [None, 0, 5, 1024])
def test_the_sampler_samples_what_the_native_one_does(hardware, top, monkeypatch):
    monkeypatch.setattr("pipeline.backends.device.sampling.LOGITS_BYTES", 4 * 90 * 70)
    rng, logits = random.Random(top or 0), 3 * noise(300, 90)
    logits[7, 3], logits[100, 0] = torch.nan, torch.inf
    logits = logits[: 104 if hardware.name == "torch triton" else None]  # the interpreter is slow
    sampling, uniforms = [random_metadata(rng) for _ in logits], [rng.random() for _ in logits]
    found, expected = (
        sampled(where, logits, sampling, top, None, uniforms) for where in (hardware, type(hardware)("cpu"))
    )
    assert [output.token for output in found] == [output.token for output in expected]
    assert found[7].token == found[100].token == -1
    assert all(
        unpacked(metadata.allowed, 90)[output.token]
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
    sampling = [SamplingMetadata(1, 0, 1, 0, 1)._replace(**settings)] * 2
    assert [output.token for output in sampled(hardware, logits, sampling, None, None, [0, 1 - 2**-53])] == tokens
