"""Triton's norms, gates and experts against plain torch, their launches, and what follows a failed trial."""

import importlib
from collections import Counter
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from torch.nn.functional import gelu, rms_norm, silu

from pipeline.backends.moe_routing import Router
from pipeline.backends.select import open_backend
from pipeline.backends.specs import ClampedSwiglu, ExpertBiases, MoeRouting
from pipeline.config.validate import validate
from tests.support.engines import generate, merged
from tests.support.hardware import only, slow_on
from tests.support.hybrids import save_hybrid
from tests.support.parity import save_named
from tests.support.sampled import sampled
from tests.support.torch_operations import WAITING, TorchOperations

TRITON = only("torch triton", "cuda")
ON_GPU = [pytest.param("cuda", dtype, marks=pytest.mark.cuda) for dtype in ("float32", "float16", "bfloat16")]
BOUNDS = {"float32": 1e-5, "float16": 3e-3, "bfloat16": 2e-2}
KERNELS = "pipeline.backends.torch.kernels"


def in_each_type(*float16_marks):
    interpreted = [("torch triton", "float32"), pytest.param("torch triton", "float16", marks=float16_marks)]
    return pytest.mark.parametrize(("hardware", "dtype"), interpreted + ON_GPU, indirect=["hardware"])


class Device:
    def __init__(self, hardware, dtype="float32", **settings):
        groups = merged(hardware.groups(dtype), {"hardware": {"attention": "stock", **settings}})
        self.backend, self.dtype = open_backend(validate(groups), []), dtype
        self.ops, self.weights = self.backend.ops, self.backend.weights

    def noise(self, *shape, seed=0):
        """In float32 on the host, and exact in the device's type."""
        x = torch.randn(*shape, generator=torch.Generator().manual_seed(seed + sum(shape)))
        return x.to(getattr(torch, self.dtype)).float()

    def given(self, x):
        return x.to(self.ops.xp.device, getattr(torch, self.dtype), copy=True)

    def check(self, found, expected):
        assert not self.backend.trials.dropped and found.dtype == getattr(torch, self.dtype)
        bound = BOUNDS[self.dtype] * expected.nan_to_num().abs().max().item()
        torch.testing.assert_close(found.cpu().float(), expected, atol=bound, rtol=0, equal_nan=True)


@contextmanager
def launches():
    """The names of the Triton kernels that are launched. They do not run."""
    from triton.runtime import JITFunction

    names = []
    with patch.object(JITFunction, "run", lambda kernel, *given, **named: names.append(kernel.__name__)):
        yield names


@in_each_type()
@pytest.mark.parametrize("size", [72, 2500])
def test_norms_of_some_columns_and_of_heads(hardware, dtype, size):
    device = Device(hardware, dtype)
    x, weight, residual = 90 * device.noise(3, 2, size), device.noise(size), device.noise(3, size)
    x[1, 0, 5] = torch.nan
    x = (given := device.given(x)).cpu().float()
    norm, expected = device.weights.norm(weight, 0.1), rms_norm(x, [size], weight, 0.1)
    device.check(device.ops.normalise(given, norm), expected)
    device.check(
        device.ops.add_residual(device.given(residual), given[:, 1], norm, 0.3), residual + expected[:, 1] * 0.3
    )
    with launches() as names:
        device.ops.add_residual(device.given(residual), given[:, 1], norm)
    assert names == ["_rms_norm"]


CLAMPED = ClampedSwiglu(alpha=1.7, limit=0.8)
GATES = {
    "silu": lambda x, values: silu(x) * values,
    "gelu": lambda x, values: gelu(x) * values,
    "gelu_tanh": lambda x, values: gelu(x, approximate="tanh") * values,
    "relu": lambda x, values: x.relu() * values,
    "sigmoid": lambda x, values: x.sigmoid() * values,
    CLAMPED: lambda x, values: silu(1.7 * x.clamp(max=0.8)) / 1.7 * (values.clamp(-0.8, 0.8) + 1),
}


@in_each_type()
@pytest.mark.parametrize("activation", GATES, ids=str)
def test_gates_hide_no_nan(hardware, dtype, activation):
    device, size = Device(hardware, dtype), 2100 if activation == "silu" else 50
    x = 2 * device.noise(3, 2 * size)
    x[0, 1], x[1, 2], x[2, 3], x[2, -1] = 200, -200, torch.nan, torch.nan
    x[0, size + 1] = 2**-6
    device.ops.expect_gate(activation, size)
    given, plain = device.given(x), GATES[activation]
    device.check(device.ops.gate(given, activation), plain(x[:, :size], x[:, size:]))
    device.check(device.ops.gate(given[:, :1], activation, given[:, size:]), plain(x[:, :1], x[:, size:]))
    with launches() as names:
        device.ops.gate(given, activation)
    assert names == ["_gate"]


@only("torch", "cuda")
@pytest.mark.parametrize(("has_bias", "has_residual"), [(True, False), (False, True)])
def test_a_product_adds_its_bias_or_the_residual_in_one_operation(hardware, has_bias, has_residual):
    device = Device(hardware)
    x, weight, added = device.noise(5, 24), device.noise(40, 24), device.noise(40)
    matrix, given = device.weights.matrix([weight], [added] if has_bias else []), device.given(x)
    residual = device.given(added.expand(5, -1).contiguous()) if has_residual else None
    with TorchOperations() as recorder:
        found = device.ops.linear(given, matrix, add_to=residual)
    assert [name for name in recorder.counts.elements() if name not in ("t", "permute")] in (["addmm"], ["addmm_"])
    device.check(found, x @ weight.T + added)


def vector(count, seed):
    return tuple(torch.randn(count, generator=torch.Generator().manual_seed(seed)).tolist())


ROUTINGS = {
    "softmax": (60, MoeRouting(4, normalised=False, scale=1.5)),
    "one of two": (2, MoeRouting(1, normalised=False, sigmoid=True, shared=1)),
    "all": (3, MoeRouting(3, normalised=True, sigmoid=True, epsilon=0.2)),
    "vectors": (9, MoeRouting(2, normalised=True, logit_bias=vector(9, 0), expert_scales=vector(9, 1))),
    "groups": (30, MoeRouting(4, True, True, vector(30, 2), groups=5, kept_groups=2, group_leaders=2, shared=2)),
    "groups by their best": (12, MoeRouting(3, normalised=False, groups=4, kept_groups=2)),
}


@TRITON
@pytest.mark.parametrize("name", ROUTINGS)
def test_routing(hardware, name):
    from pipeline.backends.torch.kernels.routing import TritonRouter

    device, (routed, routing) = Device(hardware), ROUTINGS[name]
    stock, fast = (kind(device.ops.xp, routing, routed + routing.shared) for kind in (Router, TritonRouter))
    logits = device.given(2 * device.noise(23, routed))
    logits[0], logits[1], logits[2], logits[3, 0] = torch.nan, -torch.inf, 0, torch.inf
    (picked, weights), (expected_picks, expected_weights) = fast.route(logits), stock.route(logits)
    assert torch.equal(picked[4:].long(), expected_picks[4:])
    device.check(weights[4:], expected_weights[4:].cpu())
    assert all(len(set(row) & set(range(stock.count))) == len(row) for row in picked[:4].tolist())
    assert weights[0, : routing.per_token].isnan().all()


def load_experts(device, routing, activation="silu", count=3, hidden=72, size=20):
    """The layer, and a plain function of its input."""
    gates, ups = (device.noise(count, size, hidden, seed=seed) / 8 for seed in (1, 2))
    downs, router = device.noise(count, hidden, size) / 8, device.noise(count - routing.shared, hidden) / 8
    biases = ExpertBiases(*(device.noise(count, width, seed=at) for at, width in enumerate((size, size, hidden))))
    loaded = device.weights.experts(router, zip(gates, ups, downs, strict=True), routing, activation, biases)

    def plain(x):
        picked, weights = (part.cpu() for part in Router.route(loaded.router, (x @ router.T).to(device.ops.xp.device)))
        shares = torch.zeros(len(x), count).scatter(1, picked, weights).T[:, :, None]
        inputs = x * shares if routing.weighs_inputs else x
        inner = GATES[activation](inputs @ gates.mT + biases.gate[:, None], inputs @ ups.mT + biases.up[:, None])
        return ((inner @ downs.mT + biases.down[:, None]) * (shares != 0 if routing.weighs_inputs else shares)).sum(0)

    return loaded, plain


@in_each_type(pytest.mark.slow)
def test_experts_of_odd_sizes_in_every_kind_of_tile(hardware, dtype, monkeypatch):
    routing, activation = {
        "float32": (MoeRouting(1, False, sigmoid=True, shared=1, weighs_inputs=True), "silu"),
        "float16": (MoeRouting(2, True), CLAMPED),
        "bfloat16": (MoeRouting(2, True), "gelu_tanh"),
    }[dtype]
    monkeypatch.setattr(f"{KERNELS}.experts.SORTED_AT_ONCE", 64)
    device = Device(hardware, dtype)
    loaded, plain = load_experts(device, routing, activation)
    for rows in (40,) if dtype == "float32" else (1, 40, 220):
        x = device.noise(rows, 72)
        x[1:2] = torch.nan
        device.check(device.ops.moe(device.given(x), loaded), plain(x))


@slow_on("torch triton", "cuda", default=["torch"])
@pytest.mark.parametrize("precision", ["full", "int8"])
def test_a_share_of_the_experts_adds_nothing_for_the_picks_of_none(hardware, precision):
    device, routing = Device(hardware), MoeRouting(2, False)
    device.weights._precision = precision
    weights = [[device.noise(*shape, seed=at) / 8 for shape in ((32, 64), (32, 64), (64, 32))] for at in range(3)]
    biases = ExpertBiases(*(device.noise(3, width) for width in (32, 32, 64)))
    whole, share = (
        load(device.noise(3, 64), weights, routing, "silu", biases)
        for load in (device.weights.experts, device.weights.share_of_experts)
    )
    x, factors = device.given(device.noise(4, 64)), device.given(device.noise(4, 2))
    picked = torch.tensor([[3, 3], [0, 3], [3, 2], [1, 0]], dtype=torch.int32, device=x.device)
    expected = device.ops.mix_experts(x, whole, picked % 3, factors * (picked < 3))
    device.check(device.ops.mix_experts(x, share, picked, factors), expected.cpu())
    assert bool(share.kernel) == (hardware.name != "torch")


@slow_on("torch triton", "cuda")
@pytest.mark.parametrize(("precision", "module"), [("full", "grouped"), ("int8", "products")])
def test_a_share_takes_the_tile_for_its_real_picks(hardware, precision, module):
    device = Device(hardware, "float16")
    device.weights._precision = precision
    weights = [[device.noise(*shape, seed=at) / 8 for shape in ((32, 64), (32, 64), (64, 32))] for at in range(2)]
    share = device.weights.share_of_experts(device.noise(2, 64), weights, MoeRouting(1, False), "silu", None)
    x, factors = device.given(device.noise(128, 64)), device.given(device.noise(128, 1))
    picked = (torch.arange(128, dtype=torch.int32, device=x.device)[:, None] % 16).clamp(max=2)
    kernels = importlib.import_module(f"{KERNELS}.{module}")
    with patch.object(kernels, "most_tiles", wraps=kernels.most_tiles) as tiles:
        expected = device.ops.mix_experts(x, share, picked, factors).cpu().float()
        device.check(device.ops.mix_experts(x, share._replace(real_picks=1 / 8), picked, factors), expected)
    assert [call.args[2] for call in tiles.call_args_list] == [64, 64, 16, 16]


@TRITON
def test_experts_take_five_kernels_and_their_routers_product(hardware):
    device = Device(hardware)
    loaded, x = load_experts(device, MoeRouting(2, True))[0], device.given(device.noise(700, 72))
    with launches() as names, TorchOperations() as recorder:
        device.ops.moe(x, loaded)
    assert names == ["_route", "_sort", "_multiply_spans", "_multiply_spans", "_add_up"]
    assert set(recorder.counts) <= {"t", "mm", "new_empty"} and not WAITING & set(recorder.counts)
    assert not device.ops.xp.graph_obstacle


@only("cuda")
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_many_experts_repeat_to_the_bit_and_never_synchronise(hardware, dtype):
    device = Device(hardware, dtype)
    loaded, plain = load_experts(device, MoeRouting(4, True), count=24, hidden=512, size=200)
    for rows in (5, 300, 1500):
        given = device.given(x := device.noise(rows, 512))
        torch.cuda.set_sync_debug_mode("error")
        try:
            first, second = device.ops.moe(given, loaded), device.ops.moe(given, loaded)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert torch.equal(first, second)
        device.check(first, plain(x))


@only("torch triton")
def test_the_option_leaves_out_every_kernel(hardware):
    device = Device(hardware, triton=False)
    with launches() as names:
        loaded, plain = load_experts(device, MoeRouting(2, True), size=24)
        norm, x = device.weights.norm(torch.ones(72), 0.1), device.noise(4, 72)
        device.check(device.ops.moe(device.ops.normalise(x, norm), loaded), plain(rms_norm(x, [72], None, 0.1)))
    assert not names and not device.backend.trials.outcomes
    assert "grouped products" in device.ops.xp.graph_obstacle


FAMILIES = ["deepseek_v3", "deepseek_v2", "llama4_text", "gpt_oss", "gemma4_text experts", "gemma4_text small"]


@slow_on("torch triton", "cuda")
@pytest.mark.parametrize("name", sampled(FAMILIES, every=len(FAMILIES)))
def test_a_family_drops_no_kernel(hardware, name, tmp_path):
    """Its answers would be right all the same, so the conformance tests would not notice."""
    backend = hardware.engine(save_named(name, tmp_path), hardware={"attention": "stock"}).model.backend
    assert len(backend.trials.outcomes) > 2 and not backend.trials.dropped


BREAKABLE = {
    "RMS norm": ("norms", "rms_norm"),
    "gated activation": ("gates", "gate"),
    "routing": ("routing", "TritonRouter.route"),
    "product of experts": ("experts", "mix_experts"),
    "recurrent step": ("recurrence", "scan_step"),
}


def break_kernel(name, monkeypatch, raises):
    module, path = BREAKABLE[name]
    right = importlib.import_module(f"{KERNELS}.{module}")
    for part in path.split("."):
        right = getattr(right, part)

    def wrong(*given, **named):
        if raises:
            raise RuntimeError(f"{module} is out of shared memory")
        found = right(*given, **named)
        return (found[0], found[1] * 1.001) if isinstance(found, tuple) else found * 1.001

    monkeypatch.setattr(f"{KERNELS}.{module}.{path}", wrong)


@only("torch triton")
def test_experts_keep_their_kernels_when_the_routing_is_dropped(hardware, monkeypatch):
    break_kernel("routing", monkeypatch, raises=True)
    device = Device(hardware)
    (loaded, plain), x = load_experts(device, MoeRouting(2, True), hidden=16, size=7), device.noise(5, 16)
    assert [outcome.name for outcome in device.backend.trials.dropped] == ["Triton's routing"]
    torch.testing.assert_close(device.ops.moe(x, loaded), plain(x))


@only("torch triton")
@pytest.mark.parametrize("raises", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_kernels_that_fail_their_trials_are_dropped_with_a_warning(hardware, raises, tmp_path, monkeypatch, caplog):
    def logprobs(**settings):
        engine = hardware.engine(path, hardware={"attention": "stock", **settings})
        ((sample,),) = generate(engine, [[5, 6, 7]], 3, logprobs=0)
        return [output.logprob for output in sample.outputs]

    path = save_hybrid("qwen3_5_moe_text", tmp_path)
    for name in BREAKABLE:
        break_kernel(name, monkeypatch, raises)
    assert logprobs() == pytest.approx(logprobs(triton=False), abs=1e-5)
    faults = {name: f"{module} is out" if raises else "its answers differ" for name, (module, _) in BREAKABLE.items()}
    warned = Counter(
        name for line in caplog.messages for name in faults if f"{name} cannot run: {faults[name]}" in line
    )
    assert warned == Counter(list(BREAKABLE))
