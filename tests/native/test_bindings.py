"""The Python module against NumPy. The arithmetic is tested in depth by `native/tests`."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpy.typing import NDArray
from prefold_native import Device, LayerCache, Matrix, Norm, instruction_sets

Array = NDArray[Any]


@pytest.fixture(params=instruction_sets())
def device(request: pytest.FixtureRequest) -> Device:
    return Device(2, request.param)


def normal(*shape: int, seed: int = 0) -> Array:
    return np.random.default_rng([seed, *shape]).standard_normal(shape, dtype=np.float32)


def ints(*values: int) -> Array:
    return np.array(values, dtype=np.int32)


def pack(device: Device, weights: Array) -> Matrix:
    return device.pack([weights], "float32", "float32")


def rms_norm(x: Array, weight: Array) -> Array:
    return x / np.sqrt(np.mean(x.astype(np.float64) ** 2, axis=-1, keepdims=True) + 0.01) * weight


def log_softmax(x: Array) -> Array:
    return x - np.log(np.exp(x.astype(np.float64)).sum(axis=-1, keepdims=True))


def narrow(weights: Array, dtype: str) -> tuple[Array, Array]:
    """What `pack` takes for this dtype, and the numbers that it stands for."""
    if dtype == "bfloat16":
        bits = weights.view(np.uint32) >> 16
        return bits.astype(np.uint16), (bits << 16).view(np.float32)
    rounded = weights.astype(dtype)
    return (rounded.view(np.uint16) if dtype == "float16" else rounded), rounded


def test_gather_and_scatter_add_have_the_bits_of_numpy() -> None:
    device, x, rows, weights = Device(2), normal(9, 80)[:, :37], ints(0, 3, 4, 8), normal(4)
    chosen = device.gather(x, rows)
    assert_array_equal(chosen, x[rows])
    total, expected = normal(9, 37), normal(9, 37)
    expected[rows] += chosen * weights[:, None]
    device.scatter_add(chosen, weights, rows, total)
    assert_array_equal(total, expected)

    with pytest.raises(IndexError, match="holds 9"):
        device.gather(x, ints(9))
    with pytest.raises(IndexError, match="holds 9"):
        device.scatter_add(chosen, weights, rows + 1, total)
    with pytest.raises(ValueError, match="must ascend"):
        device.scatter_add(chosen, weights, ints(0, 3, 3, 8), total)
    with pytest.raises(ValueError, match="a weight and a place"):
        device.scatter_add(chosen, weights[:3], rows, total)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_widen_gives_a_tables_rows_exactly(device: Device, dtype: str) -> None:
    (raw, numbers), rows = narrow(normal(9, 150), dtype), ints(8, 0, 8, 3)
    assert_array_equal(device.widen(raw, dtype, rows), numbers[rows])
    with pytest.raises(IndexError, match="rows holds 9"):
        device.widen(raw, dtype, rows + 1)


def test_the_fastest_instruction_set_is_the_default() -> None:
    assert instruction_sets()[-1] == "plain"
    assert Device(1).instruction_set == instruction_sets()[0]
    assert [Device(1, name).instruction_set for name in instruction_sets()] == instruction_sets()


@pytest.mark.parametrize(
    ("dtype", "stored", "error"),
    [
        ("float32", "float32", 1e-6),
        ("float16", "float16", 1e-6),
        ("bfloat16", "bfloat16", 1e-6),
        ("float32", "int16", 3e-4),
        ("float16", "int8", 0.012),
        ("bfloat16", "int4", 0.1),
        ("float16", "int8_short", 0.02),
        ("bfloat16", "int4_short", 0.1),
    ],
)
def test_linear(device: Device, dtype: str, stored: str, error: float) -> None:
    for rows, inputs, outputs in [(1, 577, 65), (7, 65, 577), (65, 7, 33)]:
        given, weights = narrow(normal(outputs, inputs), dtype)
        matrix = device.pack([given[:5], given[5:]], dtype, stored)
        x = normal(rows, inputs)
        expected = x.astype(np.float64) @ weights.T
        product = device.linear(x, matrix)
        assert matrix.outputs == outputs
        assert np.linalg.norm(product - expected) < error * np.linalg.norm(expected)
        assert_array_equal(device.linear_argmax(x, matrix), product.argmax(axis=1))


def test_linear_fuses_norm_bias_gate_and_residual_on_strided_rows(device: Device) -> None:
    x, weights, bias, scales = normal(14, 70)[::-2, 3:68], normal(18, 65), normal(18), normal(65)
    matrix = device.pack([weights[:9], weights[9:]], "float32", "float32", bias, gated=True)
    gate, value = np.split(rms_norm(x, scales) @ weights.T + bias, 2, axis=1)
    whole = normal(7, 20)
    expected = whole.copy()
    expected[:, 2:11] += gate / (1 + np.exp(-gate)) * value
    target = whole[:, 2:11]
    assert device.linear(x, matrix, Norm(scales, 0.01), add_to=target) is target
    assert_allclose(whole, expected, rtol=1e-5, atol=1e-4)


def test_linear_argmax_applies_the_norm_and_marks_nan(device: Device) -> None:
    x, weights, scales = normal(7, 65), normal(577, 65), normal(65)
    expected = (rms_norm(x, scales) @ weights.T).argmax(axis=1)
    x[3, 9], expected[3] = np.nan, -1
    assert_array_equal(device.linear_argmax(x, pack(device, weights), Norm(scales, 0.01)), expected)


@pytest.mark.parametrize(("dtype", "error"), [("float32", 1e-5), ("float16", 5e-3)])
@pytest.mark.parametrize(("page_size", "window"), [(3, 0), (16, 20)])
def test_attention(device: Device, dtype: str, error: float, page_size: int, window: int) -> None:
    tokens, size = 77, 6
    positions = np.arange(tokens, dtype=np.int32)
    qkv, frequencies, scales = normal(tokens, 10 * size), normal(size // 2), normal(2, size)
    turns = 1.1 * np.exp(1j * (positions.astype(np.float32)[:, None, None] * frequencies))

    def rotate(heads: Array) -> Array:
        turned = (heads[..., : size // 2] + 1j * heads[..., size // 2 :]) * turns
        return np.concatenate([turned.real, turned.imag], axis=-1)

    queries, keys, values = np.split(qkv.reshape(tokens, 10, size), [6, 8], axis=1)
    queries, keys = rotate(rms_norm(queries, scales[0])), rotate(rms_norm(keys, scales[1]))
    scores = 0.3 * np.einsum("qhd,khd->hqk", queries, keys.repeat(3, axis=1))
    behind = positions[:, None] - positions
    scores[:, (behind < 0) | (behind >= (window or tokens))] = -np.inf
    expected = np.einsum("hqk,khd->qhd", np.exp(log_softmax(scores)), values.repeat(3, axis=1))

    pages = np.random.default_rng(0).permutation(40).astype(np.int32)
    slots = pages[1 + positions // page_size] * page_size + positions % page_size
    # The first token reaches its slot by way of a copy.
    spare, first = pages[:1] * page_size, slots[:1].copy()
    slots[:1] = spare
    cache = LayerCache(40 * page_size, 2, size, dtype)
    angles = device.angles(positions, frequencies, 1.1)
    device.write_cache(cache, qkv, angles, slots, spare, first, Norm(scales[0], 0.01), Norm(scales[1], 0.01))
    firsts = (positions + 1 - window).clip(0) if window else None
    out = device.attend(cache, qkv[:, : 6 * size], positions, np.ones_like(positions), pages, page_size, firsts, 0.3)
    assert_allclose(out, expected.reshape(tokens, -1), atol=error)


def test_sample(device: Device) -> None:
    logits = np.log(np.tile(np.array([0.1, 0.4, 0.2, 0.3], dtype=np.float32), (8, 1)))
    logits[7, 2] = np.nan
    draws_and_tokens = [
        ((0.0, 0, 1.0, 0.0, 1.0, 0.9, ()), 1),
        ((1.0, 0, 1.0, 0.0, 1.0, 0.6, ()), 2),
        ((0.2, 0, 1.0, 0.0, 1.0, 0.6, ()), 1),
        ((1.0, 3, 1.0, 0.0, 1.0, 0.99, ()), 2),
        ((1.0, 0, 0.6, 0.0, 1.0, 0.99, ()), 3),
        ((1.0, 0, 1.0, 0.6, 1.0, 0.01, ()), 1),
        ((0.0, 0, 1.0, 0.0, 2.0, 0.5, (1, 3)), 2),
        ((1.0, 0, 1.0, 0.0, 1.0, 0.5, ()), -1),
    ]
    tokens, logprobs, top_tokens, top_logprobs = device.sample(logits, [draw for draw, _ in draws_and_tokens], 2)
    assert tokens.tolist() == [token for _, token in draws_and_tokens]
    assert top_tokens.tolist() == [[1, 3]] * 7 + [[-1, -1]]
    assert_allclose(logprobs, log_softmax(logits)[np.arange(8), tokens], atol=1e-6)
    assert_allclose(top_logprobs, log_softmax(logits)[:, [1, 3]], atol=1e-6)


def test_sample_reports_the_distribution_drawn_from_for_the_rows_that_ask(device: Device) -> None:
    logits = np.log(np.tile(np.array([0.1, 0.4, 0.2, 0.3], dtype=np.float32), (3, 1)))
    draws = [(0.5, 2, 1.0, 0.0, 1.0, 0.9, ()), (0.0, 1, 1.0, 0.0, 1.0, 0.0, ()), (0.5, 2, 1.0, 0.0, 1.0, 0.9, ())]
    tokens, logprobs, top_tokens, top = device.sample(
        logits, draws, 3, [b"", bytes([0b1001, 0, 0, 0]), b""], [True, True, False]
    )
    assert (tokens.tolist(), top_tokens.tolist()) == ([3, 3, 3], [[1, 3, -1], [3, 0, -1], [1, 3, 2]])
    assert_allclose(np.exp(logprobs), [0.36, 0.75, 0.3], atol=1e-6)
    assert_allclose(np.exp(top), [[0.64, 0.36, 0], [0.75, 0.25, 0], [0.4, 0.3, 0.2]], atol=1e-6)
    with pytest.raises(ValueError, match="processed"):
        device.sample(logits, draws, 3, processed=[True])


def test_empty_batches(device: Device) -> None:
    x, matrix, cache = normal(0, 4), pack(device, normal(5, 4)), LayerCache(16, 1, 4, "float16")
    device.write_cache(cache, normal(0, 12), device.angles(ints(), normal(2), 1), ints(), ints(), ints())
    assert device.linear(x, matrix).shape == (0, 5)
    assert device.linear_argmax(x, matrix).shape == (0,)
    assert device.attend(cache, x, ints(), ints(), ints(), 16, None, 1).shape == (0, 4)
    assert [part.shape for part in device.sample(x, [], 3)] == [(0,), (0,), (0, 3), (0, 3)]
    assert set(device.seconds()) == {"pack", "angles", "write_cache", "linear", "linear_argmax", "attend", "sample"}


def test_results_and_matrices_outlive_their_device() -> None:
    x, weights = normal(3, 7), normal(5, 7)
    matrix = pack(Device(2), weights)
    device = Device(2)
    kept = device.linear(x, matrix)[1:]
    device.linear(-x, matrix)
    del device
    assert_allclose(kept, x[1:] @ weights.T, atol=1e-5)


def test_python_threads_can_share_a_device() -> None:
    device = Device(2)
    matrix, batches = pack(device, normal(300, 200)), [normal(rows, 200) for rows in range(1, 60)]
    with ThreadPoolExecutor(4) as threads:
        products = list(threads.map(lambda x: device.linear(x, matrix), batches))
    for x, product in zip(batches, products, strict=True):
        assert_array_equal(product, device.linear(x, matrix))


def good_arguments(device: Device, kernel: str) -> dict[str, Any]:
    product = {"x": normal(2, 4), "matrix": pack(device, normal(3, 4))}
    cache = LayerCache(32, 2, 4, "float32")
    arguments: dict[str, dict[str, Any]] = {
        "pack": {"parts": [normal(3, 4)], "dtype": "float32", "format": "int8"},
        "linear": product,
        "linear_argmax": product,
        "angles": {"positions": ints(0), "frequencies": normal(2), "scale": 1},
        "write_cache": {
            "cache": cache,
            "qkv": normal(2, 24),
            "angles": normal(2, 4),
            "slots": ints(-1, 31),
            "copy_from": ints(31),
            "copy_to": ints(0),
        },
        "rotate": {"heads": normal(2, 8), "head_size": 4, "angles": normal(2, 2)},
        "attend": {
            "cache": cache,
            "queries": normal(2, 8),
            "positions": ints(31, 15),
            "table_starts": ints(0, 1),
            "pages": ints(1, 0),
            "page_size": 16,
            "first_keys": None,
            "scale": 1,
        },
        "sample": {"logits": normal(1, 4), "draws": [(1, 0, 1, 0, 1, 0.5, [3])], "top": 4},
    }
    return arguments[kernel]


MISALIGNED = np.zeros(33, dtype=np.uint8)[1:].view(np.float32).reshape(2, 4)
OVERLAPPING = np.lib.stride_tricks.as_strided(normal(4), (2, 3), (4, 4))


@pytest.mark.parametrize(
    ("kernel", "change", "error", "message"),
    [
        ("pack", {"format": "int3"}, ValueError, "int3 is not a number format"),
        ("pack", {"dtype": "int8"}, ValueError, "dtype must be a float type"),
        ("pack", {"format": "float16"}, ValueError, "format must be the dtype or"),
        ("pack", {"dtype": "float16"}, TypeError, "parts must be uint16"),
        ("pack", {"parts": []}, ValueError, "parts must not be empty"),
        ("pack", {"parts": [normal(3, 4), normal(3, 5)]}, ValueError, "parts must have the same width"),
        ("pack", {"gated": True}, ValueError, "needs two parts"),
        ("pack", {"bias": normal(4)}, ValueError, "bias must have one value for each row"),
        ("linear", {"x": np.zeros((2, 4))}, TypeError, "x must be float32 with 2 .* not float64"),
        ("linear", {"x": normal(2, 4).astype(">f4")}, TypeError, "x must be float32"),
        ("linear", {"x": normal(4)}, TypeError, "x must be float32 with 2 .* with 1"),
        ("linear", {"x": normal(2, 5)}, ValueError, "x must be as wide"),
        ("linear", {"x": normal(4, 2).T}, ValueError, "x must be contiguous"),
        ("linear", {"x": MISALIGNED}, ValueError, "x must be aligned"),
        ("linear", {"norm": Norm(normal(5), 0)}, ValueError, "norm must have one weight"),
        ("linear", {"add_to": normal(2, 4)}, ValueError, "add_to must have the shape"),
        ("linear", {"add_to": np.broadcast_to(normal(3), (2, 3))}, ValueError, "add_to must be writeable"),
        ("linear", {"add_to": OVERLAPPING}, ValueError, "add_to must not have overlapping rows"),
        ("linear_argmax", {"x": normal(2, 3)}, ValueError, "x must be as wide"),
        ("angles", {"positions": np.zeros(1, dtype=np.int64)}, TypeError, "positions must be int32"),
        ("write_cache", {"qkv": normal(2, 12)}, ValueError, "qkv must hold whole heads"),
        ("write_cache", {"angles": normal(2, 3)}, ValueError, "angles must be"),
        ("write_cache", {"angles": normal(2, 6)}, ValueError, "angles must be"),
        ("write_cache", {"slots": ints(0)}, ValueError, "slots must have one entry"),
        ("write_cache", {"slots": ints(0, 32)}, IndexError, "slots holds 32"),
        ("write_cache", {"slots": ints(0, 1, 2)[::2]}, ValueError, "slots must be contiguous"),
        ("write_cache", {"copy_from": ints(-1)}, IndexError, "copy_from holds -1, outside 0 to 31"),
        ("write_cache", {"copy_to": ints(32)}, IndexError, "copy_to holds 32"),
        ("write_cache", {"copy_to": ints()}, ValueError, "copy_from must be as long"),
        ("write_cache", {"key_norm": Norm(normal(8), 0)}, ValueError, "norm must have one weight"),
        ("write_cache", {"value_norm": Norm(normal(8), 0)}, ValueError, "norm must have one weight"),
        ("rotate", {"head_size": 0}, ValueError, "heads must hold whole heads"),
        ("rotate", {"head_size": 6}, ValueError, "heads must hold whole heads"),
        ("rotate", {"angles": normal(1, 2)}, ValueError, "angles must be"),
        ("rotate", {"norm": Norm(normal(2), 0)}, ValueError, "norm must have one weight"),
        ("attend", {"sinks": normal(3)}, ValueError, "sinks must have one entry"),
        ("attend", {"soft_cap": -1}, ValueError, "soft_cap must be"),
        ("attend", {"queries": normal(2, 12)}, ValueError, "queries must hold"),
        ("attend", {"positions": ints(0)}, ValueError, "must have one entry for each query"),
        ("attend", {"positions": ints(0, -1)}, IndexError, "positions holds -1"),
        ("attend", {"positions": ints(0, 16)}, ValueError, "page table ends before"),
        ("attend", {"table_starts": ints(0, -1)}, ValueError, "page table"),
        ("attend", {"pages": ints(0, 2)}, IndexError, "pages holds 2, outside 0 to 1"),
        ("attend", {"page_size": 0}, ValueError, "page_size must be positive"),
        ("attend", {"first_keys": ints(0, 16)}, ValueError, "first_keys must lie"),
        ("attend", {"first_keys": ints(0)}, ValueError, "one entry for each query"),
        ("sample", {"top": 5}, ValueError, "top must be within"),
        ("sample", {"draws": []}, ValueError, "draws must have one entry"),
        ("sample", {"draws": [(-1, 0, 1, 0, 1, 0.5, [])]}, ValueError, "out of range"),
        ("sample", {"draws": [(1, 0, np.nan, 0, 1, 0.5, [])]}, ValueError, "out of range"),
        ("sample", {"draws": [(1, 0, 1, 2, 1, 0.5, [])]}, ValueError, "out of range"),
        ("sample", {"draws": [(1, 0, 1, 0, 0, 0.5, [])]}, ValueError, "out of range"),
        ("sample", {"draws": [(1, 0, 1, 0, 2, 0.5, [4])]}, IndexError, "seen holds 4"),
    ],
)
def test_bad_arguments(kernel: str, change: dict[str, Any], error: type[Exception], message: str) -> None:
    device = Device(1)
    arguments = good_arguments(device, kernel)
    getattr(device, kernel)(**arguments)
    with pytest.raises(error, match=message):
        getattr(device, kernel)(**arguments | change)


@pytest.mark.parametrize(
    ("make", "arguments", "message"),
    [
        (Device, (0,), "threads must be at least 1"),
        (Device, (1, "mmx"), "cannot run mmx"),
        (LayerCache, (0, 1, 2, "float16"), "slots must be positive"),
        (LayerCache, (1, 1, 3, "float16"), "heads of an even size"),
        (LayerCache, (1, 1, 2, "int8"), "dtype must be float16, float32 or k16v8"),
        # Its size in bytes is a multiple of 2**64.
        (LayerCache, (16, 2**30, 2**30, "float32"), "heads are too large"),
    ],
)
def test_bad_constructor_arguments(make: type, arguments: tuple[object, ...], message: str) -> None:
    with pytest.raises(ValueError, match=message):
        make(*arguments)


def test_linear_argmax_refuses_a_gated_matrix() -> None:
    device = Device(1)
    matrix = device.pack([normal(3, 4)] * 2, "float32", "float32", gated=True)
    with pytest.raises(ValueError, match="must not be gated"):
        device.linear_argmax(normal(1, 4), matrix)


@pytest.mark.skipif(len(instruction_sets()) < 2, reason="needs two instruction sets")
def test_a_matrix_belongs_to_its_instruction_set() -> None:
    with pytest.raises(ValueError, match="packed for another instruction set"):
        Device(1).linear(normal(1, 4), pack(Device(1, "plain"), normal(3, 4)))


def test_slot_bytes_count_keys_values_and_padding() -> None:
    assert LayerCache.slot_bytes(3, 64, "float16") == 2 * 3 * 64 * 2
    assert LayerCache.slot_bytes(3, 6, "float32") == 2 * 3 * 16 * 4


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_rows_leave_and_enter_a_cache_as_keys_and_then_values(dtype: str) -> None:
    device, caches = Device(2), [LayerCache(40, 2, 16, dtype) for _ in range(2)]
    qkv, unturned = normal(3, 6 * 16), np.tile(np.repeat(np.float32([1, 0]), 8), (3, 1))
    device.write_cache(caches[0], qkv, unturned, ints(39, 0, 17), ints(), ints())
    taken, again = (np.empty((3, LayerCache.slot_bytes(2, 16, dtype)), np.uint8) for _ in range(2))
    device.take_rows(caches[:1], ints(39, 0, 17), [taken])
    assert_array_equal(taken.view(dtype), qkv[:, 32:].astype(dtype))
    device.put_rows(caches[1:], ints(5, 6, 33), [taken])
    device.take_rows(caches[1:], ints(33, 6, 5), [again])
    assert_array_equal(again[::-1], taken)
    with pytest.raises(IndexError, match="slots"):
        device.put_rows(caches[:1], ints(0, 1, 40), [taken])
    with pytest.raises(ValueError, match="slot bytes"):
        device.take_rows(caches[:1], ints(0, 1, 2), [taken[:, :-1]])


def test_a_row_of_integers_has_a_scale_after_each_head() -> None:
    device, cache, qkv = Device(1), LayerCache(20, 2, 16, "k16v8"), normal(3, 6 * 16)
    device.write_cache(cache, qkv, np.tile(np.repeat(np.float32([1, 0]), 8), (3, 1)), ints(19, 0, 6), ints(), ints())
    taken = np.empty((3, LayerCache.slot_bytes(2, 16, "k16v8")), np.uint8)
    device.take_rows([cache], ints(19, 0, 6), [taken])
    for rows, kind, given, bound in (
        (taken[:, :72], "i2", qkv[:, 32:64], 2e-4),
        (taken[:, 72:], "i1", qkv[:, 64:], 0.02),
    ):
        heads = rows.copy().view([("integers", kind, 16), ("scale", "f4", (1,))])
        assert_allclose((heads["integers"] * heads["scale"]).reshape(3, 32), given, atol=bound)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lengths": ints(2, 4)}, "add up to the rows"),
        ({"lengths": ints(6, -1)}, "lengths holds -1"),
        ({"kv_heads": 3}, "divide the heads"),
        ({"heads": 3}, "whole heads"),
        ({"radius": -1}, "radius"),
        ({"bias": normal(2, 3)}, "reach across the longest text"),
    ],
)
def test_attention_over_texts_checks_its_arguments(change: dict[str, Any], message: str) -> None:
    arguments = {"qkv": normal(5, 16), "lengths": ints(2, 3), "heads": 2, "kv_heads": 1, "scale": 1.0}
    with pytest.raises((ValueError, IndexError), match=message):
        Device(1).attend_texts(**arguments | change)
