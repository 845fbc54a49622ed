"""Short sums change the bits of `int8` and `int4` on AVX2, so earlier folders and stored KV keep apart."""

import json
from pathlib import Path

import prefold_native
import pytest

import pipeline
from pipeline.core.compatibility import FIRST_VERSION
from pipeline.errors import Refusal

pytestmark = pytest.mark.skipif("avx2" not in prefold_native.instruction_sets(), reason="only AVX2 has short sums")

ROWS = [{"text": f"Row {number} has a text that is long enough to fill a few pages."} for number in range(4)]
JOB = ["hardware.instruction_set=avx2", "cache.dtype=float32", "sampling.max_tokens=3", "sampling.logprobs=0"]


def logprobs(result):
    return result.table["logprobs"].to_pylist()


def as_of_the_release(result):
    record = Path(result.path, "job.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"behaviour_version": FIRST_VERSION}))
    return result


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_a_folder_of_the_release_goes_on_without_them(run, tmp_path, caplog, precision):
    job, folder = [*JOB, f"model.precision={precision}"], f"output.path={tmp_path / 'begun'}"
    without = logprobs(run(ROWS, *job, "model.short_sums=false"))
    begun = run(ROWS, *job, folder, "dataset.limit=1")
    assert logprobs(begun) != without[:1]
    with pytest.raises(Refusal, match=r"model\.short_sums"):
        run(ROWS, *job, folder, "model.short_sums=false")

    as_of_the_release(begun)
    assert logprobs(run(ROWS, *job, folder))[1:] == without[1:]
    assert "still rounds its matrices as model.short_sums=false does" in caplog.text


def test_a_draft_model_keeps_the_new_defaults_and_changes_no_answer(run, tiny, tmp_path):
    job = ["hardware.instruction_set=avx2", "model.precision=int8", "sampling.max_tokens=12", "sampling.logprobs=0"]
    released = logprobs(run(ROWS, *job, "model.short_sums=false", "cache.dtype=float16"))
    folder = f"output.path={tmp_path / 'begun'}"
    as_of_the_release(run(ROWS, *job, folder, "cache.dtype=float16", "dataset.limit=1"))
    resumed = run(ROWS, *job, folder, "speculation=draft", f"speculation.model={tiny}")
    assert logprobs(resumed)[1:] == released[1:]
    assert resumed.metrics["draft_tokens_accepted"] > 0


def test_planning_for_a_folder_of_the_release_leaves_a_kept_model_loaded(run, tiny, write_rows):
    job = [*JOB, "model.precision=int8"]
    begun = as_of_the_release(run(ROWS, *job, "dataset.limit=1"))
    with pipeline.open_engine([*job, f"model={tiny}", "hardware=cpu"]) as engine:
        engine.run(ROWS, [f"output.path={begun.path}-first"])
        with pytest.raises(Refusal, match="another job"):
            engine.run(write_rows(ROWS), [f"output.path={begun.path}", "sampling.seed=1", "sampling.temperature=1"])
        again = engine.run(ROWS[:1], [f"output.path={begun.path}-second"])
    assert again.metrics["prefill_tokens"] == 1


def test_the_user_is_told_when_a_folder_goes_on_with_another_instruction_set(run, tmp_path, caplog):
    def is_told(instruction_set, rows, *more):
        caplog.clear()
        job = [f"output.path={tmp_path / 'begun'}", f"hardware.instruction_set={instruction_set}"]
        run(ROWS, *job, f"dataset.limit={rows}", *more)
        return "was begun on" in caplog.text

    assert not is_told("avx2", 1) and not is_told("avx2", 2)
    assert is_told("plain", 3) and is_told("plain", 4)
    assert "begun on cpu avx2, and goes on with cpu plain" in (tmp_path / "begun" / "prefold.log").read_text()
    assert not is_told("plain", 1, "output.overwrite=true") and not is_told("plain", 2)


def test_stored_kv_serves_only_the_arithmetic_that_made_it(run, tmp_path):
    job = [*JOB, "model.precision=int8", f"cache.storage={tmp_path / 'kv'}", "cache.write_policy=write_through"]
    flags = ["false", "true", "false"]
    results = [run(ROWS, *job, f"model.short_sums={flag}", "output.overwrite=true") for flag in flags]
    assert [result.metrics["cached_tokens_storage"] > 0 for result in results] == [False, False, True]


@pytest.mark.parametrize(
    ("precision", "instruction_set", "is_idle"),
    [("int8", "avx2", False), ("full", "avx2", True), ("int8", "plain", True)],
)
def test_the_user_is_told_where_there_are_none_to_turn_off(run, caplog, precision, instruction_set, is_idle):
    run(
        ROWS[:1],
        f"model.precision={precision}",
        f"hardware.instruction_set={instruction_set}",
        "model.short_sums=false",
    )
    assert ("model.short_sums=false has no effect" in caplog.text) == is_idle
