"""The columns that flow between stages, and how they become a result table."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from pipeline.core.options import OutputOptions
from pipeline.errors import BrokenRun, Refusal, suggestion

_SCRATCH = {b"prefold": b"scratch"}
# The added columns that come first in a result, in this order.
_LEADING = {"row_index": 0, "sample_index": 1, "generated_text": 2, "choice": 2, "finish_reason": 3, "error": 4}
_BOOKKEEPING = ("row_index", "sample_index", "error")


def scratch_field(name: str, kind: pa.DataType) -> pa.Field:
    """A column for later stages that is left out of the result."""
    return pa.field(name, kind, metadata=_SCRATCH)


def input_fields(dataset_schema: pa.Schema) -> list[pa.Field]:
    """The columns that carry an input row: its cells, and its original JSON if it has that.

    The cells are one struct, so that their names never clash with ours.
    """
    return [scratch_field("row", pa.struct(dataset_schema)), scratch_field("row_json", pa.large_string())]


def with_columns(batch: pa.RecordBatch, fields: Iterable[pa.Field], values: Mapping[str, Any]) -> pa.RecordBatch:
    """Append `fields`. Any other entry of `values` replaces the column of its name."""
    schema = pa.schema([*batch.schema, *fields])
    if missing := [name for name in schema.names[batch.num_columns :] if name not in values]:
        raise BrokenRun(f"A stage gave no values for {missing[0]!r}, which it adds.")
    types = zip(schema.names, schema.types, strict=True)
    columns = [pa.array(values[name], kind) if name in values else batch[name] for name, kind in types]
    return pa.RecordBatch.from_arrays(columns, schema=schema)


def cell_names(stage_schema: pa.Schema) -> list[str]:
    """What a template or a function may ask for: the input's columns, and those that earlier stages have added."""
    return list(dict.fromkeys([*(field.name for field in stage_schema.field("row").type), *added_names(stage_schema)]))


def cells(batch: pa.RecordBatch, names: Sequence[str]) -> list[dict[str, Any]]:
    """The named cells of each row, as Python values. An added column hides an input column of its name."""
    if not names:
        return [{} for _ in range(len(batch))]
    added = set(added_names(batch.schema)).intersection(names)
    rows = chunk_cells(batch["row"], batch["row_json"].to_pylist(), [name for name in names if name not in added])
    for name in added:
        for row, value in zip(rows, python_values(batch[name]), strict=True):
            row[name] = value
    return rows


def added_names(stage_schema: pa.Schema) -> list[str]:
    """The columns that stages have added for the result."""
    return [field.name for field in stage_schema if field.metadata != _SCRATCH and field.name not in _BOOKKEEPING]


def chunk_cells(rows: pa.StructArray, originals: list[str | None] | None, names: Sequence[str]) -> list[dict[str, Any]]:
    """The named cells of dataset rows, as Python values. Rows that have their original JSON give all of that."""
    if originals and any(originals):
        return [json.loads(text or "{}") for text in originals]
    columns = {name: python_values(rows.field(name)) for name in names}
    return [{name: column[index] for name, column in columns.items()} for index in range(len(rows))]


def python_values(column: pa.Array) -> list[Any]:
    try:
        return list(column.to_pylist(maps_as_pydicts="lossy"))
    except (ValueError, OverflowError):  # a date that Python cannot hold, or bytes that claim to be text
        if len(column) == 1:
            return [None]
        return [value for index in range(len(column)) for value in python_values(column.slice(index, 1))]


def _parquet_can_store(field: pa.Field) -> bool:
    try:
        pq.ParquetWriter(pa.BufferOutputStream(), pa.schema([field])).close()
    except pa.ArrowException:
        return False
    return True


class AnswerColumn:
    """A column that a stage has added, or a field inside one such as `parsed.total`, named by an option."""

    def __init__(self, path: str, stage_schema: pa.Schema, option: str) -> None:
        self.path, (self.name, *self._fields) = path, path.split(".")
        names, kind = added_names(stage_schema), pa.struct(stage_schema)
        for name in (self.name, *self._fields):
            if name not in names:
                known = f"{suggestion(name, names)} There are: {', '.join(names)}." if names else ""
                raise Refusal(f"{option} is {path}, and the answers have no {name!r}.{known}")
            kind = kind.field(name).type
            names = [field.name for field in kind] if pa.types.is_struct(kind) else []
        self.type = kind

    def of(self, batch: pa.RecordBatch) -> list[Any]:
        column = batch[self.name]
        return python_values(pc.struct_field(column, self._fields) if self._fields else column)


class ResultLayout:
    """The result's schema: the kept input columns, then the added ones under their prefix."""

    def __init__(self, stage_schema: pa.Schema, options: OutputOptions, samples: int) -> None:
        self.samples = samples  # for each input row
        inputs = pa.schema(list(stage_schema.field("row").type))
        self.kept = inputs.names if options.keep is None else list(dict.fromkeys(options.keep))
        for name in self.kept:
            if name not in inputs.names:
                advice = f" Write a list as [{name}]." if "," in name else suggestion(name, inputs.names)
                raise Refusal(f"output.keep names {name!r}, which is not a column.{advice}")

        added = [field for field in stage_schema if field.metadata != _SCRATCH]
        added.sort(key=lambda field: _LEADING.get(field.name, len(_LEADING)))
        self.format, self.prefix = options.table_format, options.prefix or ""
        self.answer_schema = pa.schema(added)
        added = [field.with_name(self.prefix + field.name) for field in added]
        self.answer_names = [field.name for field in added]
        taken = {field.name.casefold() for field in added}
        if len(taken) < len(added):
            raise Refusal("Two nodes add columns whose names differ only in case, which DuckDB cannot tell apart.")
        for name in self.kept:
            if name.casefold() in taken:  # DuckDB ignores case
                raise Refusal(
                    f"The input has a column {name!r}, and so would the result. "
                    f"Set output.prefix={self.prefix}model_, or leave the column out with output.keep."
                )
            if self.format == "parquet" and not _parquet_can_store(inputs.field(name)):
                raise Refusal(
                    f"Parquet cannot store the column {name!r}, of type {inputs.field(name).type}. "
                    "Leave it out with output.keep, or set output.format=arrow."
                )
        self.schema = pa.schema([*map(inputs.field, self.kept), *added])

    def arrange(self, rows: pa.ChunkedArray, answers: pa.Table) -> pa.Table:
        inputs = pa.Table.from_struct_array(rows).select(self.kept)
        return pa.Table.from_arrays([*inputs.columns, *answers.columns], schema=self.schema)

    def answers_in(self, part: pa.Table) -> pa.Table:
        """The answers that `arrange` was given, from the `answer_names` columns of a stored part."""
        return self.conformed(self._without_prefix(part))

    def has_all_rows(self, row_indexes: pa.ChunkedArray, rows: int) -> bool:
        """Whether a part with this `row_index` column holds that many input rows."""
        return len(row_indexes) == rows * self.samples

    def _without_prefix(self, part: pa.Table) -> pa.Table:
        return part.rename_columns([name.removeprefix(self.prefix) for name in part.schema.names])

    def conformed(self, answers: pa.Table) -> pa.Table:
        """An earlier run's answers in this job's columns. A column that they lack is null."""
        columns = [
            answers[name].cast(kind) if name in answers.schema.names else pa.nulls(len(answers), kind)
            for name, kind in zip(self.answer_schema.names, self.answer_schema.types, strict=True)
        ]
        return pa.Table.from_arrays(columns, schema=self.answer_schema)
