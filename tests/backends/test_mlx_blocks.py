"""Every layout of quantised blocks on MLX, against the same numbers in float32."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
import torch
from torch.nn.functional import silu

from pipeline.backends.mlx import blocks
from pipeline.backends.quantised.blocks import QuantisedBlocks, Scales
from pipeline.backends.quantised.codes import integers, pack_codes
from pipeline.backends.select import open_backend
from pipeline.backends.specs import MoeRouting
from pipeline.config.validate import validate
from tests.support.hardware import MLX, only
from tests.support.quantised import LAYOUTS, random_blocks

pytestmark = only(*MLX)
DEQUANTISED = {"Q2_K", "Q3_K", "Q6_K", "IQ4_NL", "IQ4_XS", "block FP8"}
BOUNDS = {"float32": 1e-5, "float16": 1e-2, "bfloat16": 8e-2}  # on a CPU, MLX also sums in these types


@pytest.fixture(autouse=True)
def small_slices(monkeypatch):
    monkeypatch.setattr(blocks, "SLICE_WEIGHTS", dict.fromkeys(blocks.SLICE_WEIGHTS, 4000))


def opened(hardware, dtype="float32"):
    return open_backend(validate(hardware.groups(dtype) | {"model": {"path": "unused"}}), [])


def inputs(rows, columns):
    return torch.randn(rows, columns, generator=torch.Generator().manual_seed(1)).bfloat16().float()


def error(backend, found, expected):
    assert str(found.dtype).endswith(f".{backend.dtype}")
    return ((backend.ops.to_torch(found).float() - expected).norm() / expected.norm()).item()


def product_error(backend, parts, x):
    with backend.active():
        found = backend.ops.linear(backend.ops.from_torch(x), backend.weights.matrix(parts))
        return error(backend, found, x @ torch.cat([part.float() for part in parts]).T)


def moe_error(backend, experts, rows):
    x, router = inputs(rows, experts[0][0].shape[1]) / 8, inputs(len(experts), experts[0][0].shape[1]).flip(1)
    shares, picked = (x @ router.T).softmax(1).topk(2)
    results = torch.stack([(silu(x @ g.float().T) * (x @ u.float().T)) @ d.float().T for g, u, d in experts], 1)
    expected = (results.take_along_dim(picked[..., None], 1) * shares[..., None]).sum(1)
    with backend.active():
        loaded = backend.weights.experts(router, iter(experts), MoeRouting(2, normalised=False))
        return error(backend, backend.ops.moe(backend.ops.from_torch(x), loaded), expected)


def expert(names, seed, hidden=64, size=24):
    shapes = zip(names, [(size, hidden), (size, hidden), (hidden, size)], strict=True)
    return tuple(
        random_blocks(name, *shape, seed * 3 + index) if name else inputs(*shape) + seed / 8
        for index, (name, shape) in enumerate(shapes)
    )


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("dtype", BOUNDS)
def test_a_matrix_a_table_and_experts(hardware, name, dtype):
    backend, bound = opened(hardware, dtype), BOUNDS[dtype]
    for columns in (256, 144, 41):
        weight, tokens = random_blocks(name, 37, columns), np.array([36, 0, 5, 5])
        assert product_error(backend, [weight], inputs(3, columns)) < bound
        with backend.active():
            for head in (None, backend.weights.matrix([weight])):
                rows = backend.ops.embed(backend.weights.table(weight, head), backend.ops.upload(tokens))
                assert error(backend, rows, weight.float()[tokens]) < bound
    assert moe_error(backend, [expert([name] * 3, seed) for seed in range(7)], 5) < bound


@pytest.mark.parametrize("bits", [1, 7])
def test_codes_of_a_width_that_metal_lacks(hardware, bits):
    codes = torch.randint(2**bits, (5, 64), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    weight = QuantisedBlocks(pack_codes(codes, bits), 64, integers(bits, 1), 32, Scales(inputs(5, 2)))
    assert product_error(opened(hardware), [weight], inputs(3, 64)) < 1e-5


def test_parts_of_every_layout_make_one_matrix(hardware):
    parts = [random_blocks(name, 3, 256, seed) for name in LAYOUTS for seed in (0, 1)]
    assert product_error(opened(hardware), [*parts, inputs(4, 256)], inputs(3, 256)) < 1e-5


@pytest.mark.parametrize("rows", [1, 40])
def test_experts_of_mixed_layouts(hardware, rows):
    routed, other = ("Q4_K", "Q6_K", "block FP8"), ("activation order", "activation order", "NVFP4")
    layouts = [routed, routed, routed, other, other, routed, (None, None, None), ("MXFP4", None, "Q8_0")]
    experts = [expert(names, seed, hidden=288) for seed, names in enumerate(layouts)]
    assert moe_error(opened(hardware), experts, rows) < 1e-5


@pytest.mark.parametrize("name", ["NVFP4", "FP8 by row", "block FP8"])
def test_float16_loses_neither_large_levels_nor_small_scales(hardware, name):
    weight = random_blocks(name, 8, 256)
    scales = weight.scales
    small = Scales(scales.values / 4096) if scales.factors is None else replace(scales, factors=scales.factors / 4096)
    assert product_error(opened(hardware, "float16"), [replace(weight, scales=small)], inputs(3, 256) * 256) < 2e-3


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_matrix_takes_little_more_memory_than_its_blocks(hardware, dtype):
    backend = opened(hardware, dtype)
    for name in LAYOUTS:
        weight = random_blocks(name, 256, 512)
        with backend.active():
            mx.synchronize()
            mx.clear_cache()  # or a larger buffer may serve
            before = mx.get_active_memory()
            matrix = backend.weights.matrix([weight])
            mx.synchronize()
            assert weight.codes.nbytes <= mx.get_active_memory() - before <= 1.2 * weight.nbytes, name
            del matrix


def test_a_step_never_holds_many_dequantised_matrices(hardware):
    backend, count = opened(hardware), 200
    with backend.active():
        matrix, x = backend.weights.matrix([random_blocks("Q6_K", 60, 60)]), backend.ops.from_torch(inputs(1, 60))
        mx.reset_peak_memory()
        held = mx.get_active_memory()
        for _ in range(count):
            x = mx.tanh(backend.ops.linear(x, matrix))
        mx.eval(x)
        assert mx.get_peak_memory() - held < count * 60 * 60 * 4 / 4


def test_dequantising_is_noted_once_and_only_where_it_happens(hardware, caplog):
    for name in LAYOUTS:
        backend, weight = opened(hardware), random_blocks(name, 4, 256)
        caplog.clear()
        backend.weights.table(weight)
        assert not caplog.messages
        backend.weights.matrix([weight]), backend.weights.matrix([weight])
        assert ["dequantises" in message for message in caplog.messages] == [True] * (
            name.removesuffix(" by head") in DEQUANTISED
        ), name
