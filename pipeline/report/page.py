"""Builds a sweep's overview table, and the self-contained HTML report with its charts."""

from collections.abc import Callable, Iterator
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
    template = Environment(autoescape=True).from_string(files(__package__).joinpath("page.html.j2").read_text("utf-8"))
    return template.render(
        title=title,
        devices=dict.fromkeys(job.metrics["device"] for job in finished),
        header=header,
        rows=rows,
        text_columns=header.index("exit"),
        charts=_charts(finished) if finished else (),
    )


def _charts(jobs: list[JobSummary]) -> Iterator[tuple[str, str, str]]:
    """Each chart's heading, note and SVG."""
    if any("accuracy" in job.metrics for job in jobs):
        svg = charts.metric_bars(jobs, "from 0 to 1", {"accuracy": "accuracy", "macro F1": "macro_f1"}, "{:.3f}")
        yield "Accuracy", "Against evaluate.gold. A failed row counts as wrong.", svg
    svg = charts.metric_bars(jobs, "prompt and generated tokens a second", {"_": "tokens_per_second"})
    yield "Throughput", "Reused prompt tokens count, since they are work that the job had to get done.", svg
    yield "Time by stage", "Stages overlap, so a bar can be longer than its run.", charts.time_by_stage(jobs)
    keys = {"in the prompts": "input_tokens", "computed": "prefill_tokens", "fewest possible": "prefill_tokens_optimal"}
    svg = charts.metric_bars(jobs, "prompt tokens", keys)
    yield "Reuse", "The fewest possible is each distinct prompt token of a window, computed once.", svg
    if any(job.answer_lengths for job in jobs):
        yield "Answer lengths", "The range, the middle half and the median.", charts.answer_lengths(jobs)
