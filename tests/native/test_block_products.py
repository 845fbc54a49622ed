"""The CPU's products with quantised blocks, in each layout that a reader makes. `native/tests` has the corners."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from prefold_native import Device, Norm, instruction_sets

from pipeline.backends.cpu.operations import CpuOperations
from pipeline.backends.cpu.weights import CpuWeightLoader
from pipeline.backends.quantised.blocks import Scales
from pipeline.backends.quantised.codes import E4M3
from tests.support.quantised import LAYOUTS, random_blocks

DEVICES = [Device(1, name) for name in instruction_sets()]
DEVICE = DEVICES[0]


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, dtype=np.float32)


def on_grid(rows, blocks):
    """Inputs that int8 holds exactly, because each few that the kernels take together have a peak of 127."""
    x = np.random.default_rng(rows).integers(-127, 128, (rows, blocks.columns)).astype(np.float32)
    order = np.arange(blocks.columns) if blocks.input_order is None else blocks.input_order.numpy()
    x[:, order[np.arange(blocks.columns) % blocks.block_size % 16 == 0]] = 127
    return x / 128


def check_products(blocks):
    weights, x = blocks.float().numpy(), on_grid(15, blocks)
    for device in DEVICES:
        for precision in ("full", "int8"):
            matrix = CpuWeightLoader(device, precision).matrix([blocks[:3], blocks[3:]])
            product = device.linear(x, matrix)
            assert_allclose(product, x.astype(np.float64) @ weights.T, atol=1e-4 * np.abs(weights).max(), rtol=1e-5)
            for rows in (1, 2, 3, 4, 6, 7):
                assert_array_equal(device.linear(x[-rows:], matrix), product[-rows:])
            assert_array_equal(device.linear_argmax(x, matrix), product.argmax(1))
        rows = np.array([len(blocks) - 1, 0, 5, 5], np.int32)
        assert_allclose(device.dequantise(matrix, rows), weights[rows], atol=3e-7 * np.abs(weights).max())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_products_are_those_of_the_dequantised_weights_in_any_batch(layout):
    for rows, columns in [(7, 5), (67, 300), (9, 1344)]:
        check_products(random_blocks(layout, rows, columns))


@pytest.mark.parametrize("layout", ["Q4_K", "Q6_K", "affine 3", "block FP8", "NVFP4", "8-bit zero points"])
@pytest.mark.parametrize("start", [1, 8, 16])
def test_columns_cut_inside_a_block(layout, start):
    check_products(random_blocks(layout, 9, 600).take_columns(torch.arange(start, 590)))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_int8_rounds_the_inputs_unless_exact_or_e4m3(layout):
    blocks, x = random_blocks(layout, 16, 256), normal(4, 256)
    full, rounded, exact = (
        DEVICE.linear(x, CpuWeightLoader(DEVICE, precision).matrix([blocks], exact=exact))
        for precision, exact in [("full", False), ("int8", False), ("int8", True)]
    )
    assert_array_equal(exact, full)
    error = np.linalg.norm(rounded - full) / np.linalg.norm(full)
    assert error == 0 if blocks.levels == E4M3 else 0.002 < error < 0.012


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_packed_matrix_is_about_as_large_as_its_blocks(layout):
    blocks = random_blocks(layout, 256, 1024)
    for device in DEVICES:
        assert CpuWeightLoader(device, "int8").matrix([blocks]).nbytes < 1.05 * blocks.nbytes


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("layouts", [("Q4_K", "Q4_K"), ("Q4_K", "Q6_K"), (None, "activation order", "Q8_0", "Q8_0")])
def test_fused_parts_each_keep_their_layout(layouts, gated):
    parts = [
        random_blocks(name, 19, 290, seed) if name else torch.from_numpy(normal(19, 290)).bfloat16()
        for seed, name in enumerate(layouts)
    ]
    x, scales, bias = normal(9, 290), normal(290), torch.from_numpy(normal(19 * len(parts)))
    normed = x / np.sqrt(np.square(x).mean(1, keepdims=True) + 0.01) * scales
    expected = torch.from_numpy(normed) @ torch.cat([part.float() for part in parts]).T + bias
    if gated:
        expected = torch.nn.functional.silu(expected.chunk(2, 1)[0]) * expected.chunk(2, 1)[1]
    for device in DEVICES:
        for precision, error in [("full", 1e-5), ("int8", 0.02)]:
            matrix = CpuWeightLoader(device, precision).matrix(parts, bias.split(19), gated)
            product = device.linear(x, matrix, Norm(scales, 0.01))
            assert np.linalg.norm(product - expected.numpy()) < error * expected.norm()
            assert_array_equal(device.linear(x, matrix, Norm(scales, 0.01), np.ones_like(product)), product + 1)


def test_a_table_keeps_its_codes_and_shares_a_tied_head():
    blocks, loader = random_blocks("Q6_K", 100, 256), CpuWeightLoader(DEVICE, "int8")
    head, tokens = loader.matrix([blocks]), np.array([99, 0, 17], np.int32)
    assert loader.table(blocks, head) is head
    assert loader.table(blocks).nbytes == head.nbytes
    assert_array_equal(CpuOperations(DEVICE).embed(loader.table(blocks), tokens), blocks.float()[tokens])


@pytest.mark.parametrize("layout", ["Q4_0", "MXFP4", "NVFP4", "W8A8"])
@pytest.mark.parametrize("precision", ["full", "int8"])
def test_a_scale_of_nan_spoils_only_its_own_output(layout, precision):
    blocks = random_blocks(layout, 5, 70)
    blocks.scales.values[3, -1] = torch.nan
    product = DEVICE.linear(normal(1, 70), CpuWeightLoader(DEVICE, precision).matrix([blocks]))
    assert np.isfinite(product[0]).tolist() == [True, True, True, False, True]


def test_arrays_may_have_any_strides():
    blocks, rows = random_blocks("Q4_1", 6, 96), np.arange(6, dtype=np.int32)
    scales, offsets = blocks.scales.values.T.contiguous().T, blocks.offsets.values[:1, :1].expand(6, 3)
    for strided in (
        replace(blocks, codes=blocks.codes.T.contiguous().T, scales=Scales(scales), offsets=Scales(offsets)),
        replace(blocks, block_size=96, scales=Scales(scales[:, :1]), offsets=Scales(offsets[:, :1])),
    ):
        assert_array_equal(DEVICE.dequantise(CpuWeightLoader(DEVICE, "full").matrix([strided]), rows), strided.float())


def test_arrays_that_do_not_fit_the_layout_are_refused():
    codes, scales, levels = np.zeros((3, 20), np.uint8), np.zeros((3, 4), np.uint8), np.arange(16, dtype=np.float32)

    def pack(part=(codes, scales), levels=levels, size=32, types=("float16",), order=None, gated=False):
        return DEVICE.pack_blocks([part], (40, levels, size, [(types, 1)], order), True, None, gated)

    for mistake, message in [
        ({"part": (codes[:, 1:], scales)}, "shape"),
        ({"part": (codes, scales[1:])}, "shape"),
        ({"size": 16}, "shape"),
        ({"size": 0}, "out of range"),
        ({"part": (codes,)}, "too few"),
        ({"part": (codes, scales, scales)}, "too many"),
        ({"part": (codes[:0], scales[:0])}, "empty"),
        ({"levels": np.sqrt(levels)}, "levels"),
        ({"types": ("float64",)}, "float64"),
        ({"order": np.zeros(40, np.int32)}, "each input once"),
        ({"gated": True}, "as many gates"),
    ]:
        with pytest.raises(ValueError, match=message):
            pack(**mistake)
    with pytest.raises(IndexError, match="outputs holds 3"):
        DEVICE.dequantise(pack(), np.array([3], np.int32))
    with pytest.raises(ValueError, match="one layout"):
        DEVICE.dequantise(DEVICE.stack([pack(), pack()]), np.array([0], np.int32))
    with pytest.raises(ValueError, match="one format"):
        DEVICE.linear_argmax(normal(1, 40), DEVICE.stack([pack(), pack()]))
    with pytest.raises(ValueError, match="one width"):
        DEVICE.stack([pack(), DEVICE.pack([normal(3, 41)], "float32", "float32")])


@pytest.mark.parametrize(
    ("layout", "precision", "notes"), [("block FP8", "int8", 1), ("block FP8", "full", 0), ("Q8_0", "int8", 0)]
)
def test_the_user_is_told_once_that_int8_does_not_apply_to_fp8(caplog, layout, precision, notes):
    loader = CpuWeightLoader(DEVICE, precision)
    for _ in range(2):
        loader.matrix([random_blocks(layout, 4, 128)])
    assert caplog.text.count("no integer product") == notes
