"""Prefold turns a dataset into a Parquet table of answers from a local model."""

import os
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from pipeline.errors import Refusal

if TYPE_CHECKING:
    from pipeline.runner import Result


def run(dataset: "str | os.PathLike[str] | None" = None, overrides: Sequence[str] = ()) -> "Result":
    """Run one job quietly. `overrides` are as on the command line. Failures raise `pipeline.errors.PipelineError`."""
    started_at = time.perf_counter()
    # Imported here, because `--help` passes through this file and the rest takes seconds.
    from pipeline.config.compose import load_options
    from pipeline.report.terminal import plain_console
    from pipeline.runner import run_job

    if not isinstance(dataset, str | os.PathLike | None):
        raise Refusal(f"The dataset must be a path or a URL, not a {type(dataset).__name__}. Save it as Parquet first.")
    named = [] if dataset is None else [f"dataset={os.fspath(dataset)}"]
    return run_job(load_options([*named, *overrides]), plain_console(quiet=True), started_at)
