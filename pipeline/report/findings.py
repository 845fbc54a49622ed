"""The report's conclusions in sentences: the verdict on accuracy, and the warnings."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pipeline.report.answers.analysis import Analysis
from pipeline.report.answers.comparison import SIGNIFICANCE, Margin, compare
from pipeline.report.answers.examples import shortened
from pipeline.report.answers.warnings import warnings_about
from pipeline.report.summary import JobSummary

NAMED_JOBS = 3
# With other values of these options, the same file has other rows.
READ_AS = ("sheet", "header_row", "delimiter", "quoted")


class Contest(NamedTuple):
    """Jobs that ran on one dataset with one column of right answers, so that their rows can be paired."""

    jobs: list[JobSummary]
    leader: JobSummary
    margins: list[Margin]


class Findings:
    def __init__(self, jobs: Sequence[JobSummary]) -> None:
        self.contests = list(_contests(jobs))
        self.verdict = [sentence for contest in self.contests for sentence in _verdict(contest, len(self.contests) > 1)]
        if len(self.contests) > 1:
            self.verdict.append(
                f"The jobs ran on {len(self.contests)} different datasets or columns of right answers. "
                "Accuracies on different rows do not say which job is better, so those are not compared."
            )
        readers = [job.analysis.reader for job in jobs if job.analysis]
        if any(reader.columns.answer for reader in readers) and not any(reader.evaluate["gold"] for reader in readers):
            self.verdict.append("There is no accuracy, since no job names its right answers with evaluate.gold.")

        by_warning = defaultdict[str, list[JobSummary]](list)
        for job in jobs:
            for warning in _warnings(job):
                by_warning[warning].append(job)
        self.warnings = [
            f"{_named(own)}: {warning}" if len(jobs) > 1 else warning[0].upper() + warning[1:]
            for warning, own in by_warning.items()
        ]


def p_text(p: float) -> str:
    return "p < 0.001" if p < 0.001 else f"p = {p:.3f}" if p < 2 * SIGNIFICANCE else f"p = {p:.2f}"


def _contests(jobs: Sequence[JobSummary]) -> Iterator[Contest]:
    groups = defaultdict[tuple[object, ...], list[tuple[JobSummary, Analysis]]](list)
    for job in jobs:
        if job.analysis and job.analysis.judged:
            gold = job.analysis.reader.evaluate["gold"].strip().casefold()
            read_as = map(job.record["config"]["dataset"].get, READ_AS)
            groups[job.record["identity"]["dataset content"], *read_as, gold].append((job, job.analysis))
    for group in groups.values():
        leader, margins = compare([analysis.row_scores for _, analysis in group])
        yield Contest([job for job, _ in group], group[leader][0], margins)


def _verdict(contest: Contest, has_others: bool) -> Iterator[str]:
    jobs, leader, margins = contest
    assert leader.analysis
    analysis = leader.analysis
    low, high = analysis.interval(analysis.right, analysis.judged)
    rows = analysis.rows_judged
    score = f"{analysis.accuracy:.1%} on {rows:,} rows (95% interval {low:.1%} to {high:.1%})"
    if baseline := analysis.baseline:
        score += f"; always answering {shortened(baseline[0], 60)!r} gives {baseline[1]:.1%}"
    if not margins:
        yield f"{_named(jobs)} has an accuracy of {score}." if has_others else f"The accuracy is {score}."
        return
    if all(margin.rows and not margin.better and not margin.worse for margin in margins):
        yield f"{_named(jobs)} are right on the same rows. The accuracy is {score}."
    else:
        close = margins[0]
        yield f"{_named([leader])} {'leads' if close.lead > 0 else 'shares the lead'}, with {score}."
        yield _margin(close, jobs[close.other], len(jobs))
        if level := [jobs[margin.other] for margin in margins[1:] if not margin.is_real]:
            yield f"Nor is it clearly ahead of {_named(level, 'job')}."
    if len({job.analysis.rows for job in jobs if job.analysis}) > 1 or any(margin.rows != rows for margin in margins):
        yield "These jobs have not all answered the same rows, so each pair is compared on the rows that both have."


def _margin(margin: Margin, other: JobSummary, jobs: int) -> str:
    name = _named([other], "job")
    if not margin.rows:
        return f"It has no row in common with {name}, so the two cannot be compared."
    allowing = f", allowing for picking the best of {jobs}" if jobs > 2 else ""
    evidence = (
        f"it does better on {margin.better:,} of {margin.rows:,} rows and worse on {margin.worse:,} "
        f"({p_text(margin.p)}{allowing})"
    )
    if margin.lead <= 0:
        return f"It is not ahead of {name}: {evidence}."
    outcome = "is unlikely to be chance" if margin.is_real else "could be chance"
    return f"Its lead of {100 * margin.lead:.1f} points over {name} {outcome}: {evidence}."


def _warnings(job: JobSummary) -> Iterator[str]:
    if job.problem:
        yield f"its answers cannot be read. {job.problem}"
    elif not job.analysis:
        yield f"it has no results, and ended with exit code {job.exit_code}."
    else:
        if not job.metrics:
            done = f"{job.analysis.rows:,} of {job.record['rows_total']:,} rows"
            yield f"it is not finished. The figures are of the {done} that are done."
        yield from warnings_about(job.analysis)


def _named(jobs: Sequence[JobSummary], noun: str = "Job") -> str:
    names = [job.title if job.settings else f"'{job.title}'" for job in jobs[:NAMED_JOBS]]
    if len(jobs) == 1:
        return f"{noun} {names[0]}"
    names += [f"{len(jobs) - NAMED_JOBS} more"] * (len(jobs) > NAMED_JOBS)
    return f"{noun}s {', '.join(names[:-1])} and {names[-1]}"
