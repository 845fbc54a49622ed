"""A decode step costs the same operations whatever its rows, waits for nothing, and reads a prefix few times."""

import io
import re
from collections import Counter

import pytest
import torch

from pipeline.backends.device.queries import Queries
from pipeline.core.options import SamplingOptions
from pipeline.engine.params import GenerateParams, Prompt, StopConditions
from tests.support.engines import generate, random_tokens
from tests.support.hardware import DEVICES, MLX, TORCH, only
from tests.support.parity import PROMPTS, save_named
from tests.support.torch_operations import WAITING, TorchOperations

LAYERS = 3
PREFIX = random_tokens(320, 0)
SAMPLINGS = [{}, {"temperature": 0.8, "top_k": 9, "top_p": 0.9, "min_p": 0.1, "repetition_penalty": 1.2, "logprobs": 3}]


def engine_with(hardware, tiny, prompts, **sampling):
    engine = hardware.engine(tiny, "bfloat16", scheduler={"chunk_tokens": 4096})
    for prompt in prompts:
        engine.add_request(Prompt(prompt), GenerateParams(SamplingOptions(**sampling), StopConditions(1000)))
    return engine


def decoding(hardware, tiny, rows, **sampling):
    engine = engine_with(hardware, tiny, [[*PREFIX, row, row] for row in range(rows)], **sampling)
    engine.step()
    engine.step()
    return engine


def mlx_counts(engine, monkeypatch):
    import mlx.core as mx  # here, so that the tests of CUDA run without it

    counts = Counter()

    def counted(name, function):
        def call(*arrays):
            counts[name] += 1
            if name != "synchronize":
                mx.export_to_dot(graph := io.StringIO(), *arrays)
                counts.update(re.findall(r'label ="(\w+)"', graph.getvalue()))
            return function(*arrays)

        return call

    stream = engine.model.backend._stream  # whose thread evaluates the steps
    stream.wait()
    with monkeypatch.context() as patches:
        for name in ("eval", "async_eval", "synchronize"):
            patches.setattr(mx, name, counted(name, getattr(mx, name)))
        engine.step()
        stream.wait()
    return counts


@only(*MLX)
@pytest.mark.parametrize("sampling", SAMPLINGS, ids=["greedy", "sampled"])
def test_mlx_counts_at_4_rows_and_64(hardware, tiny, sampling, monkeypatch):
    few, many = (mlx_counts(decoding(hardware, tiny, rows, **sampling), monkeypatch) for rows in (4, 64))
    assert few == many
    assert (few["async_eval"], few["eval"]) == (1, 0)
    assert few["Scatter"] == LAYERS  # every layer is in the one graph, so nothing ran on the way
    assert few["ScaledDotProductAttention"] + few["Softmax"] == LAYERS


@only(*TORCH)
@pytest.mark.parametrize("sampling", SAMPLINGS, ids=["greedy", "sampled"])
def test_torch_counts_at_4_rows_and_64(hardware, tiny, sampling):
    few, many = TorchOperations(), TorchOperations()
    for rows, recorder in ((4, few), (64, many)):
        engine = decoding(hardware, tiny, rows, **sampling)
        with recorder:
            engine.step()
    assert few.counts == many.counts
    assert sum(count for name, count in few.counts.items() if "attention" in name) == LAYERS


@only("torch", "torch flash")
def test_torch_reads_nothing_back_inside_a_step(hardware, tiny):
    prompts = [[*PREFIX[: 300 + row], row] for row in range(9)]
    engine = engine_with(hardware, tiny, prompts, max_tokens=3, **SAMPLINGS[1])
    with TorchOperations() as recorder:
        while engine.busy:
            engine.step()
    assert recorder.counts["index_copy_"]
    assert not WAITING & set(recorder.counts)


@only("cuda", "cuda stock")
def test_cuda_never_synchronises_inside_a_step(hardware, tiny):
    engine = decoding(hardware, tiny, 9, **SAMPLINGS[1])
    engine.add_request(Prompt([*PREFIX[:301], 1, 2]), GenerateParams(SamplingOptions(), StopConditions(1000)))
    torch.cuda.set_sync_debug_mode("error")
    try:
        outcome = engine.model.run(engine.scheduler.schedule())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(outcome()) == 10


@only(*DEVICES)
@pytest.mark.parametrize("share", [True, False])
def test_a_group_gathers_its_prefix_once(hardware, tiny, share, monkeypatch):
    engine, gathered, slots = decoding(hardware, tiny, 64), [], Queries.slots
    engine.model.backend.attention._share_prefixes = share
    monkeypatch.setattr(Queries, "slots", lambda *arguments: gathered.extend(found := slots(*arguments)) or found)
    engine.step()
    assert max(Counter(gathered).values()) == (1 if share else 64)


@only(*DEVICES)
def test_long_rows_of_one_group_still_gather_its_prefix_few_times(hardware, tiny, monkeypatch):
    engine = engine_with(hardware, tiny, [[*PREFIX, row, *random_tokens(40, row)] for row in range(64)])
    engine.step()
    gathered, slots = [], Queries.slots
    monkeypatch.setattr(Queries, "slots", lambda *arguments: gathered.extend(found := slots(*arguments)) or found)
    engine.step()
    assert max(Counter(gathered).values()) == (1 if "flash" in engine.model.backend.device else 4)


@only("torch", "mlx")
@pytest.mark.parametrize("name", ["llama4_text", "deepseek_v3", "gemma3_text"])
def test_the_forward_pass_uploads_and_plans_nothing(hardware, name, tmp_path, monkeypatch):
    """Between them these have two RoPEs, an attention temperature, MLA, and every kind of MoE routing."""
    engine = hardware.engine(save_named(name, tmp_path))
    forward, arrays = engine.model.forward, engine.model.backend.ops.xp

    def strict_forward(inputs):
        with monkeypatch.context() as patches:
            patches.setattr(arrays, "upload", lambda values: pytest.fail("it uploaded"))
            patches.setattr(Queries, "runs", lambda *arguments: pytest.fail("it planned"))
            return forward(inputs)

    engine.model.forward = strict_forward
    assert all(len(sample.generated) == 3 for (sample,) in generate(engine, PROMPTS[:2], 3, **SAMPLINGS[1]))
