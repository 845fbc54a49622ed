"""Jobs that break off: in a process that can be killed, or at a stage that fails."""

import multiprocessing
import os
import signal

import pipeline
from pipeline.errors import BrokenRun
from pipeline.results import writer
from pipeline.results.folder import ResultFolder

UNSTEADY = {"queue_seconds", "prefill_seconds", "decode_seconds", "num_cached_tokens"}

# Forked from a process that has already imported torch, so that each starts in a moment.
_context = multiprocessing.get_context("forkserver")
_LAZY = ["accelerate", "pandas", "torch._dynamo", "transformers.models.llama.configuration_llama"]
_context.set_forkserver_preload(["pipeline.app.runner", "stages.write", "tests.support.jobs", *_LAZY])


def steady(table):
    """Without the columns that depend on how the work was batched."""
    return table.select([name for name in table.schema.names if not name.endswith(tuple(UNSTEADY))])


def snapshot(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


def start_job(dataset, overrides, flush_seconds=None, environment=(), dies_after=None):
    """With `dies_after`, the process kills itself once it has written the result folder's file of that name."""
    process = _context.Process(
        target=_job, args=(str(dataset), list(overrides), flush_seconds, environment, dies_after), daemon=True
    )
    process.start()
    return process


def _job(dataset, overrides, flush_seconds, environment, dies_after):
    os.environ.update(environment)
    write = ResultFolder.write

    def write_and_die(folder, name, content):
        write(folder, name, content)
        if name == dies_after:
            os.kill(os.getpid(), signal.SIGKILL)

    ResultFolder.write = write_and_die
    if flush_seconds:
        writer.FLUSH_SECONDS = flush_seconds
    pipeline.run(dataset, overrides)


def break_after(monkeypatch, rows):
    """The next job breaks off once this many rows have reached the writer."""
    add, seen = writer.ResultWriter.add, []

    def failing(self, batch):
        add(self, batch)
        seen.extend(batch.filter(batch["resumed"].to_numpy(zero_copy_only=False) == 0)["row_index"].unique())
        if len(seen) >= rows:
            monkeypatch.setattr(writer.ResultWriter, "add", add)
            raise BrokenRun("broken off")

    monkeypatch.setattr(writer.ResultWriter, "add", failing)
