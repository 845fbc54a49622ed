import gc
import subprocess
import sys
import weakref
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
import torch

from pipeline.backends.bridge import placement, to_mlx, to_numpy, to_torch, wait_for_mlx, wait_for_torch
from pipeline.errors import Refusal

CONVERT = {"torch": to_torch, "mlx": to_mlx, "numpy": to_numpy}
CLASSES = {"torch": torch.Tensor, "mlx": mx.array, "numpy": np.ndarray}
PAIRS = [(source, target) for source in CONVERT for target in CONVERT]
SHARING = [("torch", "numpy"), ("numpy", "torch"), ("mlx", "torch"), ("mlx", "numpy")]
VALUES = {
    "bool": [True, False],
    **{f"int{bits}": [-(2 ** (bits - 1)), 2 ** (bits - 1) - 1] for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": [0, 2**bits - 1] for bits in (8, 16, 32, 64)},
    "float16": [1 + 2**-10, -np.inf],
    "bfloat16": [1 + 2**-7, -(2.0**100)],
    "float32": [1 + 2**-23, np.inf],
    "float64": [1 + 2**-52, 1e300],
    "complex64": [1 + 2j, -3j],
}
GRID = np.arange(12.0).reshape(3, 4)
LAYOUTS = {
    "plain": lambda array, library: array,
    "transposed": lambda array, library: array.T,
    "stepped": lambda array, library: array[1:, ::2],
    "broadcast": lambda array, library: library.broadcast_to(array[1], (2, 4)),
    "scalar": lambda array, library: array[1, 2, ...],
    "empty": lambda array, library: array[:0],
    "reversed": lambda array, library: array[::-1, ::-2],
    "reversed row": lambda array, library: array[:1][::-1],
}
LIBRARIES = {"torch": torch, "mlx": mx, "numpy": np}


def make(library, values=GRID, dtype="float32"):
    if library == "torch":
        return torch.tensor(values, dtype=getattr(torch, dtype))
    array = np.array(values, "float32" if dtype == "bfloat16" else dtype)
    return array if library == "numpy" else mx.array(array, getattr(mx, "bool_" if dtype == "bool" else dtype))


def type_of(array):
    return str(array.dtype).split(".")[-1]


def shares(source, result):
    """Whether a write to the last element of `result` shows in `source`."""
    (np.asarray(result) if isinstance(result, mx.array) else result)[(-1,) * result.ndim] = 99
    return bool((source == 99).any())


def churn():
    """Overwrite whatever memory the three libraries have freed."""
    gc.collect(0)
    mx.eval([mx.arange(size).astype(mx.float32) * -1 for size in (2048, 4096) for _ in range(8)])
    return [(torch.full((4096,), -1.0), np.full(4096, -1, "float32")) for _ in range(8)]


@pytest.mark.parametrize(
    ("source", "target", "dtype"),
    [(*pair, dtype) for pair in PAIRS for dtype in VALUES if (pair[0], dtype) != ("numpy", "bfloat16")],
)
def test_types_keep_their_extreme_values(source, target, dtype):
    result = CONVERT[target](make(source, VALUES[dtype], dtype))
    assert isinstance(result, CLASSES[target])
    assert type_of(result) == ("float32" if (target, dtype) == ("numpy", "bfloat16") else dtype)
    assert result.tolist() == VALUES[dtype]


@pytest.mark.parametrize("target", CONVERT)
@pytest.mark.parametrize(
    ("source", "dtype", "layout"),
    [
        (source, dtype, layout)
        for source in CONVERT
        for dtype in ("float32", "int64" if source == "numpy" else "bfloat16")
        for layout in LAYOUTS
        if not (source == "torch" and layout.startswith("reversed"))
    ],
)
def test_layouts_keep_their_shape_and_values(source, target, dtype, layout):
    result = CONVERT[target](LAYOUTS[layout](make(source, dtype=dtype), LIBRARIES[source]))
    expected = LAYOUTS[layout](GRID, np)
    assert (tuple(result.shape), result.tolist()) == (expected.shape, expected.tolist())


@pytest.mark.parametrize("layout", ["plain", "transposed", "stepped", "scalar"])
@pytest.mark.parametrize(("source", "target"), PAIRS)
def test_everything_shares_but_the_way_into_mlx(source, target, layout):
    array = LAYOUTS[layout](make(source), LIBRARIES[source])
    assert shares(array, CONVERT[target](array)) == (target != "mlx" or source == "mlx")


@pytest.mark.parametrize(
    ("source", "target", "dtype", "layout", "expected"),
    [
        ("mlx", "torch", "bfloat16", "stepped", True),
        ("mlx", "torch", "uint64", "plain", True),
        ("mlx", "torch", "float32", "broadcast", True),
        ("torch", "numpy", "float32", "broadcast", True),
        ("mlx", "numpy", "float32", "reversed", True),
        ("mlx", "torch", "float32", "reversed", False),
        ("numpy", "torch", "float32", "reversed", False),
        ("mlx", "numpy", "bfloat16", "plain", False),
        ("torch", "numpy", "bfloat16", "plain", False),
    ],
)
def test_sharing_in_special_cases(source, target, dtype, layout, expected):
    array = LAYOUTS[layout](make(source, dtype=dtype), LIBRARIES[source])
    assert shares(array, CONVERT[target](array)) == expected


@pytest.mark.parametrize("target", ["torch", "mlx"])
@pytest.mark.parametrize(
    "array",
    [
        np.frombuffer(np.float32([1, 2]).tobytes(), "float32"),
        np.array([1, 2], ">f4"),
        np.frombuffer(bytearray(b"\0" + np.float32([1, 2]).tobytes()), "float32", offset=1),
        np.array([(1, 0), (2, 0)], "c8,f4")["f0"],
    ],
    ids=["read-only", "big-endian", "unaligned", "field"],
)
def test_awkward_numpy_arrays_are_copied(array, target):
    result = CONVERT[target](array)
    assert result.tolist() == [1, 2]
    assert not shares(array, result)


@pytest.mark.parametrize("target", ["numpy", "mlx"])
def test_torch_flags_are_resolved(target):
    conjugate = torch.tensor([1 + 2j]).conj()
    results = CONVERT[target]([conjugate, conjugate.imag, torch.ones(1, requires_grad=True) * 3])
    assert [result.tolist() for result in results] == [[1 - 2j], [-2], [3]]


@pytest.mark.parametrize(("source", "target"), SHARING)
def test_a_view_outlives_the_last_name_of_its_source(source, target):
    array = make(source, np.arange(4096))
    view = CONVERT[target](array)
    del array
    churn()
    assert view.tolist() == list(range(4096))


def test_the_owner_is_freed_with_the_view():
    array = make("numpy")
    owner, view = weakref.ref(array), to_torch(array)
    del array
    assert owner() is not None
    del view
    assert owner() is None


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("target", ["torch", "numpy"])
def test_mlx_neither_frees_nor_reuses_viewed_memory(target, dtype):
    array = make("mlx", np.ones(4096), dtype)
    view = CONVERT[target](array)
    array[0] = 7
    array += 1
    mx.eval(array)
    churn()
    assert (array[:2].tolist(), view.tolist()) == ([8, 2], [1] * 4096)


def test_an_mlx_array_outlives_a_mapped_file(tmp_path):
    mapped = np.memmap(tmp_path / "weights", "float32", "w+", shape=4096)
    mapped[:] = 1
    total = to_mlx(mapped).sum()
    mapped[:] = 0
    mapped.base.close()
    del mapped
    assert total.item() == 4096


@pytest.mark.parametrize("target", CONVERT)
def test_a_nest_keeps_its_form_and_is_evaluated_once(target, monkeypatch):
    pair, calls, evaluate = namedtuple("pair", "left right"), [], mx.eval
    monkeypatch.setattr(mx, "eval", lambda arrays: calls.append(evaluate(arrays)))
    lazy = mx.array(1) + 1
    nest = {"a": [lazy, (lazy.astype(mx.bfloat16) + 1,)], 7: pair(torch.tensor(4), np.int8(5)), "none": []}
    result = CONVERT[target](nest)
    assert len(calls) == 1
    assert result == {"a": [2, (3,)], 7: (4, 5), "none": []}
    assert all(isinstance(leaf, CLASSES[target]) for leaf in (result["a"][0], *result["a"][1], *result[7]))
    assert type(result[7]) is pair


@pytest.mark.parametrize("source", CONVERT)
def test_narrow_rounds_only_float64(source):
    wide, whole = to_mlx([make(source, [1 + 2**-52], "float64"), make(source, [2**40], "int64")], narrow=True)
    assert (wide.dtype, wide.item(), whole.dtype, whole.item()) == (mx.float32, 1, mx.int64, 2**40)


def test_complex128_enters_mlx_only_narrowed():
    array = np.array([0.1j])
    assert to_numpy(to_torch(array)).tolist() == [0.1j]
    assert to_mlx(array, narrow=True).dtype == mx.complex64
    with pytest.raises(Refusal, match="narrow=True"):
        to_mlx(array)


@pytest.mark.parametrize("target", CONVERT)
@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ([1.5], "not float"),
        (np.array(["a"]), "<U1"),
        (np.array([None]), "object"),
        (np.ma.array([1], mask=[True]), "mask"),
        (torch.zeros(1, dtype=torch.float8_e4m3fn), "float8_e4m3fn"),
        (torch.eye(2).to_sparse(), "sparse"),
        (torch.zeros(1, device="meta"), "meta"),
    ],
)
def test_refusals_name_the_cause(target, value, cause):
    with pytest.raises(Refusal, match=cause):
        CONVERT[target](value)


def test_only_evaluated_arrays_cross_threads():
    with ThreadPoolExecutor(1) as worker:
        lazy, ready = worker.submit(lambda: (mx.arange(2) + 1, to_mlx(mx.arange(2).astype(mx.bfloat16)))).result()
        worker.submit(mx.clear_streams).result()
    assert to_torch(ready).tolist() == [0, 1]
    with pytest.raises(Refusal, match="another thread"):
        to_torch(lazy)


def test_a_gibibyte_stays_off_mps():
    assert [placement(size, "mps:0").type for size in (2**30 - 1, 2**30)] == ["mps", "cpu"]
    assert placement(2**30, "cuda:1") == torch.device("cuda:1")
    large = [torch.zeros(1).expand(2**28), mx.broadcast_to(mx.zeros(1), (2**28,))]  # Four bytes of memory each.
    assert [tensor.device.type for tensor in to_torch(large, device="mps")] == ["cpu", "cpu"]
    assert [tensor.device.type for tensor in to_torch(large, device="meta")] == ["meta", "meta"]


def test_after_the_mlx_barrier_a_write_cannot_reach_queued_work():
    array = mx.ones((256, 256))
    view = to_numpy(array)
    total = array
    for _ in range(200):
        total = total + array
    mx.async_eval(total)
    wait_for_mlx()
    view[:] = 0
    assert total.min().item() == 201


@pytest.mark.parametrize("active", [[], ["mps"], ["cuda"]])
def test_the_torch_barrier_waits_only_for_active_devices(active, monkeypatch):
    waited = []
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: "mps" in active)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: "cuda" in active)
    monkeypatch.setattr(torch.mps, "synchronize", lambda: waited.append("mps"))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: waited.append("cuda"))
    wait_for_torch()
    assert waited == active


def test_without_mlx():
    script = """
import sys
sys.modules["mlx"] = None
import numpy as np
from pipeline.backends import bridge
bridge.wait_for_mlx()
print(bridge.to_numpy(bridge.to_torch(np.arange(3))))
bridge.to_mlx(np.arange(3))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.stdout == "[0 1 2]\n"
    assert done.stderr.rstrip().endswith("pip install 'prefold[mlx]'")


@pytest.mark.parametrize(
    "device", [pytest.param("mps", marks=pytest.mark.metal), pytest.param("cuda", marks=pytest.mark.cuda)]
)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_round_trip_through_a_gpu(device, layout, dtype):
    tensor = to_torch(LAYOUTS[layout](make("mlx", dtype=dtype), mx), device=device)
    assert tensor.device.type == device
    results = [to_numpy(tensor + 1), to_mlx(tensor + 1), to_mlx(tensor + 1, share=True)]
    assert [result.tolist() for result in results] == [LAYOUTS[layout](GRID + 1, np).tolist()] * 3


@pytest.mark.metal
def test_mlx_shares_with_mps_only_when_asked():
    array = mx.zeros(4096)
    assert to_torch(array).device.type == "cpu"
    to_torch(array, device="mps").add_(1)
    wait_for_torch()
    assert array.tolist() == [1] * 4096


@pytest.mark.metal
@pytest.mark.parametrize("device", ["cpu", "mps"])
def test_mlx_adopts_memory_only_when_asked(device):
    tensor = torch.zeros(2**20, device=device)
    copied, shared = to_mlx(tensor), to_mlx(tensor, share=True)
    tensor.add_(1)
    wait_for_torch()
    assert (copied.max().item(), shared.min().item()) == (0, 1)


@pytest.mark.metal
def test_share_never_lets_mlx_write_to_the_source():
    tensor = torch.ones(4096)
    assert (to_mlx(tensor, share=True) + 1).tolist() == [2] * 4096
    assert tensor.tolist() == [1] * 4096
