"""Triton's sampling against the native sampler: in the interpreter, compiled for GPUs that are absent, and on one."""

import random
from array import array
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import prefold_native as native
import pytest
import torch

from pipeline.backends import host_sampling
from pipeline.backends.device.operations import DeviceOperations
from pipeline.backends.device.sampler import sampled_outputs
from pipeline.backends.device.sampling import transformed
from pipeline.backends.device.trials import DISAGREES
from pipeline.backends.draws import draws_of
from pipeline.backends.specs import LogitTransform
from pipeline.backends.torch.arrays import TorchArrays
from pipeline.backends.torch.sampler import TorchSampler
from pipeline.backends.torch.trials import Trials
from pipeline.core.masks import packed
from pipeline.core.step import Biases, SamplingMetadata, Step
from tests.support.triton_kernels import assert_fit, compiled_for, interpreted, require_triton

QWEN = 151_936
CPU = TorchArrays(torch.device("cpu"))


@pytest.fixture
def small_tiles():
    """So that a few hundred tokens take several chunks, and a search several tiles."""
    with interpreted(), patch.multiple("pipeline.backends.torch.kernels.sampling", CHUNK_GROUPS=16, TILE_GROUPS=32):
        yield


def in_triton(logits, sampling, uniforms=(), top=None, transform=None, last_tokens=None):
    from pipeline.backends.torch.kernels.sampling import TritonSampling

    kernel = TritonSampling(TorchArrays(logits.device), logits.shape[1])
    draws = draws_of(Step(1, sampling=sampling, uniforms=array("d", uniforms)), logits.shape[1], kernel.new_masks)
    columns = kernel.sample(logits, transform, draws, top, last_tokens)
    return sampled_outputs(kernel.read({name: column.cpu().numpy() for name, column in columns.items()}, top), draws)


def assert_as_native(logits, sampling, uniforms=(), top=None, transform=None):
    draws = draws_of(Step(1, sampling=sampling, uniforms=array("d", uniforms)), logits.shape[1])
    expected = host_sampling.sample(native.Device(1), transformed(CPU, logits.cpu(), transform).numpy(), draws, top)
    found = in_triton(logits, sampling, uniforms, top, transform)
    assert [output.token for output in found] == [output.token for output in expected]
    for ours, theirs in zip(found, expected, strict=True):
        if theirs.token >= 0:
            np.testing.assert_allclose(ours.values or [], theirs.values or [], atol=1e-4)
        if theirs.token >= 0 and top is not None:
            assert ours.logprob == pytest.approx(theirs.logprob, abs=1e-4)
            np.testing.assert_allclose(ours.top, theirs.top, atol=1e-4, rtol=0)
    return found


def random_row(rng, likely, vocabulary):
    """Its penalty, biases and mask all touch the tokens that are `likely`."""
    if rng.random() < 0.1:
        return SamplingMetadata.for_logprobs(rng.choices(range(vocabulary), k=rng.choice([1, 600])))
    biased = [
        *rng.sample(likely, 5),
        *{*rng.sample(likely, 5), *rng.choices(range(vocabulary), k=rng.choice([0, 600]))},
    ]
    biases = Biases(array("i", biased), array("d", [rng.uniform(-2, 2) for _ in biased]))
    penalty = rng.choice([1, 1.25, 0.9])
    return SamplingMetadata(
        temperature=rng.choice([0, 0.7, 1, 1.1]),
        top_k=rng.choice([0, 0, 3, 40, 300]),
        top_p=rng.choice([1, 1, 0.5, 0.95]),
        min_p=rng.choice([0, 0, 0.02]),
        repetition_penalty=penalty,
        penalised=array("i", [] if penalty == 1 else likely[::3] * 2 + rng.choices(range(vocabulary), k=600)),
        allowed=rng.choice([b"", packed(np.random.default_rng(rng.randrange(99)).random(vocabulary) < 0.7)]),
        processed=rng.random() < 0.5,
        biases=rng.choice([None, biases]),
    )


def random_case(seed, rows, vocabulary, lead):
    """Logits in steps of a quarter, which have many ties, as those in 16 bits do. Forty tokens `lead` the rest."""
    rng = random.Random(seed)
    likely = rng.sample(range(vocabulary), 40)
    logits = torch.randn(rows, vocabulary, generator=torch.Generator().manual_seed(seed))
    logits[:, likely] += lead
    sampling = [random_row(rng, likely, vocabulary) for _ in range(rows)]
    return (logits * 4).round() / 4, sampling, [rng.random() for _ in range(rows)]


@pytest.mark.parametrize(
    ("seed", "rows", "top"),
    [(0, 2, 3), *(pytest.param(*case, marks=pytest.mark.slow) for case in [(1, 12, None), (2, 8, 70)])]
    + [pytest.param(seed, 30, 5, marks=pytest.mark.exhaustive) for seed in range(3, 8)],
)
def test_it_samples_what_the_native_sampler_does(small_tiles, seed, rows, top):
    logits, sampling, uniforms = random_case(seed, rows, 523, lead=2)
    assert_as_native(logits.half(), sampling, uniforms, top)


@pytest.mark.slow
def test_logits_with_no_ties_and_a_soft_cap(small_tiles):
    logits, sampling, uniforms = random_case(8, 6, 300, lead=1)
    noise = torch.rand(logits.shape, generator=torch.Generator().manual_seed(0))
    assert_as_native(logits + noise, sampling, uniforms, 4, LogitTransform(1.5, 20.0))


@pytest.mark.slow
def test_cut_offs_and_draws_inside_a_long_run_of_ties(small_tiles):
    """Half of 512 equal tokens reach a top-p of 0.5 exactly, and a draw of 0.5 passes exactly half of those."""
    cuts = [{}, {"top_p": 0.5}, {"top_k": 400}, {"top_k": 400, "top_p": 0.75, "min_p": 1}]
    sampling = [SamplingMetadata(1, 0, 1, 0, 1, processed=True)._replace(**cut) for cut in cuts]
    found = assert_as_native(torch.zeros(4, 512), sampling, [0.5, 0.5, 1 - 2**-53, 0.999], 2)
    assert [output.token for output in found] == [256, 128, 399, 299]


@pytest.mark.filterwarnings("ignore:All-NaN slice")
def test_a_row_that_is_not_finite_or_allows_nothing_still_feeds_the_next_step(small_tiles):
    logits, row = torch.zeros(4, 200), SamplingMetadata(1, 5, 0.9, 0, 1, allowed=packed([True] * 100 + [False] * 100))
    logits[0], logits[1, 150], logits[2, 199] = torch.nan, torch.inf, -torch.inf
    with patch(f"{__name__}.sampled_outputs", lambda columns, draws: columns):
        columns = in_triton(logits, [row] * 3 + [row._replace(allowed=packed([False] * 200))])
    assert columns["finite"].ravel().tolist() == [False, False, False, True]
    assert set(columns["tokens"].ravel().tolist()) <= set(range(200))


def test_a_placeholder_is_penalised_as_the_token_that_the_last_step_sampled(small_tiles):
    logits, last_tokens = torch.zeros(2, 70), torch.tensor([[5, 0], [63, 0]], dtype=torch.int32)[:, :1]
    logits[:, 63], logits[:, 5] = 3, 2
    sampling = [SamplingMetadata(0, 0, 1, 0, 2, [placeholder]) for placeholder in (~0, ~1)]
    assert [output.token for output in in_triton(logits, sampling, last_tokens=last_tokens)] == [63, 5]


def sampler_on(device, dtype):
    trials = Trials(torch.device(device))
    return TorchSampler(DeviceOperations(TorchArrays(torch.device(device)), dtype), nullcontext, trials), trials


@pytest.mark.slow
@pytest.mark.parametrize("transform", [None, LogitTransform(-0.5, 2.0)], ids=["plain", "capped"])
def test_the_trial_passes(transform):
    with interpreted():
        sampler, trials = sampler_on("cpu", "float16")
        sampler.expect(4500, transform)
    assert [outcome.fault for outcome in trials.outcomes] == [""]
    assert list(sampler._kernels) == [4500]


@pytest.mark.slow
@pytest.mark.parametrize("field", ["top_p", "penalised", "biases"])
def test_a_kernel_that_ignores_a_setting_is_dropped(field, caplog):
    with interpreted():
        from pipeline.backends.torch.kernels import sampling

        table, off = sampling._table, {field: getattr(SamplingMetadata(1, 0, 1, 0, 1), field)}

        def ignoring(draws, size):
            return table(draws._replace(rows=[row._replace(**off) for row in draws.rows]), size)

        sampler, trials = sampler_on("cpu", "float32")
        with patch.object(sampling, "_table", ignoring):
            sampler.expect(100, None)
    assert ([outcome.fault for outcome in trials.outcomes], sampler._kernels) == ([DISAGREES], {})
    assert "Triton's sampling cannot run" in caplog.text


def test_a_step_with_every_setting_is_few_operations_and_copies_no_logits():
    """The final norm and the head are two more, and on a GPU so are the copies: two in and three out."""
    require_triton()
    from triton.runtime import JITFunction

    from tests.support.torch_operations import LargestTensor, TorchOperations

    (sampler, _), (_, sampling, uniforms), launches = sampler_on("cpu", "bfloat16"), random_case(0, 16, QWEN, 0), []
    sampler._kernels[QWEN] = sampler._in_triton(QWEN)
    step = Step(1, sampling=sampling * 64, uniforms=array("d", uniforms * 64), top_logprobs=20)
    batch = SimpleNamespace(step=step, finite=[torch.ones(1024, 1, dtype=torch.bool)])
    logits = torch.empty(1024, QWEN, dtype=torch.bfloat16)
    with (
        patch.object(JITFunction, "run", lambda kernel, *_, **__: launches.append(kernel.__name__)),
        patch.object(TorchArrays, "upload", autospec=True, side_effect=TorchArrays.upload) as upload,
        patch.object(TorchArrays, "download") as download,
        TorchOperations() as operations,
        LargestTensor() as tensors,
    ):
        sampler.submit(batch, logits, None, None)
    assert launches == ["scatter_edits", "scan", "pick"]
    free = {"empty", "new_empty", "slice", "alias", "detach", "lift_fresh"}
    assert {name: count for name, count in operations.counts.items() if name not in free} == {"_to_copy": 1}  # masks
    assert (upload.call_count, len(download.call_args.args[0])) == (1, 3)
    assert tensors.largest < logits.nbytes / 8


@pytest.mark.parametrize(
    ("capability", "dtype", "vocabulary"),
    [pytest.param(capability, "bfloat16", QWEN, marks=pytest.mark.slow) for capability in (80, 89, 90)]
    + [
        pytest.param(*case, marks=pytest.mark.exhaustive)
        for case in [(80, "float32", 262_144), (89, "float16", 50_257), (90, "float32", 51_865), (75, "float16", 263)]
    ],
)
def test_it_compiles_once_for_any_rows_and_settings(capability, dtype, vocabulary):
    from pipeline.backends.torch.kernels.sampling import TritonSampling

    kernel, (logits, sampling, _) = TritonSampling(CPU, vocabulary), random_case(0, 16, vocabulary, 0)
    with compiled_for(capability) as compiled:
        for rows, top in ((sampling, 16), ([SamplingMetadata(0, 0, 1, 0, 1.5, [~0])], None), (sampling[:3], 1)):
            draws = draws_of(Step(1, sampling=rows), vocabulary, kernel.new_masks)
            last_tokens = torch.zeros(3, 4 + 2 * top, dtype=torch.int32)[:, :1] if top else None
            kernel.sample(CPU.cast(logits[: len(rows)], dtype), None, draws, top, last_tokens)
    assert_fit(compiled)
    assert sorted(name for name, *_ in set(compiled)) == ["pick", "scan", "scatter_edits"]


@pytest.mark.cuda
@pytest.mark.parametrize(("rows", "top"), [(1, None), (300, 20)])
def test_on_a_gpu_it_samples_what_the_native_sampler_does_every_time(rows, top):
    logits, sampling, uniforms = random_case(0, rows, QWEN, lead=24)
    on_gpu = logits.to("cuda", torch.float16)
    found = assert_as_native(on_gpu, sampling, uniforms, top)
    assert all(in_triton(on_gpu, sampling, uniforms, top) == found for _ in range(5))


@pytest.mark.cuda
def test_on_a_gpu_a_draw_from_a_flat_distribution_is_within_a_token_of_the_native_one():
    """Every token is then a close call, and each pass of the search reads the whole row."""
    logits, uniforms = torch.randn(64, QWEN, generator=torch.Generator().manual_seed(0)).half(), np.arange(64) / 64
    found = in_triton(logits.cuda(), [SamplingMetadata(1, 0, 0.9, 0, 1)] * 64, uniforms)
    chances, order = logits.double().softmax(1).sort(descending=True, stable=True)
    ranks = (order == torch.tensor([[output.token] for output in found])).int().argmax(1, keepdim=True)
    before = (chances.cumsum(1) - chances).gather(1, ranks).ravel()
    assert ((before - 0.9 * torch.from_numpy(uniforms)).abs() < 2 * chances[:, 0]).all()
