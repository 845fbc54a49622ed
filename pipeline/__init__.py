"""Prefold turns a dataset into a Parquet table of answers from a local model."""

import os
import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pipeline.runner import Result


def run(dataset: object = None, overrides: Sequence[str] = ()) -> "Result":
    """Run one job quietly. `overrides` are as on the command line. Failures raise `pipeline.errors.PipelineError`.

    `dataset` is a path, a URL, a list of dicts, a dict of lists, an Arrow table or stream, or a pandas or Polars frame.
    Its cells may hold PIL images.
    """
    started_at = time.perf_counter()
    # Imported here, because `--help` passes through this file and the rest takes seconds.
    from pipeline.config.compose import load_options
    from pipeline.report.terminal import plain_console
    from pipeline.runner import run_job
    from pipeline.tables.in_memory import staged

    with ExitStack() as stack:
        if not isinstance(dataset, str | os.PathLike | None):
            dataset = stack.enter_context(staged(dataset))
        named = [] if dataset is None else [f"dataset={os.fspath(dataset)}"]
        return run_job(load_options([*named, *overrides]), plain_console(quiet=True), started_at)
