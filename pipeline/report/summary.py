"""Gathers a sweep, or one run, into a table with a row for each job."""

import json
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from pipeline.core.options import OutputOptions
from pipeline.errors import Refusal
from pipeline.quoting import escaped
from pipeline.results.folder import ResultFolder


@dataclass(frozen=True)
class JobSummary:
    name: str
    settings: dict[str, str]
    exit_code: int
    metrics: dict[str, Any] = field(default_factory=dict)  # empty for a job that did not finish
    answer_lengths: Counter[int] = field(default_factory=Counter)

    @property
    def label(self) -> str:
        """The job's swept values, short enough for a chart. Only a number or a flag is shown with its key."""
        labels = (
            f"{key.removesuffix('.enabled').rpartition('.')[2]}={value}"
            if re.fullmatch(r"true|false|null|[\d.]+", value)
            else value.rstrip("/").rpartition("/")[2]
            for key, value in self.settings.items()
        )
        return ", ".join(labels) or self.name


def gather(folder: ResultFolder) -> list[JobSummary]:
    if sweep := folder.read_json("sweep.json"):
        if not sweep["jobs"]:
            raise Refusal(f"No job of the sweep in {folder.url} has finished yet.")
        outdated = set(sweep.get("outdated", []))  # their folders hold an older sweep's results
        jobs = [JobSummary(entry["folder"], entry["settings"], entry["exit_code"]) for entry in sweep["jobs"]]
        return [
            job if int(job.name) in outdated else _with_results(job, ResultFolder(f"{folder.url}/{job.name}"))
            for job in jobs
        ]
    metrics = folder.read_json("metrics.json")
    if metrics is None:
        raise Refusal(f"{folder.url} holds no sweep and no finished run: it has no sweep.json or metrics.json.")
    job = JobSummary(escaped(folder.url.rpartition("/")[2]), {}, 3 if metrics["rows_failed"] else 0)
    return [_with_results(job, folder)]


def summary_table(jobs: list[JobSummary]) -> pa.Table:
    columns: dict[str, Any] = {"job": [job.name for job in jobs]}
    for key in dict.fromkeys(key for job in jobs for key in job.settings):
        columns[key] = _typed_column([job.settings.get(key) for job in jobs])
    columns["exit_code"] = [job.exit_code for job in jobs]
    metrics = [_flattened(job.metrics) for job in jobs]
    for key in dict.fromkeys(key for flat in metrics for key in flat):
        columns[key] = [flat.get(key) for flat in metrics]
    return pa.table(columns)


def _with_results(job: JobSummary, folder: ResultFolder) -> JobSummary:
    # A refused job's folder may hold the results of another.
    metrics = folder.read_json("metrics.json") if job.exit_code in (0, 3) else None
    record = metrics and folder.read_json("job.json")
    if not metrics or not record:
        return job

    del metrics["format_version"]
    seconds = max(metrics["run_seconds"], 1e-9)
    metrics["rows_per_second"] = (metrics["rows"] - metrics["rows_resumed"]) / seconds
    metrics["tokens_per_second"] = (metrics["input_tokens"] + metrics["generated_tokens"]) / seconds
    output = record["config"]["output"]
    lengths: Counter[int] = Counter()
    format = OutputOptions(format=output["format"]).table_format
    column = f"{output['prefix'] or ''}num_generated_tokens"
    first = next(folder.batches(format), None)
    for batch in folder.batches(format, [column]) if first and column in first.schema.names else ():
        lengths.update(batch[0].drop_null().to_pylist())
    return replace(job, metrics=metrics, answer_lengths=lengths)


def _flattened(metrics: dict[str, Any]) -> dict[str, Any]:
    flat = {key: value for key, value in metrics.items() if not isinstance(value, dict)}
    nested = {key: value for key, value in metrics.items() if isinstance(value, dict)}
    return flat | {f"{key}.{part}": value for key, parts in nested.items() for part, value in parts.items()}


def _typed_column(texts: list[str | None]) -> pa.Array:
    """A swept option's values: numbers and flags in their own types, so that they sort and plot, and else text."""
    with suppress(ValueError, OverflowError, pa.ArrowException):
        values = [json.loads(text or "null") for text in texts]
        if all(isinstance(value, int | float | None) for value in values):
            return pa.array(values)
    return pa.array(texts, pa.string())
