"""Whatever stops a job, the same command finishes it, with the table of a run that was never stopped."""

import json
import os
import random
import re
import time
from functools import partial
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from pipeline.errors import BrokenRun, Refusal
from pipeline.results.folder import ResultFolder
from pipeline.results.journal import Journal
from tests.support.jobs import break_after, snapshot, start_job, steady
from tests.support.media import encoded, picture

ROWS = [{"id": f"{i:03}", "text": None if i % 17 == 3 else f"passage {i * 7 % 5}, question {i}"} for i in range(120)]
SAMPLED = "sampling.temperature=1", "sampling.n=2", "sampling.logprobs=1", "scheduler.max_running=6"
WINDOWS = "prefix_match.window_size=24KiB"
KILLS = int(os.environ.get("PREFOLD_KILLS", "8"))


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "kept"


@pytest.fixture
def again(run, folder):
    """Runs a sampled job in one folder."""
    return lambda rows, *overrides: run(rows, f"output.path={folder}", *SAMPLED, WINDOWS, *overrides)


@pytest.fixture
def unbroken(run):
    return steady(run(ROWS, *SAMPLED).table)


def job_file(folder):
    return json.loads((folder / "job.json").read_text())


@pytest.mark.parametrize("output", [[], ["output.format=arrow", "output.prefix=my_"]], ids=["parquet", "arrow"])
def test_no_row_is_computed_twice_whatever_the_speed_settings(run, again, stop_after, folder, output):
    stop_after(50, ROWS, *output)
    stop_after(20, ROWS, *output, "prefix_match.window_size=8KiB", "hardware.threads=1")
    done = job_file(folder)
    result, whole = again(ROWS, *output, "prefix_match.window_size=1MiB"), run(ROWS, *SAMPLED, *output)
    assert steady(result.table) == steady(whole.table)
    assert 70 <= done["rows_done"] == result.metrics["rows_resumed"] < 100
    assert (result.metrics["rows"], result.metrics["rows_failed"]) == (120, whole.metrics["rows_failed"])
    assert result.metrics["generated_tokens"] < whole.metrics["generated_tokens"] / 2
    assert (done["status"], job_file(folder)["status"]) == ("running", "complete")
    assert not list((folder / "journal").iterdir())


@pytest.mark.slow
def test_killed_at_random_moments(run, tiny, write_rows, tmp_path):
    """PREFOLD_KILLS sets how many times. The journal is written far more often than usual, to be hit in the act."""
    rng, rows = random.Random(0), [*ROWS, *ROWS, *ROWS, *ROWS]
    settings = [*SAMPLED, "hardware=cpu", f"model={tiny}", "sampling.max_tokens=30"]
    expected, dataset = steady(run(rows, *settings).table), write_rows(rows)
    kills = resumed = 0
    while kills < KILLS:
        folder = tmp_path / f"killed-{kills}"
        job = [*settings, f"output.path={folder}"]
        for _ in range(4):
            begun = snapshot(folder).get(folder / "job.json")
            process = start_job(dataset, [*job, f"prefix_match.window_size={rng.choice([8, 64, 999])}KiB"], 0.005)
            while process.is_alive() and (not (folder / "job.json").exists() or _stamp(folder) == (begun or [0, 0])[1]):
                time.sleep(0.001)
            time.sleep(rng.uniform(0, 0.25))
            process.kill()
            process.join()
            assert process.exitcode in (0, -9)
            kills += process.exitcode == -9
        result = run(dataset, *job)
        assert steady(result.table) == expected
        resumed += result.metrics["rows_resumed"]
    assert resumed


def _stamp(folder):
    return (folder / "job.json").stat().st_mtime_ns


def test_a_row_reaches_the_journal_while_others_still_run(tiny, write_rows, folder):
    rows = write_rows([{"text": str(at)} for at in range(20_000)])
    process = start_job(rows, [f"model={tiny}", "hardware=cpu", f"output.path={folder}", "scheduler.max_running=1"])
    while not list(folder.glob("journal/*")):
        assert process.is_alive()
        time.sleep(0.05)
    process.kill()
    assert sum(map(len, Journal(ResultFolder(str(folder)), job_file(folder)["fingerprint"]).recover()))
    assert not list(folder.glob("data.parquet/*"))


@pytest.mark.parametrize("seed", range(4))
def test_a_torn_or_damaged_journal(again, stop_after, unbroken, folder, seed):
    one_window, rng = "prefix_match.window_size=1MiB", random.Random(seed)
    for _ in range(3):
        stop_after(25, ROWS, one_window)
    done = job_file(folder)["rows_done"]
    segment = rng.choice(sorted((folder / "journal").iterdir()))
    content, at = segment.read_bytes(), rng.randrange(segment.stat().st_size)
    segment.write_bytes(content[:at] if seed % 2 else content[:at] + bytes([content[at] ^ 4]) + content[at + 1 :])
    result = again(ROWS)
    assert steady(result.table) == unbroken
    assert 25 <= result.metrics["rows_resumed"] < done


@pytest.mark.parametrize("damage", ["lost", "cut", "all lost"])
def test_only_the_rows_of_a_damaged_part_are_computed_again(again, unbroken, folder, damage):
    again(ROWS)
    parts = sorted((folder / "data.parquet").iterdir())
    broken = parts if damage == "all lost" else [parts[0], parts[1], parts[-1]]
    rows = sum(pq.read_metadata(part).num_rows for part in broken) // 2
    for part in broken:
        part.write_bytes(part.read_bytes()[:-9]) if damage == "cut" else part.unlink()
    result = again(ROWS)
    assert steady(result.table) == unbroken
    assert result.metrics["rows_resumed"] == 120 - rows


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
@pytest.mark.parametrize("name", ["part-00000002.parquet", "segment-00000000.journal", "metrics.json"])
def test_a_full_disk(again, unbroken, folder, monkeypatch, name):
    monkeypatch.setattr("pipeline.results.writer.FLUSH_SECONDS", 0.001)
    folder.mkdir()
    (folder / f".{name}.tmp").symlink_to("/dev/full")
    with pytest.raises(BrokenRun, match=f"Cannot write .*{name}: .*No space left"):
        again(ROWS)
    assert steady(again(ROWS).table) == unbroken


def test_a_finished_job_is_left_as_it_is(again, folder):
    first, before = again(ROWS), snapshot(folder)
    assert again(ROWS, "scheduler.chunk_tokens=9").metrics == {"format_version": 1} | first.metrics
    assert snapshot(folder) == before


def test_a_changed_job_is_refused_halfway_too(again, stop_after, folder):
    stop_after(9, ROWS)
    before = snapshot(folder)
    with pytest.raises(Refusal, match=r"differs in: sampling\.top_p\."):
        again(ROWS, "sampling.top_p=0.5")
    assert snapshot(folder) == before
    assert again(ROWS, "sampling.top_p=0.5", "output.overwrite=true").metrics["rows_resumed"] == 0


def test_a_higher_limit_extends_a_trial_even_if_it_finds_new_columns(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [row | ({"id": 7, "late": [1]} if at > 80 else {}) for at, row in enumerate(ROWS)]
    job = partial(run, rows, *SAMPLED, WINDOWS)
    results = [job("output.path=null", f"dataset.limit={limit}") for limit in (0, 30, 60, "null")]
    assert len({result.path for result in results}) == 1
    assert [result.metrics["rows_resumed"] for result in results] == [0, 0, 30, 60]
    assert steady(results[-1].table) == steady(job().table)
    with pytest.raises(Refusal, match=r"already has rows past dataset\.limit=30"):
        job("output.path=null", "dataset.limit=30")


def test_retry_failed_redoes_only_those_rows_and_may_give_them_more_tokens(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [{"text": "x" * (300 if at % 10 == 0 else at)} for at in range(40)]
    job = partial(run, rows, "output.path=null", "sampling.ignore_eos=true", "prefix_match.window_size=4KiB")
    first = job("cache.device_size=150KB")
    before = first.table.to_pylist()
    assert first.metrics["rows_failed"] == job().metrics["rows_failed"] == 4

    break_after(monkeypatch, 1)
    with pytest.raises(BrokenRun):
        job("output.retry_failed=true", "sampling.max_tokens=9")
    result = job("output.retry_failed=true", "sampling.max_tokens=9")
    assert (result.path, result.metrics["rows_failed"]) == (first.path, 0)
    for old, new in zip(before, result.table.to_pylist(), strict=True):
        assert new["num_generated_tokens"] == 9 if old["error"] else new == old
    assert job().table == job("output.retry_failed=true").table == result.table


def test_more_tokens_are_only_for_the_failed_rows_of_a_finished_job(again, stop_after):
    stop_after(9, ROWS)
    with pytest.raises(Refusal, match=r"add output\.retry_failed=true"):
        again(ROWS, "sampling.max_tokens=9")
    with pytest.raises(Refusal, match=r"Finish it first, with sampling\.max_tokens=4"):
        again(ROWS, "sampling.max_tokens=9", "output.retry_failed=true")
    with pytest.raises(Refusal, match="Give one"):
        again(ROWS, "output.overwrite=true", "output.retry_failed=true")


def test_five_kinds_of_bad_row_and_then_their_files_mended(again, multimodal, write_rows, tmp_path):
    jpeg = encoded(picture(size=(200, 200)), "JPEG")
    (tmp_path / "good.jpg").write_bytes(jpeg)
    (tmp_path / "cut.jpg").write_bytes(jpeg[:-300])
    rows = [{"image": "good.jpg", "text": str(at)} for at in range(100)]
    for at, change in {
        5: {"text": "x" * 3000},
        20: {"text": None},
        40: {"image": "absent.jpg"},
        60: {"image": "cut.jpg"},
    }.items():
        rows[at] |= change
    path = write_rows(rows)
    path.write_text(path.read_text().replace('"text": "80"}', '"text": '))
    job = path, f"model={multimodal('janus')}", "sampling.n=1"

    errors = {at: error for at, error in enumerate(again(*job).table["error"].to_pylist()) if error}
    causes = {
        5: "tokenize: .*context",
        20: "tokenize: .*null",
        40: "tokenize: absent",
        60: "prefill: cut",
        80: "load: .*JSON",
    }
    assert errors.keys() == causes.keys()
    assert all(re.match(causes[at], errors[at]) for at in causes)

    for name in ("absent.jpg", "cut.jpg"):
        (tmp_path / name).write_bytes(jpeg)
    assert again(*job).metrics["rows_failed"] == 5
    metrics = again(*job, "output.retry_failed=true").metrics
    assert (metrics["rows"], metrics["rows_resumed"], metrics["rows_failed"]) == (100, 95, 3)


def test_after_a_hopeless_start_the_same_command_tries_those_rows_again(again):
    rows = [{"text": "x" * 300 + str(at)} for at in range(110)]
    with pytest.raises(BrokenRun, match="first 100 rows all failed"):
        again(rows, "cache.device_size=100KB", "sampling.max_tokens=1")
    assert again(rows, "sampling.max_tokens=1").metrics["rows_failed"] == 0
