"""The signs that a job's answers should not be trusted."""

import logging
from collections.abc import Iterator
from typing import Any

from pipeline.quoting import python_command
from pipeline.report.answers.analysis import Analysis
from pipeline.report.answers.examples import shortened
from pipeline.report.answers.reader import AnswerReader
from pipeline.report.answers.tally import NO_ANSWER, Tally
from pipeline.results.folder import ResultFolder
from pipeline.results.rows_so_far import stored_job

MIN_ROWS = 10  # fewer may well all have one label
MANY = 0.05  # of the answers
NEARLY_ALL = 0.95
TOO_RARE = 3  # times rarer than among the right answers


def warnings_about(analysis: Analysis) -> Iterator[str]:
    """Sentences about the job, without its name."""
    unit, columns = "rows" if analysis.samples == analysis.rows else "samples", analysis.reader.columns

    def part(count: int) -> str:
        return f"{count:,} of {analysis.samples:,} {unit}"

    if analysis.rows >= MIN_ROWS and columns.answer:
        gold = Tally() if analysis.reader.has_choices_by_row else analysis.gold
        if warning := _one_answer(analysis.given, gold, unit):
            yield warning
        for name, tally in analysis.steps.items():
            if warning := _one_answer(tally, Tally(), unit):
                yield f"in {name}, {warning}"
    if (baseline := analysis.baseline) and (accuracy := analysis.accuracy) is not None and baseline[1] < 1:
        always = f"always answering {shortened(baseline[0], 60)!r} ({baseline[1]:.1%})"
        if accuracy <= baseline[1]:
            yield f"the accuracy, {accuracy:.1%}, is no better than {always}."
        elif analysis.interval(analysis.right, analysis.judged)[0] <= baseline[1]:
            yield f"the accuracy, {accuracy:.1%}, is not clearly better than {always}."

    many = max(MANY * analysis.samples, 1)
    if analysis.failed >= many:
        yield f"{part(analysis.failed)} failed. The first: {shortened(analysis.failures.rows[0].sample.error, 160)}"
    if analysis.cut >= many and not analysis.reader.has_fixed_length:
        yield f"{part(analysis.cut)} were cut off by sampling.max_tokens or the model's context."
    if analysis.truncated >= many:
        yield f"{part(analysis.truncated)} had their prompt truncated."
    if columns.answer and (empty := analysis.given.empty) >= many:
        cause = "no match for evaluate.pattern" if analysis.reader.evaluate.get("pattern") else "an empty answer"
        yield f"{part(empty)} have {cause}."
    if analysis.reader.evaluate["gold"] and analysis.samples and not analysis.judged:
        yield "no row has a right answer, so there is no accuracy."


def warn_of_one_label(folder: ResultFolder) -> None:
    """Warn at the end of a job if nearly every row got the same label."""
    job = stored_job(folder)
    has_labels = job["config"]["evaluate"]["gold"] or any(key.startswith("classify.choices") for key in job["identity"])
    if has_labels and job["rows_total"] >= MIN_ROWS and (warning := _one_label(folder, job)):
        command = python_command("pipeline.report", folder.url)
        logging.getLogger("prefold").warning(f"Warning: {warning} Try another prompt or model. For more: {command}")


def _one_label(folder: ResultFolder, job: dict[str, Any]) -> str | None:
    """The warning, if one is due. It stops reading once the answers are too varied for one."""
    reader, given, gold = AnswerReader(folder, job), Tally(), Tally()
    rows = samples = 0
    for batch in reader.batches():
        for sample in reader.samples(batch):
            if not sample.error:
                given.add(sample.answer)
            if reader.knows_gold(sample):
                gold.add(sample.gold)
        rows, samples = rows + reader.added(batch, "sample_index").count(0), samples + len(batch)
        others = given.total - max(given.counts.values(), default=0)
        if others * TOO_RARE * rows > job["rows_total"] * samples:
            return None
    return _one_answer(given, gold, "rows" if samples == rows else "samples")


def _one_answer(given: Tally, gold: Tally, unit: str) -> str | None:
    """A warning if nearly all rows got one answer, unless the gold answers show that they should."""
    if given.total < MIN_ROWS:
        return None
    key, count = given.counts.most_common(1)[0]
    if key == NO_ANSWER:
        return None
    takes = f"all {count:,}" if count == given.total else f"{count:,} of {given.total:,}"
    warning = f"one answer, {shortened(given.name(key), 60)!r}, was given to {takes} {unit}"
    if not (known := gold.total - gold.empty):
        return f"{warning}." if count >= NEARLY_ALL * given.total else None
    due = gold.counts[key] / known
    return (
        f"{warning}, though it is the right answer for {due:.0%}."
        if (1 - count / given.total) * TOO_RARE < 1 - due
        else None
    )
