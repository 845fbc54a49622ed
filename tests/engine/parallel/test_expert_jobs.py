"""Whole jobs under expert parallelism, and those that are refused."""

import os
import signal
from unittest.mock import patch

import pytest

import pipeline
from pipeline.core.options import ModelOptions
from pipeline.engine.parallel.experts.follower import ExpertFollower
from pipeline.engine.parallel.experts.leader import ExpertLeader
from pipeline.errors import BrokenRun, Refusal
from pipeline.models.loading import footprint
from pipeline.models.loading.checkpoint import Checkpoint
from pipeline.models.paged import PagedModel
from pipeline.models.preprocessor import Preprocessor
from tests.conformance.test_adapters import save_adapter
from tests.support.hardware import Hardware, slow_on
from tests.support.hybrids import edit_weights
from tests.support.media import picture
from tests.support.media_rows import error_of, row_of
from tests.support.parity import save_named
from tests.support.ranks import ranks_as_threads, ranks_on

ON_CPU, TWO = Hardware("torch").overrides(), "hardware.expert_parallel=2"
ROWS = [{"text": f"Say something of the number {number * 37}."} for number in range(9)]


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return save_named("qwen3_moe", tmp_path_factory.mktemp("moe"))


@pytest.fixture
def threads():
    with ranks_as_threads():
        yield


def assert_same_answers(found, expected):
    for ours, theirs in zip(found.table.to_pylist(), expected.table.to_pylist(), strict=True):
        assert ours["generated_tokens"] == theirs["generated_tokens"] and not ours["error"]
        assert ours["logprobs"] == pytest.approx(theirs["logprobs"], abs=1e-3)


@slow_on("torch", "cuda")
def test_a_dead_rank_ends_the_job_and_the_same_command_resumes(hardware, run, moe, tmp_path, monkeypatch):
    threads_on_the_cpu = ranks_on(hardware, 2)
    job, steps, run_step = [f"model={moe}", *hardware.overrides(), "sampling.logprobs=0"], [], ExpertLeader.run
    command = [*job, TWO, "scheduler.max_running=1", f"output.path={tmp_path}/broken"]

    def with_a_death(leader, step):
        steps.append(step)
        if len(steps) == 11:
            os.kill(leader.followers.processes[0].pid, signal.SIGKILL)
        return run_step(leader, step)

    monkeypatch.setattr(ExpertLeader, "run", with_a_death)
    with pytest.raises(BrokenRun, match=r"Rank 1 of hardware.expert_parallel stopped: its process ended with code -9"):
        run(ROWS, *command)
    with threads_on_the_cpu:  # one start of a process is enough
        resumed, expected = run(ROWS, *command), run(ROWS, *job)
    assert resumed.metrics["generated_tokens"] == 4 * (len(ROWS) - 4)  # two rows had finished on each rank
    assert_same_answers(resumed, expected)


@pytest.mark.slow
@pytest.mark.usefixtures("threads")
def test_a_kept_model_serves_later_jobs_and_an_estimate(moe, tmp_path):
    job = ["sampling.max_tokens=4", "sampling.logprobs=0"]
    expected = pipeline.run(ROWS, [f"model={moe}", *ON_CPU, *job, f"output.path={tmp_path}/one"])
    with pipeline.open_engine([f"model={moe}", *ON_CPU, TWO]) as engine:
        first = engine.run(ROWS, [*job, f"output.path={tmp_path}/first"])
        leader = engine._model._loaded.model
        second = engine.run(ROWS, [*job, f"output.path={tmp_path}/second"])
        assert engine._model._loaded.model is leader
    assert_same_answers(first, expected)
    assert_same_answers(second, expected)
    assert first.metrics["generated_tokens"] == expected.metrics["generated_tokens"]
    assert second.metrics["prefill_tokens"] == len(ROWS)  # each row went back to the rank that has it


@pytest.mark.slow
@pytest.mark.usefixtures("threads")
def test_an_estimate_counts_the_steps_of_ranks_together(run, moe):
    rows = [{"text": f"{number} is a number."} for number in range(200)]
    job = f"model={moe}", *ON_CPU, TWO, "scheduler.max_running=8"
    estimate, whole = run(rows, *job, "estimate=true").metrics["estimate"], run(rows, *job).metrics
    assert estimate["steps"] == pytest.approx(whole["steps"], rel=0.2)


@pytest.mark.slow
@pytest.mark.usefixtures("threads")
def test_adapters_and_a_regex(run, moe, tmp_path):
    adapter = save_adapter(moe, tmp_path / "lora", target_modules=["q_proj", "o_proj"], r=4)
    rows = [row | {"lora": str(adapter) if at % 3 else None} for at, row in enumerate(ROWS)]
    job = f"model={moe}", *ON_CPU, "model.adapter_column=lora", "sampling.logprobs=0", "sampling.regex=[a-m][0-9]"
    assert_same_answers(run(rows, *job, TWO), run(rows, *job))


@pytest.mark.slow
@pytest.mark.usefixtures("threads")
def test_pictures_reach_every_rank(run, multimodal):
    path, contents = multimodal("qwen3_vl_moe"), [[picture(seed), "What is it?"] for seed in (1, 2, 3)]
    job = f"model={path}", *ON_CPU, TWO, "sampling.logprobs=5", "scheduler.chunk_tokens=7"
    rows = run([row_of(content) for content in contents], *job).table.to_pylist()
    assert max(error_of(row, path, content) for row, content in zip(rows, contents, strict=True)) < 1e-3


@pytest.mark.slow
@pytest.mark.usefixtures("threads")
def test_pictures_are_decoded_ahead_once_for_all_ranks(run, multimodal, monkeypatch):
    decoded, prepare = [], Preprocessor.prepare
    monkeypatch.setattr(Preprocessor, "prepare", lambda self, item: decoded.append(item.key) or prepare(self, item))
    # A decoding that is cancelled before it starts would not be counted.
    monkeypatch.setattr("concurrent.futures.Future.cancel", lambda _: False)
    job = f"model={multimodal('qwen3_vl_moe')}", *ON_CPU, TWO, "scheduler.max_running=2", "sampling.max_tokens=1"
    result = run([row_of([picture(seed), "What is it?"]) for seed in range(24)], *job)
    assert result.metrics["media_encoded"] == 24 and len(decoded) <= 25


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize("rank", [ExpertLeader, ExpertFollower])
def test_a_rank_with_no_room_for_its_cache_refuses_the_job_and_the_next_starts_afresh(moe, tmp_path, rank):
    allocate, leaders = PagedModel.allocate_cache, []

    def without_room(model, *sizes):
        leaders.extend([model] if isinstance(model, ExpertLeader) else [])
        if isinstance(model, rank):
            raise MemoryError("CUDA out of memory")
        allocate(model, *sizes)

    with pipeline.open_engine([f"model={moe}", *ON_CPU, TWO]) as engine:
        with patch.object(PagedModel, "allocate_cache", without_room), pytest.raises(Refusal, match="device_size"):
            engine.run(ROWS, ["sampling.max_tokens=2", f"output.path={tmp_path}/first"])
        assert not leaders[0].followers.processes[0].is_alive()
        second = engine.run(ROWS, ["sampling.max_tokens=2", f"output.path={tmp_path}/second"])
    assert second.metrics["generated_tokens"] == 2 * len(ROWS)


@pytest.mark.usefixtures("threads")
def test_a_rank_that_cannot_load_is_named(run, tmp_path):
    path = save_named("qwen3_moe", tmp_path / "model")
    edit_weights(path, lambda tensors: {name: one for name, one in tensors.items() if "experts.5.up" not in name})
    with pytest.raises(Refusal, match=r"Rank 1 cannot load .* no weight model.layers.0.mlp.experts.5.up_proj"):
        run(ROWS, f"model={path}", *ON_CPU, TWO)


def test_the_memory_check_divides_only_the_experts(moe):
    checkpoint, backend = Checkpoint(ModelOptions(str(moe))), Hardware("torch").engine(moe).model.backend
    whole, each = (footprint.loaded_bytes(checkpoint, backend, "full", False, ranks) for ranks in (1, 3))
    assert whole - each == pytest.approx(2 * 4 * 3 * 40 * 72 * 4, abs=2)  # in two layers, four experts are elsewhere


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([TWO], "hardware=cpu does not take hardware.expert_parallel=2.* It works on cuda"),
        ([*ON_CPU, "hardware.expert_parallel=7"], "is more than the model's 6 experts"),
        ([*ON_CPU, TWO, "hardware.tensor_parallel=2"], "do not work together"),
        ([*ON_CPU, TWO, "speculation=mtp"], "expert_parallel does not work with speculation=mtp"),
        ([*ON_CPU, TWO, "cache.host_size=1MiB"], "expert_parallel does not work with cache.storage or"),
    ],
)
def test_refusals(run, moe, options, message):
    with pytest.raises(Refusal, match=message):
        run(ROWS, f"model={moe}", *options)


def test_a_dense_model_is_refused(run):
    with pytest.raises(Refusal, match="needs a model with experts"):
        run(ROWS, *ON_CPU, TWO)
