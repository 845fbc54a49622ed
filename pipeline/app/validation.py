"""Runs a schema class's own validators on a job's answers. The model is held only to the class's JSON schema."""

import logging
from collections.abc import Iterator
from typing import Any

from pydantic import TypeAdapter, ValidationError

from pipeline.errors import first_line
from pipeline.report.terminal import excerpt
from pipeline.results.folder import ResultFolder
from pipeline.results.rows_so_far import stored_job, table_format, table_prefix


def warn_of_invalid_answers(folder: ResultFolder, adapter: TypeAdapter[Any]) -> None:
    problems = ((row, problem) for row, text in _answers(folder) if (problem := _problem_in(text, adapter)))
    if first := next(problems, None):
        count = 1 + sum(1 for _ in problems)
        logging.getLogger("prefold").warning(
            f"Warning: the schema's class rejects {count:,} of the answers, which fit its JSON schema and have no "
            f"error in the table. The first is in row {first[0]}: {excerpt(first[1])}"
        )


def _answers(folder: ResultFolder) -> Iterator[tuple[int, str]]:
    """The row and the text of each answer that has been parsed."""
    job = stored_job(folder)
    prefix, format = table_prefix(job), table_format(job)
    names = [prefix + name for name in ("row_index", "generated_text", "parsed")]
    first = next(folder.batches(format), None)
    if first and set(names) <= set(first.schema.names):
        for batch in folder.batches(format, names):
            parsed = batch.filter(batch[names[2]].is_valid())
            yield from zip(parsed[names[0]].to_pylist(), parsed[names[1]].to_pylist(), strict=True)


def _problem_in(text: str, adapter: TypeAdapter[Any]) -> str | None:
    try:
        adapter.validate_json(text)
    except ValidationError as error:
        problem = error.errors()[0]
        # The text lacks the start of the JSON if a prefill gave that.
        return (
            None if problem["type"] == "json_invalid" else " ".join([*map(str, problem["loc"]), f"({problem['msg']})"])
        )
    except Exception as error:  # a validator that breaks must not cost the caller the result
        return f"{type(error).__name__}: {first_line(error)}"
    return None
