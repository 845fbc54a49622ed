"""Runs a job for a call in Python, on a dataset that may be in memory."""

import importlib
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from pipeline.app.frames import categoricals_of
from pipeline.app.keywords import Call
from pipeline.app.last_model import LAST_MODEL
from pipeline.app.result import Origin, Result
from pipeline.app.result_display import summary_of
from pipeline.app.runner import run_job
from pipeline.app.validation import warn_of_invalid_answers
from pipeline.config.compose import load_options
from pipeline.config.python_values import SchemaArgument
from pipeline.core.options import Options
from pipeline.errors import Refusal
from pipeline.inputs.in_memory import STAGING, pandas_index, staged_for
from pipeline.plan.model_pool import Keeper
from pipeline.report.terminal import plain_console
from pipeline.results.folder import ResultFolder
from pipeline.results.rows_so_far import stored_job

Folder = str | os.PathLike[str] | None
Keeping = Callable[[Options], AbstractContextManager[Keeper | None]]


def run_call(call: Call, config_dir: Folder, started_at: float, keeping: Keeping) -> Result:
    """Run the call's job. Entering `keeping(options)` gives the job's `Keeper`, or None if no model is kept loaded."""
    dataset, arguments = call.dataset, call.arguments
    path = dataset if isinstance(dataset, str | os.PathLike | None) else STAGING
    named = [] if path is None else [f"dataset={os.fspath(path)}"]
    console = plain_console(quiet=not call.shows_progress, stderr=True)
    with importable(config_dir) as folder, ExitStack() as stack:
        options = load_options([*named, *arguments], folder)
        if path is not dataset:
            options = stack.enter_context(staged_for(options, dataset))
        result = run_job(options, console, started_at, stack.enter_context(keeping(options)), shows_result=False)
    if result.path is None:
        return result
    # The table is read on first use, perhaps from another working directory.
    url = result.path if "://" in result.path else str(Path(result.path).expanduser().absolute())
    origin = Origin(stored_job(ResultFolder(url))["fingerprint"], *pandas_index(dataset), categoricals_of(dataset))
    console.print(summary_of(result.metrics))
    for argument in arguments:
        if isinstance(argument, SchemaArgument) and argument.key == argument.option:  # and not one node's own
            warn_of_invalid_answers(ResultFolder(url), argument.adapter)
    return replace(result, path=url, _origin=origin)


@contextmanager
def keeping_nothing(options: Options) -> Iterator[None]:
    LAST_MODEL.free_gpu()
    yield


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
