"""Runs a job for `pipeline.run`: with no terminal output, and on a dataset that may be in memory."""

import importlib
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from pipeline.app.result import Result
from pipeline.app.runner import run_job
from pipeline.config.compose import load_options
from pipeline.errors import Refusal
from pipeline.inputs.in_memory import STAGING, staged_for
from pipeline.plan.model_pool import PooledModel
from pipeline.report.terminal import plain_console

Folder = str | os.PathLike[str] | None


def run_quietly(
    dataset: object, arguments: list[str], config_dir: Folder, started_at: float, kept: PooledModel | None = None
) -> Result:
    path = dataset if isinstance(dataset, str | os.PathLike | None) else STAGING
    named = [] if path is None else [f"dataset={os.fspath(path)}"]
    with importable(config_dir) as folder, ExitStack() as stack:
        options = load_options([*named, *arguments], folder)
        if path is not dataset:
            options = stack.enter_context(staged_for(options, dataset))
        result = run_job(options, plain_console(quiet=True), started_at, kept)
    if result.path is None or "://" in result.path:
        return result
    # The table is read on first use, perhaps from another working directory.
    return replace(result, path=str(Path(result.path).expanduser().absolute()))


def checked_overrides(overrides: Iterable[str]) -> list[str]:
    example = "as in overrides=['dataset.limit=10', 'sampling.max_tokens=32']"
    if isinstance(overrides, str | Mapping) or not isinstance(overrides, Iterable):
        raise Refusal(f"overrides must be a list with a key=value string for each option, {example}.")
    arguments = list(overrides)
    if wrong := [argument for argument in arguments if not isinstance(argument, str)]:
        raise Refusal(f"overrides has {wrong[0]!r}. Each must be a key=value string, {example}.")
    return arguments


@contextmanager
def importable(folder: Folder) -> Iterator[str | None]:
    """Put the user's config folder on `sys.path` during the block, for their own stages. Yields its absolute path."""
    if folder is None:
        yield None
        return
    try:
        entry = str(Path(folder).expanduser().absolute())
    except RuntimeError:
        raise Refusal(f"The config folder {folder} is in the home of an unknown user.") from None
    sys.path.append(entry)
    importlib.invalidate_caches()  # a notebook may have written the module a moment ago
    try:
        yield entry
    finally:
        with suppress(ValueError):  # remove the last copy, since the caller may have added the folder too
            del sys.path[~sys.path[::-1].index(entry)]
