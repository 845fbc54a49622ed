"""Prefold turns a dataset into a Parquet table of answers from a local model."""

import importlib
import os
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.errors import Refusal

if TYPE_CHECKING:
    from pipeline.runner import Result


def run(
    dataset: object = None, overrides: Iterable[str] = (), *, config_dir: str | os.PathLike[str] | None = None
) -> "Result":
    """Run one job quietly. `overrides` are as on the command line. Failures raise `pipeline.errors.PipelineError`.

    `dataset` is a path, a URL, a list of dicts, a dict of lists, an Arrow table or stream, a pandas or Polars frame, or
    a Hugging Face dataset. Its cells may hold PIL images. `config_dir` has your own config groups and stages.
    """
    started_at = time.perf_counter()
    arguments = _listed(overrides)
    # Imported here, because `--help` passes through this file and the rest takes seconds.
    from pipeline.config.compose import load_options
    from pipeline.report.terminal import plain_console
    from pipeline.runner import run_job
    from pipeline.tables.in_memory import STAGING, staged_for

    path = dataset if isinstance(dataset, str | os.PathLike | None) else STAGING
    named = [] if path is None else [f"dataset={os.fspath(path)}"]
    with ExitStack() as stack:
        folder = None if config_dir is None else stack.enter_context(_importable(Path(config_dir)))
        options = load_options([*named, *arguments], folder)
        if path is not dataset:
            options = stack.enter_context(staged_for(options, dataset))
        result = run_job(options, plain_console(quiet=True), started_at)
    if result.path is None or "://" in result.path:
        return result
    # The table is read on first use, perhaps from another working directory.
    return replace(result, path=str(Path(result.path).expanduser().absolute()))


def _listed(overrides: Iterable[str]) -> list[str]:
    example = "as in overrides=['dataset.limit=10', 'sampling.max_tokens=32']"
    if isinstance(overrides, str | Mapping) or not isinstance(overrides, Iterable):
        raise Refusal(f"overrides must be a list with a key=value string for each option, {example}.")
    listed = list(overrides)
    if wrong := [each for each in listed if not isinstance(each, str)]:
        raise Refusal(f"overrides has {wrong[0]!r}. Each must be a key=value string, {example}.")
    return listed


@contextmanager
def _importable(folder: Path) -> Iterator[str]:
    entry = str(folder.expanduser().absolute())
    sys.path.append(entry)
    importlib.invalidate_caches()  # a notebook may have written the module a moment ago
    try:
        yield entry
    finally:
        with suppress(ValueError):  # the last of its kind, since the caller may have the folder on the path too
            del sys.path[~sys.path[::-1].index(entry)]
