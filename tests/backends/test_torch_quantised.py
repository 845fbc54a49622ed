"""The torch backend's weight-only products: in stock PyTorch, in Triton's interpreter, and on a GPU."""

import re
import sys
from contextlib import nullcontext
from itertools import chain

import pytest
import torch
from torch.nn.functional import silu

from pipeline.backends.quantised.blocks import QuantisedBlocks, Scales, split
from pipeline.backends.quantised.codes import E2M1, E4M3, integers, pack_codes
from pipeline.backends.select import open_backend
from pipeline.backends.specs import ExpertBiases, MoeRouting
from pipeline.backends.torch import products
from pipeline.backends.torch.matrices import DenseWeights
from pipeline.backends.torch.products import PlainProducts, Spans
from pipeline.config.validate import validate
from tests.support.hardware import Hardware
from tests.support.quantised import LAYOUTS, UNEVEN, random_blocks
from tests.support.torch_operations import WAITING, LargestTensor, TorchOperations
from tests.support.triton_kernels import compiled_for, interpreted

ON_GPU = pytest.param("cuda", marks=pytest.mark.cuda)
ON_GPU_PLAIN = pytest.param("cuda plain", marks=pytest.mark.cuda)
BOUNDS = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 2e-2}
# Between them these have every width of period, kind of level, kind of scale and kind of offset.
VARIED = ["Q3_K", "Q5_K", "IQ4_NL", "NVFP4", "block FP8"]


def routes(*names):
    return pytest.mark.parametrize("route", names, indirect=True)


class Route:
    def __init__(self, name):
        self.hardware, self.device = (Hardware("cuda"), "cuda") if "cuda" in name else (Hardware("torch"), "cpu")
        self.products = "PlainProducts" if "plain" in name else "TritonProducts"

    def open(self, dtype="float32", **groups):
        self.dtype = dtype
        self.backend = open_backend(validate(self.hardware.groups(dtype) | groups), [])
        return self.backend.weights, self.backend.ops

    def noise(self, *shape):
        x = torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))
        return x.to(self.device, getattr(torch, self.dtype))

    def check(self, found, expected, steps=1):
        assert found.dtype == getattr(torch, self.dtype)
        assert (floats(found) - expected).abs().max() < steps * BOUNDS[self.dtype] * expected.abs().max()


@pytest.fixture
def route(request, monkeypatch):
    if request.param == "cuda plain":
        monkeypatch.setitem(sys.modules, "pipeline.backends.torch.kernels.products", None)
    with interpreted() if request.param == "triton" else nullcontext():
        yield Route(request.param)


@pytest.fixture
def no_trial(route, monkeypatch):
    """In the interpreter a trial takes longer than the test, which checks the same thing."""
    if route.device == "cpu":
        monkeypatch.setattr("pipeline.backends.torch.trials.Trials.fault", lambda *arguments: "")


def floats(x):
    return x.cpu().float()


def check_matrix(route, blocks, dtype="float32", rows=(1, 19)):
    (weights, ops), expected = route.open(dtype), blocks.float()
    matrix = weights.matrix([blocks])
    assert type(matrix.parts[0].products).__name__ == route.products
    for count in rows:
        x = route.noise(count, blocks.columns)
        route.check(ops.linear(x, matrix), floats(x) @ expected.T)
    residual = route.noise(count, len(blocks)) * expected.abs().max().item()
    total = floats(residual) + floats(x) @ expected.T
    route.check(ops.linear(x, matrix, add_to=residual), total)
    route.check(residual, total)  # in place, so that it takes no launch of its own
    tokens = torch.tensor([len(blocks) - 1, 0, 2, 0])
    route.check(ops.embed(weights.table(blocks, matrix), tokens.to(route.device)), expected[tokens])


def random_experts(layouts, hidden=72, size=40):
    """`layouts` has those of the gate, up and down of each expert. None is a plain matrix."""
    shapes = (size, hidden), (size, hidden), (hidden, size)
    return [
        [
            random_blocks(name, *shape, seed=3 * number + at) if name else random_blocks("Q8_0", *shape, at).float()
            for at, (name, shape) in enumerate(zip(names, shapes, strict=True))
        ]
        for number, names in enumerate(layouts)
    ]


def check_experts(route, experts, dtype="float32", rows=(1, 45), shared=0):
    (weights, ops), (size, hidden), count = route.open(dtype), experts[0][0].shape, len(experts)
    router = floats(route.noise(count - shared, hidden))
    biases = ExpertBiases(*(floats(route.noise(count, width)) for width in (size, size, hidden)))
    loaded = weights.experts(router, experts, MoeRouting(2, normalised=False, shared=shared), "silu", biases)
    for stack in chain(*loaded.gate_up.parts, *loaded.down.parts):
        assert isinstance(stack.weights, DenseWeights) or type(stack.weights.products).__name__ == route.products
    gates, ups, downs = (torch.stack([one.float() for one in matrices]) for matrices in zip(*experts, strict=True))
    for length in rows:
        x = route.noise(length, hidden) / 8
        inner = silu(floats(x) @ gates.mT + biases.gate[:, None]) * (floats(x) @ ups.mT + biases.up[:, None])
        outputs = inner @ downs.mT + biases.down[:, None]
        shares, picked = (floats(x) @ router.T).softmax(1).topk(2)
        expected = (outputs[picked, torch.arange(length)[:, None]] * shares[:, :, None]).sum(1)
        route.check(ops.moe(x, loaded), expected + outputs[count - shared :].sum(0), steps=3)
    return loaded


def stacks(grouped):
    return [[stack.members.tolist() for stack in part] for part in grouped.parts]


def check_layout(route, name, dtype):
    check_matrix(route, random_blocks(name, 37, 523), dtype, rows=(1, 19, 300))
    check_experts(route, random_experts([[name] * 3] * 5), dtype)


@routes("plain", ON_GPU, ON_GPU_PLAIN)
@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout(route, name):
    check_layout(route, name, "float32")


@routes("plain", ON_GPU_PLAIN)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_stock_products_in_16_bits(route, dtype):
    check_layout(route, "Q4_K", dtype)


@routes(ON_GPU)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_on_tensor_cores(route, name, dtype):
    check_layout(route, name, dtype)


@pytest.mark.slow
@routes("triton")
@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_in_the_interpreter(route, name, no_trial):
    check_matrix(route, random_blocks(name, 37, 523), "float16")


@routes("triton")
@pytest.mark.parametrize("name", VARIED)
def test_varied_layouts_in_the_interpreter(route, name, no_trial):
    check_matrix(route, random_blocks(name, 21, 267), "float16", rows=[2])


@routes("triton")
@pytest.mark.parametrize("dtype", ["float32", pytest.param("float16", marks=pytest.mark.slow)])
def test_every_kind_of_tile_passes_its_trial_in_the_interpreter(route, dtype):
    check_matrix(route, random_blocks("Q4_K", 37, 70), dtype, rows=[19, 300])


@routes("triton")
@pytest.mark.parametrize("dtype", ["float16", pytest.param("float32", marks=pytest.mark.slow)])
def test_experts_in_the_interpreter(route, dtype, no_trial):
    check_experts(route, random_experts([["Q4_0"] * 3] * 3, 40, 24), dtype, rows=(1, 110))


@routes("plain", "triton", ON_GPU)
@pytest.mark.parametrize("levels", [E2M1, E4M3, UNEVEN, UNEVEN[::-1], integers(7, 3), (0.5, -2.0, 7.0, 1.25)])
def test_every_code_gives_exactly_its_level(route, levels, no_trial):
    codes = pack_codes(torch.arange(len(levels), dtype=torch.uint8)[None], len(levels).bit_length() - 1)
    weights, ops = route.open()
    table = weights.table(QuantisedBlocks(codes, len(levels), levels, len(levels), Scales(torch.ones(1, 1))))
    assert ops.embed(table, torch.tensor([0], device=route.device))[0].tolist() == list(levels)


@routes("plain", pytest.param("triton", marks=pytest.mark.slow), ON_GPU)
@pytest.mark.parametrize(("start", "length"), [(0, 100), (24, 72), (5, 35), (200, 56)])
def test_the_columns_of_one_rank(route, start, length, no_trial):
    """A cut through a block leaves blocks and spans of odd sizes."""
    check_matrix(route, random_blocks("Q5_K", 9, 512).take_columns(torch.arange(start, start + length)))


@routes("plain", pytest.param("triton", marks=pytest.mark.slow), ON_GPU)
def test_parts_of_mixed_layouts_with_biases_and_a_gate(route, no_trial):
    (weights, ops), names = route.open(), ["Q4_K", "Q4_K", "Q6_K", "activation order", "activation order", "Q8_0"]
    parts = [random_blocks(name, 6, 72, seed) for seed, name in enumerate(names)]
    parts[-1] = parts[-1].float()
    x, bias = route.noise(5, 72), floats(route.noise(36))
    matrix = weights.matrix(parts, bias.split(6), gated=True)
    first, second = (floats(x) @ torch.cat([part.float() for part in parts]).T + bias).chunk(2, 1)
    route.check(ops.linear(x, matrix), silu(first) * second)
    assert (len(matrix.parts), matrix.outputs) == (5, 36)


MIXED_EXPERTS = {
    "a shared expert": ([["Q4_K"] * 3] * 4 + [["Q8_0"] * 3], [[[0, 1, 2, 3], [4]]]),
    "a plain shared expert": ([["MXFP4"] * 3] * 4 + [[None] * 3], [[[0, 1, 2, 3], [4]]]),
    "gate and up": ([["Q4_K", "Q5_K", None]] * 5, [[[0, 1, 2, 3, 4]]] * 2),
    "in turns": ([[name] * 3 for name in (None, "Q4_0", None, "Q3_K", "Q4_0")], [[[0, 2], [1, 4], [3]]]),
    "orders": ([["activation order"] * 3] * 4 + [["Q4_0"] * 3], [[[0, 1, 2, 3], [4]]] * 2),
}


@routes("plain", pytest.param("triton", marks=pytest.mark.slow), ON_GPU)
@pytest.mark.parametrize("name", MIXED_EXPERTS)
def test_experts_of_mixed_layouts(route, name, no_trial):
    layouts, expected = MIXED_EXPERTS[name]
    assert stacks(check_experts(route, random_experts(layouts), rows=(1, 9), shared=1).gate_up) == expected


@routes("plain", ON_GPU)
def test_a_gate_and_an_up_in_one_order_share_a_product(route):
    experts = [
        [*split(random_blocks("activation order", 80, 72, seed), [40, 40]), random_blocks("Q4_0", 72, 40, seed)]
        for seed in range(3)
    ]
    assert stacks(check_experts(route, experts).gate_up) == [[[0, 1, 2]]]


@routes("plain", ON_GPU)
def test_quantised_experts_may_have_any_size(route):
    check_experts(route, random_experts([["affine 3"] * 3] * 3, hidden=13, size=7))


@routes("plain")
@pytest.mark.parametrize("name", ["Q5_K", "Q8_0"])
def test_a_product_holds_one_slice_in_floats_and_waits_for_nothing(route, name, monkeypatch):
    monkeypatch.setattr(PlainProducts, "slice_weights", slice_weights := 2**13)
    check_matrix(route, blocks := random_blocks(name, 500, 256))
    loaded = check_experts(route, random_experts([[name] * 3] * 9, hidden=256, size=40), rows=(1, 4, 45))
    (weights, ops), x = route.open(), route.noise(5, 256)
    matrix = weights.matrix([blocks])
    with LargestTensor() as memory, TorchOperations() as recorder:
        ops.linear(x, matrix)
        ops.moe(x, loaded)
    assert 4 * slice_weights <= memory.largest <= 8 * slice_weights
    assert not WAITING & set(recorder.counts)


@routes(ON_GPU, ON_GPU_PLAIN)
@pytest.mark.parametrize("name", VARIED)
def test_large_products_repeat_never_synchronise_and_keep_to_their_memory(route, name):
    check_matrix(route, blocks := random_blocks(name, 9000, 4096), "float16", rows=(1, 100, 300))
    loaded = check_experts(route, random_experts([[name] * 3] * 9, 4096, 512), "float32", rows=(1, 300))
    (weights, ops), few, many = route.open(), route.noise(3, 4096), route.noise(300, 4096)
    matrix = weights.matrix([blocks])
    for run in (lambda: ops.linear(few, matrix), lambda: ops.linear(many, matrix), lambda: ops.moe(few, loaded)):
        first = run()
        torch.cuda.reset_peak_memory_stats()
        torch.cuda.set_sync_debug_mode("error")
        try:
            second = run()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= products.WORKING_BYTES
        assert torch.equal(first, second)


@routes("plain", ON_GPU)
@pytest.mark.parametrize("name", ["Q4_K", "NVFP4"])
def test_the_device_holds_one_copy_of_a_tied_head_as_it_was_stored(route, name):
    (weights, _), blocks = route.open("float16"), random_blocks(name, 40, 256)
    head = weights.matrix([blocks])
    assert weights.table(blocks, head) is head.parts[0]
    for held, stored in zip(head.parts[0].products.blocks.tensors, blocks.tensors, strict=True):
        assert held.dtype == stored.dtype and held.device.type == route.device and held.data_ptr() != stored.data_ptr()
        assert torch.equal(held.cpu().view(torch.uint8), stored.view(torch.uint8))


@routes("triton")
@pytest.mark.parametrize("method", ["dequantise", "multiply", "multiply_spans"])
def test_kernels_that_fail_their_trial_are_passed_over_with_one_warning(route, method, monkeypatch, caplog):
    from pipeline.backends.torch.kernels.products import TritonProducts

    right = getattr(TritonProducts, method)
    monkeypatch.setattr(TritonProducts, method, lambda *arguments: right(*arguments) * 1.0003)  # as TF32 may err
    route.products = "PlainProducts"
    if method == "multiply_spans":
        check_experts(route, random_experts([["Q4_0"] * 3] * 2, 16, 16), rows=[1])
    else:
        check_matrix(route, random_blocks("Q4_0", 5, 32))
    (warning,) = caplog.messages
    assert "Triton's quantised product cannot run: its answers differ" in warning


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "dtype", "name"),
    [
        (75, "float16", "Q4_K"),
        (80, "float32", "Q5_K"),
        (80, "float16", "NVFP4"),
        (80, "bfloat16", "Q6_K"),
        (90, "float32", "block FP8"),
        (90, "float16", "IQ4_XS"),
        (90, "bfloat16", "Q5_K"),
    ],
)
def test_the_kernels_compile_and_fit_a_gpu(capability, dtype, name, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    with compiled_for(capability) as kernels:
        from pipeline.backends.torch.kernels.products import TritonProducts

        one, stack = (TritonProducts(random_blocks(name, 128, 4096), count) for count in (1, 2))
        one._generation = stack._generation = capability // 10
        x, edges = torch.zeros(40, 4096, dtype=getattr(torch, dtype)), torch.zeros(2, dtype=torch.int32)
        for rows in (x[:1], x):
            one.multiply(rows)
            stack.multiply_spans(rows, Spans(edges, edges))
        one.dequantise(torch.arange(3), x.dtype)
    assert [kernel.name for kernel in kernels] == ["_multiply"] * 4 + ["_dequantise"]
    for kernel in kernels:
        assert kernel.spilled_bytes == 0 and kernel.shared_bytes <= 48 * 2**10
        assert "tf32" not in kernel.ptx
        uses_tensor_cores = kernel.name == "_multiply" and capability >= 80 and dtype != "float32"
        assert bool(re.search(r"mma\.\S*\.f32\.b?f16\.b?f16", kernel.ptx)) == uses_tensor_cores


@routes("plain")
def test_without_triton_a_gpu_warns_and_a_cpu_does_not(route, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "triton", None)
    for module in ("products", "blocks"):
        monkeypatch.delitem(sys.modules, f"pipeline.backends.torch.kernels.{module}", raising=False)
    check_matrix(route, random_blocks("Q4_0", 5, 32))
    assert not caplog.messages
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    check_matrix(route, random_blocks("Q4_0", 5, 32))
    assert "Triton's quantised product cannot run: import of triton" in caplog.text


@routes("plain")
def test_the_pool_leaves_room_to_dequantise(route, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (2**30, 2**40))
    weights, budgets = route.open()[0], []
    route.backend._on_gpu = True
    for weight in (torch.ones(8, 32), random_blocks("Q4_0", 8, 32)):
        weights.matrix([weight])
        budgets.append(route.backend.cache_budget(lambda: None))
    assert 1 - budgets[1] / budgets[0] == pytest.approx(products.WORKING_BYTES / 2**30)


@routes("plain", ON_GPU)
@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_rounding_gives_the_weights_of_the_cpu_backend(route, precision, monkeypatch):
    monkeypatch.setattr("pipeline.backends.torch.rounding.SLICE_WEIGHTS", 1000)
    weights, ops = route.open(model={"precision": precision})
    weight, identity = floats(route.noise(50, 201)), torch.eye(201)
    weight[3], weight[4, :64] = 0, weight[4, :64] * 1e-6
    model = {"precision": precision, "short_sums": False}
    cpu = open_backend(validate({"hardware": {"backend": "cpu"}, "model": model}), [])
    expected = cpu.ops.to_torch(cpu.ops.linear(identity.numpy(), cpu.weights.matrix([weight])))
    cpu.close()
    found = ops.linear(identity.to(route.device), weights.matrix([weight]))
    torch.testing.assert_close(floats(found), expected, rtol=1e-4, atol=0)
    assert not torch.allclose(expected, weight.T, atol=1e-3)


@routes("plain")
@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_rounding_spares_tables_and_exact_matrices_and_hides_no_nan(route, precision):
    weights, ops = route.open(model={"precision": precision})
    weight = route.noise(9, 100)
    assert torch.equal(ops.embed(weights.table(weight, weights.matrix([weight])), torch.arange(9)), weight)
    assert torch.equal(ops.linear(torch.eye(100), weights.matrix([weight], exact=True)), weight.T)
    weight[2, 70], weight[5, 1] = torch.nan, torch.inf
    assert ops.linear(torch.ones(1, 100), weights.matrix([weight]))[0].isfinite().tolist() == [
        row not in (2, 5) for row in range(9)
    ]
