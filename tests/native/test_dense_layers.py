"""What `Device.run_layers` refuses, and its bits with a gate and values of different formats."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from prefold_native import DenseLayer, Device, LayerCache, Norm

from tests.native.test_bindings import ints, normal, pack

HIDDEN, HEAD, INNER = 20, 8, 12
WRITE = normal(3, HEAD), ints(0, 1, 2), ints(), ints()
PLAN = ints(0, 1, 2), ints(0, 0, 0), ints(0), 16, None, 0.3, True, 0.0


@pytest.fixture
def device():
    return Device(2)


def parts_of(device, **changes):
    gate, up = pack(device, normal(INNER, HIDDEN)), device.pack([normal(INNER, HIDDEN, seed=1)], "float32", "int16")
    return {
        "cache": LayerCache(16, 1, HEAD, "float16"),
        "attention_norm": Norm(normal(HIDDEN), 0.01),
        "qkv": pack(device, normal(4 * HEAD, HIDDEN)),
        **{name: Norm(normal(HEAD, seed=len(name)), 0.01) for name in ("query_norm", "key_norm")},
        "value_norm": Norm(normal(HEAD), 0.01),
        "output": pack(device, normal(HIDDEN, 2 * HEAD)),
        "mlp_norm": Norm(normal(HIDDEN, seed=1), 0.01),
        "gate_up": device.stack([gate, up], gated=True),
        "down": pack(device, normal(HIDDEN, INNER)),
    } | changes


def test_layers_equal_their_kernels_one_by_one(device):
    layers, x = [parts_of(device), parts_of(device)], normal(3, HIDDEN)
    expected = x.copy()
    device.run_layers(x, [DenseLayer(**parts) for parts in layers], *WRITE, PLAN)
    for parts in layers:
        cache, attention_norm, projections, *head_norms, output, mlp_norm, gate_up, down = parts.values()
        qkv = device.linear(expected, projections, attention_norm)
        device.write_cache(cache, qkv, *WRITE, *head_norms)
        device.linear(device.attend(cache, qkv[:, : 2 * HEAD], *PLAN), output, None, expected)
        device.linear(device.linear(expected, gate_up, mlp_norm), down, None, expected)
    assert np.isfinite(x).all()
    assert_array_equal(x, expected)


def test_parts_that_do_not_fit_are_refused(device):
    for changes, complaint in [
        ({"cache": LayerCache(16, 2, HEAD, "float16")}, "must fit"),
        ({"down": pack(device, normal(HIDDEN, INNER + 1))}, "must fit"),
        ({"gate_up": pack(device, normal(INNER, HIDDEN))}, "gated"),
        ({"key_norm": Norm(normal(HIDDEN), 0.01)}, "one weight for each column"),
    ]:
        with pytest.raises(ValueError, match=complaint):
            DenseLayer(**parts_of(device, **changes))


def test_a_step_that_does_not_fit_is_refused(device):
    layer, x = DenseLayer(**parts_of(device)), normal(3, HIDDEN)
    smaller = DenseLayer(**parts_of(device, cache=LayerCache(2, 1, HEAD, "float16")))
    for rows, layers, complaint in [
        (x, [], "must not be empty"),
        (x, [layer, smaller], "one shape"),
        (x, [None], "one shape"),
        (x[:, :-1], [layer], "as wide as"),
        (x[:2], [layer], "angles"),
    ]:
        with pytest.raises(ValueError, match=complaint):
            device.run_layers(rows, layers, *WRITE, PLAN)
    with pytest.raises(IndexError, match="pages"):
        device.run_layers(x, [layer], *WRITE, (*PLAN[:2], ints(1), *PLAN[3:]))
