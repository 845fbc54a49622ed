"""Folders that a release began are finished, extended and retried as that release would have done it.

The make.py beside each archive in tests/fixtures says what it holds.
"""

import json
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import prefold_native
import pyarrow as pa
import pytest

import pipeline
from pipeline.errors import Refusal
from pipeline.results.folder import ResultFolder
from tests.support.jobs import break_after, snapshot, steady

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests" / "fixtures" / "release-1"
JOBS = json.loads((FIXTURES / "jobs.json").read_text())


class Release:
    def __init__(self, root, scratch, monkeypatch):
        self.root, self._scratch, self._monkeypatch = root, scratch, monkeypatch
        self.index = json.loads((root / "inputs" / "index.json").read_text())

    def enter(self, state):
        """Works in a copy of the inputs and of the release's results in this state."""
        here = self._scratch / state
        for tree in ("inputs", state):
            shutil.copytree(self.root / tree, here, dirs_exist_ok=True)
        self._monkeypatch.chdir(here)

    def folder(self, job):
        return Path("outputs", self.index["folders"][job]).absolute()

    def run(self, job, *overrides):
        return pipeline.run(None, [*self.index["common"], *self.index.get("jobs", JOBS)[job], *overrides])

    def assert_whole(self, job, result):
        """The result is in the release's folder, and is that of the release's unbroken run."""
        assert Path(result.path) == self.folder(job)
        assert_same_results(self.folder(job), self.root / "whole" / "outputs" / self.folder(job).name, result.format)


def assert_same_results(ours, theirs, format="parquet"):
    table, expected = (steady(ResultFolder(str(folder)).read_table(format)) for folder in (ours, theirs))
    assert table.schema == expected.schema
    for field in expected.schema:
        if "float" in str(field.type):  # another machine's exp and log may round differently
            assert numbers(table[field.name]) == pytest.approx(numbers(expected[field.name]), abs=1e-3)
        else:
            assert table[field.name].to_pylist() == expected[field.name].to_pylist()
    records = [json.loads((folder / "job.json").read_text()) for folder in (ours, theirs)]
    assert records[0]["fingerprint"] == records[1]["fingerprint"]
    assert (ours / "data.jsonl").exists() == (theirs / "data.jsonl").exists()
    if (theirs / "data.jsonl").exists():
        assert (ours / "data.jsonl").read_bytes() == (theirs / "data.jsonl").read_bytes()


def numbers(value):
    if isinstance(value, pa.ChunkedArray | dict):
        value = list(value.values()) if isinstance(value, dict) else value.to_pylist()
    return [number for item in value for number in numbers(item)] if isinstance(value, list) else [value]


def unpacked(fixtures, root):
    with tarfile.open(fixtures / "folders.tar.xz") as packed:
        packed.extractall(root, filter="data")
    return root


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    return unpacked(FIXTURES, tmp_path_factory.mktemp("release"))


@pytest.fixture
def media_release(tmp_path, monkeypatch):
    return Release(unpacked(FIXTURES.with_name("release-1-media"), tmp_path / "archive"), tmp_path, monkeypatch)


@pytest.fixture
def release(archive, tmp_path, monkeypatch):
    return Release(archive, tmp_path, monkeypatch)


def test_every_dag_of_the_release_has_a_job():
    dags = {argument for arguments in JOBS.values() for argument in arguments if argument.startswith("dag=")}
    others = "classify score embed prefill decode sample_then_vote draft_then_judge caption_then_classify"
    assert dags == {f"dag={name}" for name in others.split()}


@pytest.mark.parametrize("job", JOBS)
def test_a_finished_job_is_found_and_left_alone(release, job):
    release.enter("whole")
    before = snapshot(Path("outputs"))
    release.assert_whole(job, release.run(job))
    assert snapshot(Path("outputs")) == before


@pytest.mark.parametrize("job", JOBS)
def test_a_half_finished_job_resumes(release, job):
    release.enter("half")
    result = release.run(job)
    assert result.metrics["rows_resumed"] == 7
    release.assert_whole(job, result)


@pytest.mark.parametrize("job", JOBS)
def test_a_job_is_extended_and_then_retried(release, job):
    release.enter("first")
    extended = release.run(job)
    assert [extended.metrics[key] for key in ("rows", "rows_resumed", "rows_failed")] == [12, 8, 1]
    retried = release.run(job, "output.retry_failed=true")
    assert [retried.metrics[key] for key in ("rows_resumed", "rows_failed")] == [11, 0]
    release.assert_whole(job, retried)


@pytest.mark.parametrize("job", ["pictures", "recordings"])
def test_a_job_on_a_folder_of_media_resumes(media_release, job):
    media_release.enter("half")
    result = media_release.run(job)
    assert result.metrics["rows_resumed"] == 3
    media_release.assert_whole(job, result)


def test_the_stored_cache_of_pictures_still_serves(media_release):
    media_release.enter("whole")
    result = media_release.run("pictures", "output.overwrite=true")
    assert (result.metrics["media_items"], result.metrics["media_encoded"]) == (8, 0)
    media_release.assert_whole("pictures", result)


def test_the_stored_cache_of_an_int8_job_still_serves(release):
    release.enter("whole")
    result = release.run("int8", "output.overwrite=true")
    assert result.metrics["cached_tokens_storage"] > 500
    release.assert_whole("int8", result)


@pytest.mark.skipif("avx2" not in prefold_native.instruction_sets(), reason="needs AVX2")
def test_an_int8_job_keeps_its_float_attention_where_a_new_one_would_not(release, caplog):
    release.enter("half")
    resumed = release.run("int8", "hardware.instruction_set=avx2")
    assert (Path(resumed.path), resumed.metrics["rows_resumed"]) == (release.folder("int8"), 7)
    assert "still attends in floats" in caplog.text
    fresh = release.run("int8", "hardware.instruction_set=avx2", "output.overwrite=true")
    records = [json.loads(Path(result.path, "job.json").read_text()) for result in (resumed, fresh)]
    assert [record["config"]["cache"]["dtype"] for record in records] == ["float16", "k16v8"]


def test_the_old_behaviour_outlasts_a_second_break_and_a_note_names_the_new(release, monkeypatch, caplog):
    release.enter("half")
    path = f"output.path={release.folder('schema')}"
    break_after(monkeypatch, 2)
    with pytest.raises(pipeline.errors.BrokenRun):
        release.run("schema", path)
    release.assert_whole("schema", release.run("schema", path))
    assert caplog.text.count("give sampling.json_whitespace=natural") == 2


def test_a_retry_with_more_tokens_finds_the_releases_folder(release):
    release.enter("first")
    release.run("schema")
    result = release.run("schema", "output.retry_failed=true", "sampling.max_tokens=70")
    release.assert_whole("schema", result)


def test_asking_for_the_new_behaviour_is_another_job(release, caplog):
    release.enter("half")
    natural = "sampling.json_whitespace=natural"
    with pytest.raises(Refusal, match=r"differs in: sampling\.json_whitespace\."):
        release.run("schema", natural, f"output.path={release.folder('schema')}")
    fresh = release.run("schema", natural)
    assert (Path(fresh.path) != release.folder("schema"), fresh.metrics["rows_resumed"]) == (True, 0)
    assert release.run("schema", "output.overwrite=true").path == release.run("schema").path == fresh.path
    assert "earlier Prefold" not in caplog.text


def test_a_new_compact_folder_is_not_taken_for_a_releases(release):
    release.enter("inputs")
    compact = release.run("schema", "sampling.json_whitespace=compact")
    release.assert_whole("schema", compact)
    assert release.run("schema").path != compact.path


@pytest.mark.slow
@pytest.mark.parametrize(("state", "more"), [("half", []), ("whole", ["output.retry_failed=true"])])
def test_a_sweep_resumes(release, state, more, monkeypatch):
    release.enter(state)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    arguments = [*release.index["common"], *release.index["sweep"], *more]
    subprocess.run([sys.executable, "-m", "pipeline", "-m", *arguments], check=True)
    (sweep,) = Path("outputs").glob("sweep-*")
    for job in "01":
        assert_same_results(sweep / job, release.root / "whole" / sweep / job)
    assert json.loads((sweep / "1" / "metrics.json").read_text())["rows_resumed"] == (7 if state == "half" else 0)
    subprocess.run([sys.executable, "-m", "pipeline.report", str(sweep)], check=True)


def edit_rows(name="rows.jsonl"):
    """Reverses the rows, and adds one with a new text."""
    rows = [json.loads(line) for line in Path(name).read_text().splitlines()]
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in [*rows[::-1], rows[0] | {"text": "new"}]))


@pytest.mark.parametrize(
    ("job", "file"),
    [
        ("classify_thinker", "rows.jsonl"),
        pytest.param("caption_then_classify", "pictures.jsonl", marks=pytest.mark.slow),
    ],
)
def test_a_finished_job_is_updated_with_its_releases_behaviour(release, job, file):
    release.enter("whole")
    before = steady(ResultFolder(str(release.folder(job))).read_table("parquet")).drop_columns("row_index")
    edit_rows(file)
    result = release.run(job, f"output.path={release.folder(job)}", "output.update=true")
    assert (result.metrics["rows"], result.metrics["rows_reused"]) == (13, 12)
    assert steady(result.table).drop_columns("row_index").to_pylist()[:12] == before.to_pylist()[::-1]
    assert json.loads((release.folder(job) / "job.json").read_text())["behaviour_version"] == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("state", "job", "file", "reason"),
    [
        ("half", "embed", "rows.jsonl", "is not finished"),
        ("whole", "tools_column", "chats.jsonl", "as they were typed"),
    ],
)
def test_rows_that_cannot_be_told_are_refused_until_the_job_has_seen_its_dataset(release, state, job, file, reason):
    release.enter(state)
    arguments, content = (f"output.path={release.folder(job)}", "output.update=true"), Path(file).read_text()
    shorter = content.partition("\n")[2]
    Path(file).write_text(shorter)
    with pytest.raises(Refusal, match=f"cannot be updated.*{reason}"):
        release.run(job, *arguments)
    Path(file).write_text(content)
    release.run(job, *arguments)
    Path(file).write_text(shorter)
    assert release.run(job, *arguments).metrics["rows_reused"] == 11
