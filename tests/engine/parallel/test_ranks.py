"""Tensor parallelism, over gloo. Each further rank is a process that imports torch, so there are few tests."""

import os
import signal
from contextlib import closing

import pytest
import torch

from pipeline.errors import BrokenRun, Refusal
from pipeline.models.loading.safetensors_files import SafetensorsFiles
from pipeline.models.loading.weights import Weights
from pipeline.models.shard import ShardWeights
from tests.support.engines import generate, results
from tests.support.hardware import only
from tests.support.parity import PROMPTS, logprob_errors, save_named

ON_CPU = "hardware=cuda", "hardware.device=cpu"


def two_ranks(hardware, path, **groups):
    if hardware.name == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    return closing(hardware.engine(path, hardware={"tensor_parallel": 2}, **groups))


@only("torch", "cuda")
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama biases", {"num_key_value_heads": 1}),
        ("deepseek_v2", {}),
        ("llama4_text", {}),
    ],
)
def test_two_ranks_match_one_and_a_dead_one_ends_the_job(hardware, tmp_path, name, settings):
    path, groups = save_named(name, tmp_path, **settings), {"scheduler": {"chunk_tokens": 23}}
    with two_ranks(hardware, path, **groups) as engine:
        assert logprob_errors(engine, path, tokens=4).max() < 5e-4
        one = hardware.engine(path, **groups)
        for ours, theirs in zip(*(results(run, "score", PROMPTS[:2]) for run in (engine, one)), strict=True):
            assert ours == pytest.approx(theirs, abs=1e-3)
        half, whole = (model.layers[0].mixer.output.parts[0].tensor for model in (engine.model, one.model))
        assert half.numel() * 2 == whole.numel()

        os.kill(engine.model.followers.processes[0].pid, signal.SIGKILL)
        with pytest.raises(BrokenRun, match=r"Rank 1 .* stopped: its process ended with code -9"):
            generate(engine, PROMPTS)


def test_four_ranks_share_two_key_heads_in_order(tmp_path):
    whole = Weights(SafetensorsFiles([save_named("llama", tmp_path) / "model.safetensors"]), {})
    name = "model.layers.0.self_attn.k_proj.weight"
    parts = [ShardWeights(whole, rank, 4).get(name, 24, 72) for rank in range(4)]
    assert torch.equal(torch.stack(parts), whole.get(name, 48, 72).view(2, 24, 72).repeat_interleave(2, 0))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["hardware.tensor_parallel=2"], "hardware=cpu does not take hardware.tensor_parallel=2.* It works on cuda"),
        ([*ON_CPU, "hardware.tensor_parallel=4"], "must divide the model's 6 heads"),
        ([*ON_CPU, "hardware.tensor_parallel=2", "cache.host_size=1MiB"], "does not work with cache.storage or"),
    ],
)
def test_refusals(run, options, message):
    with pytest.raises(Refusal, match=message):
        run([{"text": "a"}], *options)
