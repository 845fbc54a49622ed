"""After random edits and kills, an updated table is a fresh run's, and no row with a saved answer reaches the model."""

import json
import random
import signal
from contextlib import suppress
from itertools import count

import pytest

import pipeline
from pipeline.results import writer
from pipeline.results.folder import ResultFolder
from pipeline.results.job_record import JobRecord
from pipeline.results.journal import Journal
from pipeline.results.update.state import Update
from pipeline.results.update.store import HASH
from tests.support.jobs import start_job, steady
from tests.support.updates import JOB, SAMPLED, UPDATE, ids, rows_of

GOLD = "evaluate.gold=note"


class Killed(Exception):
    pass


class Witness:
    """Sees which rows' answers reach the disk. After `writes_left` more writes, the job is as good as killed."""

    def __init__(self, monkeypatch, content_of, samples):
        self.saved, self.rows, self.writes_left = set(), [], float("inf")
        self._content_of, self._samples, self._seen = content_of, samples, set()
        for name in ("write", "writing", "remove"):
            self._wrap(monkeypatch, ResultFolder, name, before=self._count_down)
        self._wrap(monkeypatch, Update, "add_answers", after=self._note)
        self._wrap(monkeypatch, Journal, "append", after=lambda frame: HASH in frame.column_names or self._note(frame))
        self._wrap(monkeypatch, ResultFolder, "write_part", after=lambda _, table, format: self._note(table))
        self._wrap(monkeypatch, JobRecord, "_save", after=self._job_saved)

    def begin(self, rows, writes):
        self.rows, self.writes_left, self._seen = rows, writes, set()

    def _count_down(self):
        self.writes_left -= 1
        if self.writes_left < 0:
            raise Killed

    def _note(self, table):
        self._seen.update(zip(*table.select(["row_index", "sample_index"]).to_pydict().values(), strict=True))
        whole = (row for row, _ in self._seen if all((row, at) in self._seen for at in range(self._samples)))
        self.saved |= {self._content_of(self.rows[row]) for row in whole}

    def _job_saved(self, **changes):
        if changes.get("status") == "complete":
            self.saved = set(map(self._content_of, self.rows))

    @staticmethod
    def _wrap(monkeypatch, kind, name, before=None, after=None):
        real = getattr(kind, name)

        def wrapped(self, *arguments, **settings):
            if before:
                before()
            result = real(self, *arguments, **settings)
            if after:
                after(*arguments, **settings)
            return result

        monkeypatch.setattr(kind, name, wrapped)


def edited(rows, history, rng, numbers):
    """The next day's rows. Some come back from an earlier day, and some repeat another's text."""
    rows = [dict(row) for row in (rng.choice(history) if rng.random() < 0.2 else rows) if rng.random() > 0.15]
    for row in rows:
        if rng.random() < 0.15:
            row["text"] = rng.choice([f"edit {next(numbers)}", rng.choice(rows)["text"], None])
    for row in rows_of(*(next(numbers) for _ in range(rng.randint(1, 4)))):
        rows.insert(rng.randint(0, len(rows)), row)
    if rng.random() < 0.4:
        rng.shuffle(rows)
    rng.choice(rows)["note"] = f"note {next(numbers)}"
    return rows


@pytest.mark.parametrize(
    ("settings", "seed"), [(SAMPLED, 0), pytest.param((GOLD,), 1, marks=pytest.mark.slow)], ids=["sampled", "greedy"]
)
def test_random_edits_and_kills(update, run, asked, monkeypatch, settings, seed):
    def content_of(row):
        return row["text"], settings == SAMPLED and row["id"]

    rng, numbers, history = random.Random(seed), count(100), [rows_of(*range(12))]
    monkeypatch.setattr(writer, "FLUSH_SECONDS", 0.002)
    witness, days = Witness(monkeypatch, content_of, 2 if settings == SAMPLED else 1), 12 if seed else 6
    for day in range(days):
        history.append(rows := edited(history[-1], history, rng, numbers))
        saved, result = set(witness.saved), None
        witness.begin(rows, float("inf") if day % 3 == 2 else rng.randint(1, 30))
        with suppress(Killed):
            result = update(rows, *settings)
        assert not saved.intersection(map(content_of, asked))
        if result:
            witness.begin(rows, float("inf"))
            fresh = run(rows, *JOB, *settings)
            assert steady(result.table) == steady(fresh.table)
            assert all(result.metrics.get(key) == fresh.metrics.get(key) for key in ("rows", "rows_failed", "accuracy"))


@pytest.mark.slow
def test_a_kill_at_every_write_loses_neither_the_old_answers_nor_the_new(update, run, asked, folder, monkeypatch):
    old, new = rows_of(*range(8)), rows_of(20, 7, 6, 21, 0, 1)
    both = rows_of(*range(8), 20, 21)
    expected, witness = steady(run(both, *JOB).table), Witness(monkeypatch, lambda row: row["id"], 1)
    for writes in count():
        witness.begin(old, float("inf"))
        run(old, *JOB, f"output.path={folder}", "output.overwrite=true")
        witness.begin(new, writes)
        with suppress(Killed):
            update(new)
            break
        saved, so_far = set(witness.saved), pipeline.read(folder).table.to_pylist()
        places = {(row["row_index"], row["id"]) for row in so_far}  # those of one table, and never a mix
        assert any(places <= {(at, row["id"]) for at, row in enumerate(rows)} for rows in (old, new))
        witness.begin(both, float("inf"))
        assert steady(update(both).table) == expected
        assert not saved.intersection(ids(asked))
    assert writes > 10


@pytest.mark.slow
def test_a_real_kill(update, run, asked, tiny, folder, write_rows):
    update(rows_of(*range(20)), *SAMPLED)
    rows = rows_of(*range(60, 4, -1))
    job = [f"model={tiny}", "hardware=cpu", f"output.path={folder}", UPDATE, *JOB, *SAMPLED]
    process = start_job(write_rows(rows), job, 0.01, dies_after="data.parquet/part-00000001.parquet")
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert not pipeline.read(folder).is_complete
    result = update(rows := [*rows, *rows_of(0, 99)], *SAMPLED)
    assert ids(asked) == [99]
    assert steady(result.table) == steady(run(rows, *JOB, *SAMPLED).table)
    assert json.loads((folder / "job.json").read_text())["status"] == "complete"
