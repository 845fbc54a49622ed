"""Folders that were written in each format still open. They are never made again: a new format adds its own."""

import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import pipeline
from pipeline.errors import Refusal
from pipeline.results import journal
from pipeline.results.folder import ResultFolder
from tests.support.jobs import snapshot

FORMATS = sorted((Path(__file__).parents[1] / "fixtures").glob("format-*"))
ANSWERS = ["id", "text", "row_index", "sample_index", "generated_tokens", "finish_reason"]


@pytest.fixture(params=FORMATS, ids=lambda path: path.name)
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "copy"))
    arguments = json.loads(Path("arguments.json").read_text())
    return lambda folder: pipeline.run("rows.jsonl", [*arguments, f"output.path={folder}"])


def test_a_finished_folder_is_still_complete(stored):
    before = snapshot(Path("finished"))
    result = stored("finished")
    assert (result.metrics["rows"], len(result.table)) == (24, 48)
    assert snapshot(Path("finished")) == before


def test_a_half_finished_journal_still_resumes(stored):
    done, in_parts = (
        json.loads(Path("half/job.json").read_text())["rows_done"],
        len(pq.read_table("half/data.parquet")) // 2,
    )
    result = stored("half")
    assert 0 < in_parts < result.metrics["rows_resumed"] == done < 24
    assert result.table.select(ANSWERS) == stored("finished").table.select(ANSWERS)


def test_a_later_format_is_refused_and_left_alone(stored, monkeypatch):
    record = json.loads(Path("finished/job.json").read_text())
    Path("finished/job.json").write_text(json.dumps(record | {"format_version": 99}))
    segments = journal.Journal(ResultFolder("half"), record["fingerprint"])
    (frame, *_) = list(segments.recover())
    with monkeypatch.context() as later:
        later.setattr(journal, "VERSION", 99)
        segments.append(frame)
    for folder in ("finished", "half"):
        before = snapshot(Path(folder))
        with pytest.raises(Refusal, match="later Prefold"):
            stored(folder)
        assert snapshot(Path(folder)) == before


def test_a_stored_cache_still_serves(stored):
    job = ["model=model", "hardware=cpu", "hardware.instruction_set=plain", "dataset.limit=3", "sampling.max_tokens=4"]
    warm, cold = (
        pipeline.run("rows.jsonl", [*job, "cache.storage=cache"]),
        pipeline.run("rows.jsonl", [*job, "output.path=cold"]),
    )
    assert warm.metrics["prefill_tokens"] == 3
    assert warm.table["generated_tokens"] == cold.table["generated_tokens"]
