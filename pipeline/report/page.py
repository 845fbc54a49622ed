"""Builds a sweep's overview table, and the self-contained HTML report with its charts."""

from collections.abc import Callable
from importlib.resources import files
from typing import Any

from jinja2 import Environment

from pipeline.report import charts
from pipeline.report.summary import JobSummary
from pipeline.report.terminal import reused_share

FIGURES: dict[str, Callable[[dict[str, Any]], str]] = {
    "rows": lambda metrics: f"{metrics['rows']:,}",
    "failed": lambda metrics: f"{metrics['rows_failed']:,}",
    "seconds": lambda metrics: f"{metrics['run_seconds']:,.2f}",
    "tokens/s": lambda metrics: f"{metrics['tokens_per_second']:,.0f}",
    "reused": lambda metrics: f"{reused_share(metrics):.0%}",
    "peak MB": lambda metrics: f"{metrics['peak_memory_bytes'] / 1e6:,.0f}",
}
SCORES: dict[str, Callable[[dict[str, Any]], str]] = {
    "accuracy": lambda metrics: "" if metrics.get("accuracy") is None else f"{metrics['accuracy']:.1%}",
    "macro F1": lambda metrics: "" if metrics.get("macro_f1") is None else f"{metrics['macro_f1']:.3f}",
}
CHARTS = (
    ("Throughput", "Reused prompt tokens count, since they are work that the job had to get done.", charts.throughput),
    ("Time by stage", "Stages overlap, so a bar can be longer than its run.", charts.time_by_stage),
    ("Reuse", "The fewest possible is each distinct prompt token of a window, computed once.", charts.reuse),
)
ACCURACY = ("Accuracy", "Against evaluate.gold. A failed row counts as wrong.", charts.accuracy)
LENGTHS = ("Answer lengths", "The range, the middle half and the median.", charts.answer_lengths)


def overview(jobs: list[JobSummary]) -> tuple[list[str], list[list[str]]]:
    keys = list(dict.fromkeys(key for job in jobs for key in job.settings))
    figures = (SCORES if any("accuracy" in job.metrics for job in jobs) else {}) | FIGURES
    rows = []
    for job in jobs:
        values = [show(job.metrics) if job.metrics else "" for show in figures.values()]
        rows.append([job.name, *(job.settings.get(key, "") for key in keys), str(job.exit_code), *values])
    return ["job", *keys, "exit", *figures], rows


def render_page(title: str, jobs: list[JobSummary]) -> str:
    header, rows = overview(jobs)
    finished = [job for job in jobs if job.metrics]
    shown = list(CHARTS)
    if any("accuracy" in job.metrics for job in finished):
        shown.insert(0, ACCURACY)
    if any(job.answer_lengths for job in finished):
        shown.append(LENGTHS)
    template = Environment(autoescape=True).from_string(files(__package__).joinpath("page.html.j2").read_text("utf-8"))
    return template.render(
        title=title,
        devices=dict.fromkeys(job.metrics["device"] for job in finished),
        header=header,
        rows=rows,
        text_columns=header.index("exit"),
        charts=[(heading, note, draw(finished)) for heading, note, draw in shown if finished],
    )
