"""The kernels of a layer, compiled at real models' sizes for GPUs that are not here."""

import re
from itertools import product

import pytest
import torch

from pipeline.backends.device.operations import Experts, Norm
from pipeline.backends.recurrence import Convolution, Scan
from pipeline.backends.specs import ClampedSwiglu, MoeRouting
from pipeline.backends.torch.arrays import TorchArrays
from pipeline.backends.torch.chains import Field
from pipeline.backends.torch.matrices import ExpertWeights, Stack
from tests.support.sampled import sampled
from tests.support.triton_kernels import assert_fit, compiled_for

pytestmark = pytest.mark.slow
CAPABILITIES, TYPES = (90, 89, 80), ("bfloat16", "float16", "float32")
CLAMPED = ClampedSwiglu(1.702, 7.0)
# The routed experts, the hidden size, an expert's size, its activation, whether it has biases, and the routing.
MIXTURES = {
    "many small": (512, 2048, 512, "silu", False, MoeRouting(10, True)),
    "with biases": (32, 2880, 2880, CLAMPED, True, MoeRouting(4, True, logit_bias=(0.0,) * 32)),
    "in groups": (256, 7168, 2048, "silu", False, MoeRouting(8, True, True, (0.0,) * 256, 8, 4, 2, 2.5, shared=1)),
    "few large": (8, 4096, 14336, "gelu_tanh", False, MoeRouting(1, False, True, weighs_inputs=True)),
}


@pytest.fixture(autouse=True)
def cold_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))


def cases(*axes, every):
    return pytest.mark.parametrize(
        "case", sampled(list(product(*axes)), every), ids=lambda case: "-".join(map(str, case))
    )


def empty(dtype, *shape):
    return torch.empty(shape, dtype=getattr(torch, dtype), device="meta")


@cases(CAPABILITIES, TYPES, every=9)
def test_norms_and_gates(case):
    capability, dtype = case
    with compiled_for(capability) as kernels:
        from pipeline.backends.torch.kernels.gates import gate
        from pipeline.backends.torch.kernels.norms import rms_norm

        for size in (128, 5376, 16384):
            rms_norm(empty(dtype, 3, size), Norm(empty(dtype, size), 1e-6, None), empty(dtype, 3, size))
        x = empty(dtype, 3, 12288)
        for activation in ("silu", "gelu", "gelu_tanh", "relu", CLAMPED):
            gate(x, activation, x)
        gate(x[:, :1], "sigmoid", x)
    assert len(kernels) == 9
    assert_fit(kernels)


@cases(MIXTURES, TYPES, CAPABILITIES, every=19)
def test_experts(case):
    name, dtype, capability = case
    routed, hidden, size, activation, has_biases, routing = MIXTURES[name]
    count = routed + routing.shared
    with compiled_for(capability) as kernels:
        from pipeline.backends.torch.kernels.experts import mix_experts
        from pipeline.backends.torch.kernels.grouped import TritonStack
        from pipeline.backends.torch.kernels.routing import TritonRouter

        router = TritonRouter(TorchArrays(torch.device("meta")), routing, count)
        stacks = TritonStack(empty(dtype, count, 2 * size, hidden)), TritonStack(empty(dtype, count, hidden, size))
        biases = (empty(dtype, count, 2 * size), empty(dtype, count, hidden)) if has_biases else None
        weights = (ExpertWeights([[Stack(stack, None, None)]]) for stack in stacks)
        experts = Experts(None, router, *weights, activation, biases, is_share=bool(routing.shared))
        for rows in (1, 40 * count // routing.per_token, 8192):
            mix_experts(empty(dtype, rows, hidden), experts, *router.route(empty("float32", rows, routed)))
    # However many the rows, only the products' tiles are compiled again.
    assert len({kernel.ptx for kernel in kernels}) == (5 if dtype == "float32" else 9)
    assert_fit(kernels)
    for kernel in kernels:
        uses_tensor_cores = kernel.name == "_multiply_spans" and dtype != "float32"
        assert bool(re.search(r"mma\S*\.f32\.b?f16\.b?f16", kernel.ptx)) == uses_tensor_cores
        assert "atom." not in kernel.ptx


@cases(TYPES, (64, 128, 256), CAPABILITIES, every=13)
def test_the_recurrent_step(case):
    dtype, size, capability = case
    table, steps = empty("int32", 3, len(Field)), empty(dtype, 3, 64)
    values, vector = empty(dtype, 3, 64 * size), empty("float32", 64 * size)
    with compiled_for(capability) as kernels:
        from pipeline.backends.torch.kernels.recurrence import convolve, scan_step

        for taps, gates in ((4, None), (3, (values, values))):
            convolution = Convolution(empty("float32", taps, 64 * size), vector)
            convolve(empty("float32", 2, taps - 1, 64 * size), values, convolution, table, gates)
        for key_heads, own in ((16, {"strengths": steps}), (1, {"skip": vector})):
            keys, scan = empty(dtype, 3, key_heads * size), Scan(key_heads, vector, vector, vector, 1e-6)
            scan_step(empty("float32", 2, 64, size, size), (keys, keys, values), steps, values, scan, table, **own)
    assert len(kernels) == 6
    assert_fit(kernels)
