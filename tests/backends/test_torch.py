"""The choice of attention, and the size of the pool."""

import weakref
from array import array

import pytest
import torch
import torch.nn.attention as registry

from pipeline.backends.device.sampler import DeviceSampler
from pipeline.backends.specs import Attention, KvCacheSpec
from pipeline.backends.torch.arrays import TorchArrays
from pipeline.backends.torch.backend import TorchBackend
from pipeline.backends.torch.detect import choose_attention
from pipeline.backends.torch.trials import Trials
from pipeline.config.validate import validate
from pipeline.core.masks import mask_words, packed
from pipeline.core.step import SamplingMetadata, Step
from pipeline.engine import profile_run
from pipeline.errors import Refusal
from tests.support import flash_kernel
from tests.support.checkpoints import VOCABULARY, save_tiny
from tests.support.engines import generate, open_engine, random_tokens, results
from tests.support.hardware import only
from tests.support.parity import logprob_errors
from tests.support.torch_operations import LargestTensor

LAYERS = [Attention(6, KvCacheSpec(2, 24)), Attention(6, KvCacheSpec(2, 24), window=4096)]
ON_CPU = {"backend": "cuda", "device": "cpu"}


def chosen(generation, dtype=torch.bfloat16, wanted="auto", layers=LAYERS):
    device = torch.device("cpu")
    return choose_attention(TorchArrays(device), Trials(device), generation, dtype, layers, wanted).name


@pytest.mark.parametrize(
    ("generation", "installed", "best"),
    [
        (7, ["FA3", "FA4"], "stock"),
        (8, ["FA3", "FA4"], "flash2"),
        (9, [], "flash2"),
        (9, ["FA4"], "flash4"),
        (9, ["FA3", "FA4"], "flash3"),
        (10, ["FA3"], "flash2"),
        (10, ["FA3", "FA4"], "flash4"),
        (12, ["FA3", "FA4"], "flash2"),
    ],
)
def test_attention_is_both_installed_and_suited(generation, installed, best, monkeypatch, caplog):
    activate = registry.activate_flash_attention_impl
    monkeypatch.setattr(registry, "activate_flash_attention_impl", lambda name: name in installed or activate("absent"))
    with flash_kernel.flash_kernel_on_cpu():
        assert chosen(generation) == best
        assert chosen(generation, torch.float32) == chosen(generation, wanted="stock") == "stock"
    assert not caplog.text


@pytest.mark.parametrize("beyond", [Attention(6, KvCacheSpec(1, 512)), Attention(6, KvCacheSpec(2, 24), soft_cap=50)])
def test_flash_attention_is_chosen_only_for_the_layers_that_it_computes(beyond):
    with flash_kernel.flash_kernel_on_cpu():
        assert chosen(8, layers=[*LAYERS, beyond]) == "flash2"
        assert chosen(8, layers=[beyond]) == "stock"
        with pytest.raises(Refusal, match="not of a kind that it computes"):
            chosen(8, wanted="flash2", layers=[beyond])


def without_window(*arguments, **window):
    return flash_kernel.reference(*arguments)


def in_base_2(*arguments, **window):
    result, log_sums, *rest = flash_kernel.reference(*arguments, **window)
    return result, log_sums * 1.4427, *rest


def not_built(*arguments, **window):
    raise RuntimeError("no kernel image is available")


@pytest.mark.parametrize(
    ("kernel", "fault"), [(without_window, "differ"), (in_base_2, "differ"), (not_built, "no kernel image")]
)
def test_a_kernel_that_fails_its_trial_is_passed_over_or_refused(kernel, fault, caplog):
    with flash_kernel.flash_kernel_on_cpu(kernel):
        assert chosen(8) == "stock"
        assert "FlashAttention 2 cannot run" in caplog.text and fault in caplog.text
        with pytest.raises(Refusal, match=f"hardware.attention=flash2 cannot run: .*{fault}"):
            chosen(8, wanted="flash2")


@only("cuda")
def test_a_recent_gpu_passes_the_trial(hardware, tiny):
    recent = torch.cuda.get_device_capability()[0] >= 8
    assert ("triton attention" in hardware.engine(tiny, "float16").model.backend.device) == recent
    without_triton = hardware.engine(tiny, "float16", hardware={"triton": False})
    assert ("flash" in without_triton.model.backend.device) == recent
    assert logprob_errors(without_triton, tiny).max() < 0.08


@only("torch", "torch flash")
@pytest.mark.parametrize(("rows", "length"), [(2, 1020), (64, 3), (16, 400)])
def test_the_profile_run_needs_as_much_memory_as_any_step(hardware, tiny, rows, length):
    sampling = {"temperature": 1.0, "top_p": 0.9, "logprobs": 2, "n": 2}
    groups = {"scheduler": {"max_running": 16, "chunk_tokens": 300}, "sampling": sampling}
    engine = hardware.engine(tiny, **groups)
    with LargestTensor() as profiled:
        engine.model.profile_run(profile_run.largest_steps(validate(groups), 1024, VOCABULARY), profile_run.PAGES * 16)
    with LargestTensor() as real:
        generate(engine, [random_tokens(length, seed) for seed in range(rows)], 3, **sampling)
    assert 0 < real.largest <= profiled.largest


@only("torch")
def test_the_profile_run_covers_the_logits_of_a_scoring_step(hardware, tmp_path):
    groups = {"scheduler": {"max_running": 2, "chunk_tokens": 60}}
    engine = hardware.engine(save_tiny(tmp_path, vocab_size=5000, max_position_embeddings=128), **groups)
    with LargestTensor() as profiled:
        engine.model.profile_run(profile_run.largest_steps(validate(groups), 128, 5000), profile_run.PAGES * 16)
    with LargestTensor() as real:
        results(engine, "score", [random_tokens(100, 0)])
    assert 4 * 60 * 5000 <= real.largest <= profiled.largest


@only("torch")
def test_the_profile_run_may_ask_whisper_for_outputs_that_it_does_not_give(hardware, multimodal):
    """Its steps want logits at the audio's positions, and hidden states."""
    groups = {"scheduler": {"max_running": 1, "chunk_tokens": 140}}
    model = hardware.engine(multimodal("whisper"), **groups).model
    sizes = model.architecture.context_length, model.architecture.vocabulary_size
    model.profile_run(profile_run.largest_steps(validate(groups), *sizes), profile_run.PAGES * 16)


@only("torch")
def test_masks_and_penalties_are_on_the_device_one_slice_at_a_time(hardware, tiny, monkeypatch):
    monkeypatch.setattr("pipeline.backends.device.sampling.LOGITS_BYTES", 4 * VOCABULARY * (slice_rows := 4))
    model, upload, uploads, held = hardware.engine(tiny).model, TorchArrays.upload, [], []

    def watched(xp, values):
        tensor = upload(xp, values)
        if values.shape[1:] in [(VOCABULARY,), (4 * mask_words(VOCABULARY),)]:
            uploads.append(weakref.ref(tensor))
            held.append(sum(len(alive) for reference in uploads if (alive := reference()) is not None))
        return tensor

    monkeypatch.setattr(TorchArrays, "upload", watched)
    places = array("i", range(16))
    step = Step(16, places, places, places, array("i", [0] * 16), array("i", [0]), logits_indexes=places)
    masks = [packed(token == row for token in range(VOCABULARY)) for row in places]
    step.sampling = [SamplingMetadata(0, 0, 1, 0, 1.2, list(range(VOCABULARY)), mask) for mask in masks]
    assert [output.token for output in model.run(step)()] == list(places)
    assert slice_rows <= max(held) <= 2 * slice_rows  # a slice's masks, and its penalised tokens


def test_the_pool_takes_its_share_of_what_is_free_after_the_profile_run(tiny, monkeypatch):
    free, budget, submit = [100 * 2**20], TorchBackend.cache_budget, DeviceSampler.submit
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (free[-1], 2**40))
    monkeypatch.setattr(DeviceSampler, "submit", lambda *arguments: free.append(60 * 2**20) or submit(*arguments))

    def as_on_a_gpu(backend, run_profile):
        def on_the_cpu():
            backend._on_gpu = False
            run_profile()

        backend._on_gpu = True
        return budget(backend, on_the_cpu)

    monkeypatch.setattr(TorchBackend, "cache_budget", as_on_a_gpu)
    engine = open_engine(tiny, hardware=ON_CPU | {"memory_share": 0.5}, scheduler={"max_running": 4})
    assert engine.scheduler.cache.pool.capacity_tokens == pytest.approx(30 * 2**20 / (3 * 2 * 2 * 24 * 2), abs=16)
    assert generate(engine, [[1, 2, 3]], 2)[0][0].finish_reason == "length"


@pytest.mark.parametrize(
    ("method", "mend"),
    [
        ("weights.TorchWeightLoader.matrix", "model does not fit"),
        ("caches.TorchCaches.allocate", r"cache\.device_size"),
    ],
)
def test_a_full_device_is_a_refusal(tiny, monkeypatch, method, mend):
    def full(*arguments):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(f"pipeline.backends.torch.{method}", full)
    with pytest.raises(Refusal, match=mend):
        open_engine(tiny, hardware=ON_CPU)
