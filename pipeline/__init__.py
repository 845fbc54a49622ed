"""Prefold turns a dataset into a Parquet table of answers from a local model."""

import os
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pipeline.app.kept_engine import KeptEngine
    from pipeline.app.result import Result

# The imports are inside the functions, because `--help` passes through this file and they take seconds.


def run(
    dataset: object = None, overrides: Iterable[str] = (), *, config_dir: str | os.PathLike[str] | None = None
) -> "Result":
    """Run one job quietly. `overrides` are as on the command line. Failures raise `pipeline.errors.PipelineError`.

    `dataset` is a path, a URL, a list of dicts, a dict of lists, an Arrow table or stream, a pandas or Polars frame, or
    a Hugging Face dataset. Its cells may hold PIL images. `config_dir` has your own config groups and stages.
    """
    started_at = time.perf_counter()
    from pipeline.app.python_api import checked_overrides, run_quietly

    return run_quietly(dataset, checked_overrides(overrides), config_dir, started_at)


def read(folder: str | os.PathLike[str]) -> "Result":
    """The result in a folder, with the rows so far if its job is running or has stopped. It disturbs no job."""
    from pipeline.app.result import read_result

    return read_result(os.fspath(folder))


def open_engine(overrides: Iterable[str] = (), *, config_dir: str | os.PathLike[str] | None = None) -> "KeptEngine":
    """An engine that keeps its model and cache from one `run` to the next, and can take new weights between them."""
    from pipeline.app.kept_engine import KeptEngine

    return KeptEngine(overrides, config_dir)
