"""Each backend's products, norms and experts against plain torch."""

import numpy as np
import pytest
import torch
from torch.nn.functional import gelu, layer_norm, rms_norm, silu

from pipeline.backends.specs import (
    GELU_TANH,
    ClampedSwiglu,
    ExpertBiases,
    MoeRouting,
)
from tests.support.hardware import DEVICES, MLX, only
from tests.support.operations import backend_on, distance, given, noise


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
