"""Prefold turns a dataset into a Parquet table of answers from a local model."""

import os
import time
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pipeline.app.kept_engine import KeptEngine
    from pipeline.app.result import Result
    from pipeline.report.build import Report

# The imports are inside the functions, because `--help` passes through this file and they take seconds.


def run(
    dataset: object = None,
    overrides: Iterable[str] = (),
    *,
    model: str | os.PathLike[str] | None = None,
    template: str | None = None,
    system: str | None = None,
    schema: type | Mapping[str, Any] | str | os.PathLike[str] | None = None,
    choices: Iterable[str] | os.PathLike[str] | None = None,
    gold: str | None = None,
    max_tokens: int | None = None,
    temperature: float | None = None,
    limit: int | None = None,
    output: str | os.PathLike[str] | None = None,
    options: Mapping[str, Any] | None = None,
    progress: bool | None = None,
    config_dir: str | os.PathLike[str] | None = None,
) -> "Result":
    """Run one job, or finish it if it was begun. Failures raise `pipeline.errors.PipelineError`.

    A call with any keyword from `model` to `progress` shows its progress, and keeps its model loaded for the next such
    call, until `unload_model`. Any other call is quiet and keeps nothing.

    Args:
        dataset: A path, a URL, a list of strings or of dicts, a dict of lists, an Arrow table or stream, a pandas or
            Polars frame or Series, or a Hugging Face dataset. Its cells may hold PIL images.
        overrides: `key=value` strings, as on the command line.
        model: A preset such as "smollm2_135m", a hub id, a folder or a GGUF file.
        template: The prompt, in Jinja over the row's columns. A list of strings is the column `text`.
        system: The system prompt.
        schema: A Pydantic class, or a JSON schema or its file. Each answer fits it, and is in the column `parsed`.
        choices: The labels to pick from, or their file. The one picked is in the column `choice`.
        gold: The column of right answers. It adds the column `correct`, and `accuracy` to the metrics.
        max_tokens: The most tokens in an answer.
        temperature: 0, the default, takes the likeliest token.
        limit: Run only this many of the first rows.
        output: The result's folder. By default it is one under outputs/.
        options: Any option or config group by its key, with a Python value, as in `{"sampling.n": 4}`.
        progress: Whether to show the job's progress.
        config_dir: A folder with your own config groups and stages.
    """
    started_at = time.perf_counter()
    from pipeline.app.keywords import Keywords, read_call
    from pipeline.app.last_model import LAST_MODEL
    from pipeline.app.python_api import keeping_nothing, run_call

    keywords = Keywords(
        model=model,
        template=template,
        system=system,
        schema=schema,
        choices=choices,
        gold=gold,
        max_tokens=max_tokens,
        temperature=temperature,
        limit=limit,
        output=output,
    )
    call = read_call(dataset, overrides, keywords, options, progress)
    return run_call(call, config_dir, started_at, LAST_MODEL.keeper_for if call.has_keywords else keeping_nothing)


def unload_model() -> None:
    """Free the model that `run` has kept loaded, if there is one."""
    from pipeline.app.last_model import LAST_MODEL

    LAST_MODEL.free()


def read(folder: str | os.PathLike[str]) -> "Result":
    """The result in a folder, with the rows so far if its job is running or has stopped. It disturbs no job."""
    from pipeline.app.result import read_result

    return read_result(os.fspath(folder))


def compare(*results: "Result | str | os.PathLike[str]", output: str | os.PathLike[str] | None = None) -> "Report":
    """The report on some results, or on the folders of jobs and sweeps. `output` is the folder to write it to."""
    from pipeline.app.result import folder_of
    from pipeline.report.build import build_report

    return build_report([folder_of(result) for result in results], os.fspath(output) if output else None)


def open_engine(overrides: Iterable[str] = (), *, config_dir: str | os.PathLike[str] | None = None) -> "KeptEngine":
    """An engine that keeps its model and cache from one `run` to the next, and can take new weights between them."""
    from pipeline.app.kept_engine import KeptEngine

    return KeptEngine(overrides, config_dir)
