"""When the CPU's greedy head has a screen. That a screen changes no token is tested in depth by `native/tests`."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from prefold_native import Device, Norm, instruction_sets

from pipeline.backends.cpu.greedy_head import GRACE_ROWS, GreedyHead
from tests.native.test_bindings import normal, pack

pytestmark = pytest.mark.skipif(instruction_sets() == ["plain"], reason="plain C++ has no use for a screen")
WEIGHTS = normal(4000, 64)


def test_a_screen_stays_while_it_settles_rows_and_goes_when_they_all_tie():
    device, x, norm = Device(2), normal(2 * GRACE_ROWS, 64), Norm(normal(64), 0.01)
    matrix = pack(device, WEIGHTS)
    head, expected = GreedyHead(device, matrix, 0.4), device.linear(x, matrix, norm).argmax(1)
    assert_array_equal(head.argmax(x, norm), expected)
    assert head.screen.nbytes < 1.2 * WEIGHTS.size
    assert not head.argmax(np.zeros((4 * GRACE_ROWS, 64), np.float32), norm).any()
    assert head.screen is None
    assert_array_equal(head.argmax(x, norm), expected)


def test_only_a_plain_float_matrix_has_a_screen_and_only_in_spare_memory(monkeypatch):
    device = Device(1)
    matrix = pack(device, WEIGHTS)
    monkeypatch.setattr("pipeline.core.machine.free_memory", lambda: 5 * WEIGHTS.size)
    assert GreedyHead(device, matrix, 0.4).screen
    assert not GreedyHead(device, matrix, 0.8).screen
    assert not GreedyHead(device, device.pack([WEIGHTS], "float32", "int8"), 0.4).screen
    assert not GreedyHead(device, device.stack([matrix, matrix]), 0.4).screen
