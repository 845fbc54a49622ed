"""Builds the overview table, and the self-contained HTML report with its charts."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from pipeline.quoting import escaped
from pipeline.report import charts
from pipeline.report.answers.examples import shortened
from pipeline.report.findings import Findings, p_text
from pipeline.report.settings import Prompt, prompt_of
from pipeline.report.summary import JobSummary, differing_settings
from pipeline.report.terminal import reused_share

DETAILED_JOBS = 12
FIGURES: dict[str, Callable[[dict[str, Any]], str]] = {
    "rows": lambda metrics: f"{metrics['rows']:,}",
    "failed": lambda metrics: f"{metrics['rows_failed']:,}",
    "seconds": lambda metrics: f"{metrics['run_seconds']:,.2f}",
    "tokens/s": lambda metrics: f"{metrics['tokens_per_second']:,.0f}",
    "reused": lambda metrics: f"{reused_share(metrics):.0%}",
    "peak MB": lambda metrics: f"{metrics['peak_memory_bytes'] / 1e6:,.0f}",
}


def overview(jobs: list[JobSummary]) -> tuple[list[str], list[list[str]]]:
    """The header and rows of the terminal's table. With several folders, the settings are shown only on the page."""
    settings = {} if jobs[0].source else differing_settings(jobs)
    has_scores = any("accuracy" in job.metrics or job.accuracy is not None for job in jobs)
    rows = []
    for place, job in enumerate(jobs):
        start = [job.title if job.source else job.name, *(values[place] or "" for values in settings.values())]
        scores = [_percent(job.accuracy), _decimal(job.metrics.get("macro_f1"))] * has_scores
        rows.append([*start, "" if job.exit_code is None else str(job.exit_code), *scores, *_figures(job)])
    return ["job", *settings, "exit", *["accuracy", "macro F1"] * has_scores, *FIGURES], rows


def render_page(title: str, jobs: list[JobSummary], findings: Findings) -> str:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_shown,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"percent": _percent, "decimal": _decimal, "number": "{:,}".format, "p": p_text}
    environment.filters |= {"shortened": shortened, "coverage_chart": charts.accuracy_by_coverage, "figures": _figures}
    finished = [job for job in jobs if job.metrics]
    answered = [job for job in jobs if job.analysis and job.analysis.samples]
    leaders = {contest.leader.name for contest in findings.contests}
    answered.sort(key=lambda job: (job.name not in leaders, -(job.accuracy or 0)))
    return environment.get_template("page.html.j2").render(
        title=title,
        jobs=jobs,
        findings=findings,
        settings=differing_settings(jobs),
        prompts=list(_prompts([job for job in jobs if job.record])),
        scored=[job for job in answered if job.accuracy is not None],
        detailed=[job for job in answered if _has_answers(job)],
        most_detailed=DETAILED_JOBS,
        devices=dict.fromkeys(job.metrics["device"] for job in finished),
        figures=FIGURES,
        charts=list(_charts(finished)) if finished else [],
    )


def _prompts(jobs: list[JobSummary]) -> Iterator[tuple[str, Prompt]]:
    """The parts of the prompt that all the jobs share, and then the rest, under the names of the jobs that have it."""
    prompts = [prompt_of(job.record) for job in jobs]
    shared = tuple(part for first in prompts[:1] for part in first if all(part in prompt for prompt in prompts))
    if shared:
        yield "Every job" if len(jobs) > 1 else "", shared
    titles = defaultdict[Prompt, list[str]](list)
    for job, prompt in zip(jobs, prompts, strict=True):
        titles[tuple(part for part in prompt if part not in shared)].append(job.title)
    yield from ((", ".join(own), parts) for parts, own in titles.items() if parts)


def _has_answers(job: JobSummary) -> bool:
    """Whether the job has answers or errors to show. Embeddings and scores are not shown."""
    return bool(job.analysis and (job.analysis.reader.columns.answer or job.analysis.failed))


def _shown(value: object) -> object:
    """Jinja escapes markup. This escapes the characters that would reorder the page's text or fail to encode."""
    return escaped(value.replace("\r\n", "\n")) if type(value) is str else value


def _percent(share: float | None) -> str:
    return "" if share is None else f"{share:.1%}"


def _decimal(value: float | None) -> str:
    return "" if value is None else f"{value:.3f}"


def _figures(job: JobSummary) -> list[str]:
    return [show(job.metrics) if job.metrics else "" for show in FIGURES.values()]


def _charts(jobs: list[JobSummary]) -> Iterator[tuple[str, str, str]]:
    """Each chart's heading, note and SVG."""
    svg = charts.metric_bars(jobs, "prompt and generated tokens a second", {"_": "tokens_per_second"})
    yield "Throughput", "Reused prompt tokens count, since they are work that the job had to get done.", svg
    yield "Time by stage", "Stages overlap, so a bar can be longer than its run.", charts.time_by_stage(jobs)
    keys = {"in the prompts": "input_tokens", "computed": "prefill_tokens", "fewest possible": "prefill_tokens_optimal"}
    svg = charts.metric_bars(jobs, "prompt tokens", keys)
    yield "Reuse", "The fewest possible is each distinct prompt token of a window, computed once.", svg
    if any(job.answer_lengths for job in jobs):
        yield "Answer lengths", "The range, the middle half and the median.", charts.answer_lengths(jobs)
