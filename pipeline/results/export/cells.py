"""Which of a result's columns are exported, and their cells as Python values."""

import base64
import json
import math
from collections.abc import Iterator
from datetime import date, time
from typing import Any

import pyarrow as pa

from pipeline.errors import Refusal, first_line

# By the ending of the name, since a job or a task may put a prefix before it.
TOKEN_IDS = ("generated_tokens", "prompt_token_ids")
TIMINGS = ("queue_seconds", "prefill_seconds", "decode_seconds")


def flattened(table: pa.Table) -> pa.Table:
    """The table without token ids and timings, and with a column such as `parsed.total` for each parsed field."""
    columns: list[tuple[str, pa.ChunkedArray]] = []
    is_added = False  # the input's own columns all come before the first `row_index`
    for name, column in zip(table.column_names, table.columns, strict=True):
        is_added |= name.endswith("row_index")
        is_ids = name.endswith(TOKEN_IDS) and pa.types.is_list(column.type)
        is_timing = name.endswith(TIMINGS) and pa.types.is_float32(column.type)
        if not (is_added and (is_ids or is_timing)):
            columns += _fields(name, column) if is_added and name.endswith("parsed") else [(name, column)]
    names = [name for name, _ in columns]
    if len(set(names)) < len(names):
        raise Refusal(f"Two exported columns would be named {max(names, key=names.count)!r}. Set output.prefix.")
    return pa.table(dict(columns))


def _fields(name: str, column: pa.ChunkedArray) -> Iterator[tuple[str, pa.ChunkedArray]]:
    if not pa.types.is_struct(column.type) or not column.type.num_fields:
        yield name, column
        return
    for field, cells in zip(column.type, column.flatten(), strict=True):
        yield from _fields(f"{name}.{field.name}", cells)


def rows_of(batch: pa.RecordBatch) -> Iterator[tuple[Any, ...]]:
    return zip(*map(_values, batch.column_names, batch.columns), strict=True)


def _values(name: str, column: pa.Array) -> list[Any]:
    if pa.types.is_float32(column.type):  # through its shortest digits, so that 0.1 is not 0.10000000149
        column = column.cast(pa.string()).cast(pa.float64())
    try:
        return list(column.to_pylist())
    except (ValueError, OverflowError) as error:  # such as a date that Python cannot hold
        if pa.types.is_temporal(column.type):
            return list(column.cast(pa.string()).to_pylist())
        raise Refusal(f"The column {name!r} cannot be exported: {first_line(error)}") from None


def as_json(value: Any) -> Any:
    """The value in JSON's own types. Bytes are in base64, and anything else that JSON lacks is text."""
    if isinstance(value, dict):
        return {key: as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, date | time):
        return value.isoformat()
    return value if isinstance(value, str | int | float | None) else str(value)


def as_text(value: Any) -> str:
    value = as_json(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
