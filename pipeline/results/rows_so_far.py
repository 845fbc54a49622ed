"""Reads the finished rows of a result folder, from its parts and its journal. It takes no lock and writes nothing."""

import logging
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.core.options import OutputOptions
from pipeline.errors import BrokenRun, Refusal
from pipeline.results.folder import UPDATE_JOURNAL, ResultFolder
from pipeline.results.journal import INPUT_PREFIX, Journal, last_answers
from pipeline.tables.pieces import NESTED, unnested


def stored_job(folder: ResultFolder) -> dict[str, Any]:
    """The content of the folder's job.json."""
    if "identity" in (job := folder.read_json("job.json") or {}):
        return job
    if folder.exists("sweep.json"):
        raise Refusal(f"{folder.url} is a sweep. Give one of its jobs, such as {folder.url}/0.")
    raise Refusal(f"{folder.url} is not a result folder: it has no job.json. Give the job's output.path.")


def table_format(job: dict[str, Any]) -> str:
    return OutputOptions(format=job["config"]["output"]["format"]).table_format


def table_prefix(job: dict[str, Any]) -> str:
    """The prefix of the columns that the job adds."""
    return job["config"]["output"]["prefix"] or ""


def is_updating(folder: ResultFolder) -> bool:
    """Whether an update is running, or was stopped. A finished one may have left its journal, as `spare_bytes`."""
    size = sum(folder.numbered(UPDATE_JOURNAL).values())
    return size > 0 and size != (folder.read_json("job.json") or {}).get("spare_bytes")


def rows_so_far(folder: ResultFolder) -> Iterator[pa.Table]:
    """Tables of one schema, a part at a time, with the rows in input order. There is none if no row has finished."""
    job = stored_job(folder)
    if is_updating(folder):
        logging.getLogger("prefold").warning(
            f"Note: an update of {folder.url} has not finished, so these may be the rows from before it."
        )
    if job["status"] == "complete":
        return _parts(folder, job)
    # The journal is read first. A row leaves it only once it is in a part, so a running job cannot hide one from both.
    journal = _journal(folder, job)
    return _merged(_parts(folder, job), journal, table_prefix(job))


def _parts(folder: ResultFolder, job: dict[str, Any]) -> Iterator[pa.Table]:
    format = table_format(job)
    sizes = folder.numbered(f"data.{format}")
    if job["status"] == "complete" and sum(sizes.values()) != job["data_bytes"]:
        raise BrokenRun(
            f"A part of {folder.url} is missing or has been changed. Run its job again to repair the table."
        )
    for number in sizes:
        part = folder.read_part(number, format, None)
        if stored_job(folder).get("generation") != job.get("generation"):
            raise BrokenRun(f"An update replaced the table of {folder.url} while it was being read. Read it again.")
        if not part:
            raise folder.damaged_part(number, format)
        yield part[1]


def _journal(folder: ResultFolder, job: dict[str, Any]) -> pa.Table | None:
    """The last answers of the rows that have all their samples, in order and under the result's column names."""
    frames = list(Journal(folder, job["fingerprint"]).recover())
    if not frames:
        return None
    table = pa.concat_tables(frames, promote_options="permissive")
    samples = max(job["config"]["sampling"]["n"], pc.max(table["sample_index"]).as_py() + 1)
    table = last_answers(table, samples)

    prefix, first_samples = table_prefix(job), np.arange(len(table)) // samples * samples
    inputs = [name for name in table.column_names if name.startswith(INPUT_PREFIX)]
    may_keep_none = job["config"]["output"]["keep"] == [] or NESTED in table.column_names
    if not may_keep_none and not (inputs and set(inputs) <= set(frames[0].column_names)):
        logging.getLogger("prefold").warning(
            "Note: some rows are in the journal of an earlier Prefold, which does not hold the input's cells. "
            f"Their {prefix}row_index is their place in the dataset."
        )
    columns = {name.removeprefix(INPUT_PREFIX): table[name].take(first_samples) for name in inputs}
    columns |= {prefix + name: table[name] for name in table.column_names if name not in inputs}
    return unnested(pa.table(columns), prefix)


def _merged(parts: Iterator[pa.Table], journal: pa.Table | None, prefix: str) -> Iterator[pa.Table]:
    index, schema = f"{prefix}row_index", None
    for part in parts:
        schema = schema or _with_new_columns(part.schema, journal)
        part = _conformed(part, schema)
        if journal and part:
            is_due = pc.less_equal(journal[index], part[index][-1])
            due, journal = journal.filter(is_due), journal.filter(pc.invert(is_due))
            # A part's row stands, unless it failed there and has been tried again.
            failed = part[index].filter(part[f"{prefix}error"].is_valid())
            due = due.filter(pc.or_(pc.is_in(due[index], failed), pc.invert(pc.is_in(due[index], part[index]))))
            if due:
                standing = part.filter(pc.invert(pc.is_in(part[index], due[index])))
                part = pa.concat_tables([standing, _conformed(due, schema)]).sort_by(index)
        yield part
    if journal:
        yield _conformed(journal, schema or journal.schema)


def _with_new_columns(schema: pa.Schema, journal: pa.Table | None) -> pa.Schema:
    """A higher limit may have found more columns than the earlier parts have."""
    new = [field for field in journal.schema if field.name not in schema.names] if journal else []
    return pa.schema([field.with_nullable(True) for field in [*schema, *new]])


def _conformed(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """The table in this schema. A column that it lacks is null."""
    try:
        if extra := set(table.column_names) - set(schema.names):
            raise ValueError(f"only some have {min(extra)}")
        columns = [
            table[field.name].cast(field.type) if field.name in table.column_names else pa.nulls(len(table), field.type)
            for field in schema
        ]
    except (pa.ArrowException, ValueError) as error:
        raise BrokenRun(
            f"The job has not yet given all its rows the same columns ({error}). Try again when it is further on."
        ) from None
    return pa.Table.from_arrays(columns, schema=schema)
