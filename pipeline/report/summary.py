"""Gathers sweeps and single runs into a list of jobs, and into a table with a row for each."""

import json
import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

import pyarrow as pa

from pipeline.errors import BrokenRun, Refusal
from pipeline.quoting import escaped
from pipeline.report.answers.analysis import Analysis
from pipeline.report.settings import differences
from pipeline.results.folder import ResultFolder


@dataclass(frozen=True)
class JobSummary:
    name: str
    settings: dict[str, str]  # the swept ones
    exit_code: int | None  # None for a job that is running, or has stopped outside a sweep
    metrics: dict[str, Any] = field(default_factory=dict)  # empty for a job that did not finish
    record: dict[str, Any] = field(default_factory=dict)  # its job.json
    analysis: Analysis | None = None
    problem: str | None = None  # why its table could not be read
    source: str = ""  # the folder that was given for it, if there were several

    @property
    def answer_lengths(self) -> Counter[int]:
        return self.analysis.lengths if self.analysis else Counter()

    @property
    def accuracy(self) -> float | None:
        """For an unfinished job, that of its rows so far."""
        return self.analysis.accuracy if self.analysis else self.metrics.get("accuracy")

    @property
    def label(self) -> str:
        """The job's swept values, short enough for a chart. Only a number or a flag is shown with its key."""
        values = ", ".join(
            f"{key.removesuffix('.enabled').rpartition('.')[2]}={value}"
            if re.fullmatch(r"true|false|null|[\d.]+", value)
            else value.rstrip("/").rpartition("/")[2]
            for key, value in self.settings.items()
        )
        return f"{self.source}: {values}" if self.source and values else values or self.name

    @property
    def title(self) -> str:
        """What a sentence calls the job. Swept values alone may not tell two jobs apart."""
        values = replace(self, source="").label
        return f"{self.name} ({values if len(values) <= 40 else values[:39] + '…'})" if self.settings else self.name


def gather(folder: ResultFolder) -> list[JobSummary]:
    if sweep := folder.read_json("sweep.json"):
        if not (jobs := list(_jobs_of_sweep(folder, sweep))):
            raise Refusal(f"No job of the sweep in {folder.url} has finished yet.")
        return jobs
    if "identity" not in (folder.read_json("job.json") or {}):
        raise Refusal(f"{folder.url} holds no sweep and no job: it has no sweep.json or job.json.")
    job = _with_results(JobSummary(escaped(folder.path.rpartition("/")[2]), {}, None), folder)
    return [replace(job, exit_code=3 if job.metrics["rows_failed"] else 0) if job.metrics else job]


def gather_all(folders: Sequence[ResultFolder]) -> list[JobSummary]:
    """Jobs of several folders are named by the part of the path that tells those apart."""
    if len(folders) == 1:
        return gather(folders[0])
    paths = ["/" + folder.path.strip("/") for folder in folders]
    if twice := [folder.url for folder, path in zip(folders, paths, strict=True) if paths.count(path) > 1]:
        raise Refusal(f"{twice[0]} is given twice. Give each folder once.")
    shared = posixpath.commonpath([posixpath.dirname(path) for path in paths])
    jobs = []
    for folder, path in zip(folders, paths, strict=True):
        source, is_sweep = escaped(posixpath.relpath(path, shared)), folder.exists("sweep.json")
        for job in gather(folder):
            jobs.append(replace(job, name=f"{source}/{job.name}" if is_sweep else source, source=source))
    return jobs


def differing_settings(jobs: Sequence[JobSummary]) -> dict[str, list[str | None]]:
    """Each setting that tells the jobs apart, with its value in each. In one sweep, those are the swept ones."""
    swept = {key: [job.settings.get(key) for job in jobs] for job in jobs for key in job.settings}
    if not jobs[0].source and all(job.settings for job in jobs):
        return swept
    found = differences([job.record for job in jobs])
    return found if jobs[0].source else swept | found


def summary_table(jobs: list[JobSummary]) -> pa.Table:
    columns: dict[str, Any] = {"job": [job.name for job in jobs]}
    columns |= {key: _typed_column(values) for key, values in differing_settings(jobs).items()}
    columns["exit_code"] = pa.array([job.exit_code for job in jobs], pa.int64())
    metrics = [_flattened(job.metrics) for job in jobs]
    for job, flat in zip(jobs, metrics, strict=True):
        if job.analysis and job.analysis.baseline:
            flat["majority_baseline"] = job.analysis.baseline[1]
    for key in dict.fromkeys(key for flat in metrics for key in flat):
        columns[key] = [flat.get(key) for flat in metrics]
    return pa.table(columns)


def _jobs_of_sweep(folder: ResultFolder, sweep: dict[str, Any]) -> Iterator[JobSummary]:
    outdated = set(sweep.get("outdated", []))  # their folders hold an older sweep's results
    ended = {int(entry["folder"]): entry for entry in sweep["jobs"]}
    for number in count():
        own = ResultFolder(f"{folder.url}/{number}")
        if entry := ended.get(number):
            job = JobSummary(entry["folder"], entry["settings"], entry["exit_code"])
            # A refused job's folder may hold the results of another.
            yield job if number in outdated or job.exit_code == 2 else _with_results(job, own)
        elif record := own.read_json("job.json"):
            if number not in outdated and record["status"] != "complete":
                yield _with_results(JobSummary(str(number), {}, None), own)
        elif number > max(ended, default=-1):
            return


def _with_results(job: JobSummary, folder: ResultFolder) -> JobSummary:
    record = folder.read_json("job.json")
    if not record or (job.exit_code == 1 and record["status"] == "complete"):
        return job
    metrics = folder.read_json("metrics.json") if record["status"] == "complete" else None
    if metrics:
        del metrics["format_version"]
        seconds = max(metrics["run_seconds"], 1e-9)
        metrics["rows_per_second"] = (metrics["rows"] - metrics["rows_resumed"]) / seconds
        metrics["tokens_per_second"] = (metrics["input_tokens"] + metrics["generated_tokens"]) / seconds
    job = replace(job, metrics=metrics or {}, record=record)
    try:
        return replace(job, analysis=Analysis(folder, record).read())
    except BrokenRun as error:
        return replace(job, problem=str(error))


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
