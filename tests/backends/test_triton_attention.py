"""When Triton's attention is chosen, what it promises a CUDA graph, and what it compiles to."""

import re
from contextlib import nullcontext
from pkgutil import resolve_name

import pytest
import torch

from pipeline.backends.select import open_backend
from pipeline.backends.specs import Attention, KvCacheSpec, LatentCacheSpec, Rope
from pipeline.backends.torch import attention_trial
from pipeline.backends.torch.arrays import TorchArrays
from pipeline.backends.torch.caches import TorchPool
from pipeline.config.validate import validate
from pipeline.core.step import Step
from pipeline.errors import Refusal
from tests.support.sampled import sampled
from tests.support.triton_kernels import compiled_for, interpreted, require_triton

LAYER = Attention(2, KvCacheSpec(1, 16))
SHARED_BYTES = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}


def opened(layers=(LAYER,), **hardware):
    return open_backend(
        validate({"hardware": {"backend": "cuda", "device": "cpu", "dtype": "float16"} | hardware}), layers
    )


def in_triton(dtype="float16"):
    require_triton()
    from pipeline.backends.torch.triton_attention import TritonAttention

    return TritonAttention(TorchArrays(torch.device("cpu")), dtype, dtype, share_prefixes=True)


def test_it_is_the_default_once_it_passes_its_trial():
    with interpreted():
        backend = opened([LAYER, Attention(2, KvCacheSpec(1, 16), window=4096)])
        assert "stock attention" in opened(attention="stock").device
        assert "stock attention" in opened(triton=False).device
    assert "triton attention" in backend.device
    assert [outcome.fault for outcome in backend.trials.outcomes if "attention" in outcome.name] == [""]


@pytest.mark.parametrize(
    ("interprets", "settings", "cause"),
    [
        (False, {}, "on a CPU it needs TRITON_INTERPRET=1"),
        (True, {"triton": False}, "hardware.triton=false turns it off"),
        (True, {"dtype": "bfloat16"}, "Triton's interpreter has no bfloat16"),
        (True, {"layers": []}, "the model's attention is not of a kind"),
        (True, {"layers": [Attention(1, KvCacheSpec(1, 1024))]}, "the model's heads of 1024 are too wide"),
    ],
)
def test_it_is_refused_by_name_where_it_cannot_run(interprets, settings, cause):
    refused = pytest.raises(Refusal, match=f"^hardware.attention=triton cannot run: {cause}")
    with interpreted() if interprets else nullcontext(), refused:
        opened(attention="triton", **settings)


def without_copies(writes):
    return lambda step: writes(step)[: len(step.slots)]


def without_sinks(attend):
    return lambda *arguments: attend(*arguments[:-1], None)


def without_merging(attend):
    return lambda pool, queries, tables, *rest: attend(pool, queries, tables._replace(merges=False), *rest)


@pytest.mark.parametrize(
    ("part", "broken"),
    [
        ("triton_attention._writes", without_copies),
        pytest.param("kernels.attention.attend", without_sinks, marks=pytest.mark.slow),
        pytest.param("kernels.attention.attend", without_merging, marks=pytest.mark.slow),
    ],
)
def test_a_kernel_that_disagrees_is_dropped_with_a_warning(part, broken, monkeypatch, caplog):
    with interpreted():
        name = f"pipeline.backends.torch.{part}"
        monkeypatch.setattr(name, broken(resolve_name(name)))
        assert "stock attention" in opened().device
    assert "Triton's attention cannot run: its answers differ from the plain path's" in caplog.text


def decoding(lengths, shared_pages):
    step = Step(16)
    for length in lengths:
        step.tokens.append(0)
        step.positions.append(length - 1)
        step.table_starts.append(len(step.pages))
        step.pages.extend([at + len(step.pages) * (at >= shared_pages) for at in range(-(-length // 16))])
        step.slots.append(step.pages[-1] * 16 + (length - 1) % 16)
    return step


def test_the_shapes_of_a_decode_step_follow_from_its_rows_alone():
    paged = in_triton()

    def shapes(step):
        batch = paged.prepare(step)
        tiles, queries, _, *scalars = paged.plan(batch, LAYER).tables
        *tables, count = paged.rope_table(batch, Rope((1.0, 0.1)))
        return [tensor.shape for tensor in (tiles, queries, *batch.writes, *tables)], scalars, count

    steps = decoding([1] * 4, 0), decoding([900] * 4, 50), decoding([50_000, 3, 700, 16], 0)
    assert shapes(steps[0]) == shapes(steps[1]) == shapes(steps[2])


LAYERS = {f"{size}": Attention(32, KvCacheSpec(8, size)) for size in (64, 128, 256)}
MORE_LAYERS = {
    "80": Attention(32, KvCacheSpec(32, 80)),
    "256 capped": Attention(16, KvCacheSpec(8, 256), soft_cap=50),
    "512": Attention(16, KvCacheSpec(2, 512)),
    "latent": Attention(16, LatentCacheSpec(512, 576)),
}


def targets(dtypes, layers):
    return [(capability, dtype, name) for dtype in dtypes for capability in SHARED_BYTES for name in layers]


@pytest.mark.slow
@pytest.mark.parametrize(
    "target",
    [
        *targets(["bfloat16"], LAYERS),
        *sampled(targets(["float16", "float32"], LAYERS), every=4),
        *sampled(targets(["bfloat16"], MORE_LAYERS), every=3),
    ],
    ids=lambda target: "sm{}-{}-{}".format(*target),
)
def test_a_layer_is_three_kernels_that_fit_the_gpu(target):
    capability, dtype, name = target
    layer, paged = (LAYERS | MORE_LAYERS)[name], in_triton(dtype)
    spec, batch = layer.cache, paged.prepare(decoding([900] * 4, 50))
    cache = TorchPool(torch.empty(16, *spec.slot_shape, dtype=getattr(torch, dtype)))
    projected = cache.rows.new_empty(4, (layer.heads + spec.slot_shape[0]) * spec.head_size)
    with compiled_for(capability) as kernels:
        queries = attention_trial.write(paged, layer, cache, batch, projected, projected.new_empty(3, spec.head_size))
        paged.attend(cache, queries, paged.plan(batch, layer))
    write, attend, merge = kernels
    assert max(kernel.shared_bytes for kernel in kernels) <= SHARED_BYTES[capability]
    assert attend.spilled_bytes == merge.spilled_bytes == 0
    assert write.spilled_bytes <= 32  # no spill, but the array in which a sine reduces a large angle
    assert not re.search(r"(sin|cos)\.approx", write.ptx)
    assert "tf32" not in attend.ptx
    if dtype != "float32":
        assert re.search(r"mma\S*\.f32\.b?f16\.b?f16", attend.ptx)
        assert "cp.async" in attend.ptx  # keys are read while earlier ones are multiplied
