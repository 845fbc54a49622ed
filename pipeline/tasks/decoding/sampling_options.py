"""Checks that sampling options can be used together, and reads those that a row takes from its own cells."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from typing import Any

from pipeline.core.options import SamplingOptions
from pipeline.errors import Refusal, RowError, suggestion
from pipeline.prompts.chat.formatter import ChatSettings
from pipeline.prompts.columns.names import find_column
from pipeline.prompts.tokenized_prompt import Cells
from pipeline.tables.nulls import is_null, without_nulls
from pipeline.tasks.constraints.schema.loading import Unenforceable, schema_as_text

_CONSTRAINTS = ("json_schema", "json_schema_column", "regex")
_REASONS = {
    "regex": "an answer can follow only one of them. A schema's strings can have a pattern",
    "ignore_eos": "the answer ends when it is complete",
    "stop": "a stop could cut the answer short",
    "stop_column": "a stop could cut the answer short",
}


def conflict(sampling: SamplingOptions, is_speech: bool) -> str | None:
    """Why these options cannot be used together, or None if they can."""
    if sampling.logprobs_mode != "raw" and sampling.logprobs is None:
        return "sampling.logprobs_mode needs sampling.logprobs"
    for name in (*_CONSTRAINTS, "processors", "reasoning", "max_reasoning_tokens"):
        if is_speech and getattr(sampling, name):
            return f"sampling.{name} does not apply to a speech model, which transcribes a recording piece by piece"
    for name in (name for name in _CONSTRAINTS if getattr(sampling, name)):
        for other, reason in _REASONS.items():
            # With two columns, some rows may have a schema and others a stop.
            if other != name and getattr(sampling, other) and (name, other) != ("json_schema_column", "stop_column"):
                return f"sampling.{name} cannot be combined with sampling.{other}: {reason}"
    return None


def chat_conflict(sampling: SamplingOptions, settings: ChatSettings) -> str | None:
    if not settings.tools:
        return None
    for name in ("json_schema", "regex"):
        if getattr(sampling, name):
            return f"sampling.{name} cannot be combined with tools, since an answer that follows it is never a call"
    if settings.tools.forced and settings.continues:
        return "a forced tool call cannot go on from a prefill"
    for name in ("stop", "ignore_eos"):
        if settings.tools.forced and getattr(sampling, name):
            return f"a forced tool call cannot be combined with sampling.{name}: {_REASONS[name]}"
    return None


class RowSampling:
    """Overrides the job's options with a row's cells. A cell is only data, and never names a file or code."""

    def __init__(self, sampling: SamplingOptions, columns: Sequence[str]) -> None:
        self.columns: dict[str, str] = {}  # the column of each setting
        for setting in _READERS:
            if name := getattr(sampling, f"{setting}_column"):
                if (column := find_column(name, columns)) is None:
                    hint = suggestion(name, columns) or f" The columns are: {', '.join(columns)}."
                    raise Refusal(f"sampling.{setting}_column names {name!r}, which is not a column.{hint}")
                self.columns[setting] = column

    def apply(self, sampling: SamplingOptions, cells: Cells) -> SamplingOptions:
        for setting, column in self.columns.items():
            cell = cells.get(column)
            if is_null(cell) or cell == "":
                continue
            read, expected = _READERS[setting]
            try:
                if (value := read(cell)) is not None:
                    sampling = replace(sampling, **{setting: value}, **_NO_COLUMNS)
            except (ValueError, RecursionError, Unenforceable):
                raise RowError(f"{column!r} should be {expected}, but is {cell!r:.60}") from None
        return sampling

    def source_of(self, setting: str, cells: Cells) -> str:
        """The column or the option that gave this row's setting, for an error message."""
        column = self.columns.get(setting)
        return repr(column) if column and cells.get(column) else f"sampling.{setting}"


def _number(cell: Any) -> float | None:
    if isinstance(cell, bool) or not isinstance(cell, str | int | float | Decimal):
        raise ValueError
    return float(str(cell)) if str(cell).strip() else None


def _count(cell: Any) -> float | None:
    number = _number(cell)
    return int(number) if number is not None and number.is_integer() else number


def _stops(cell: Any) -> tuple[Any, ...] | None:
    if isinstance(cell, str) and cell.startswith('["'):  # a CSV file has no lists
        with suppress(ValueError):
            cell = json.loads(cell)
    return tuple(cell if isinstance(cell, list) else [cell]) or None


def _schema(cell: Any) -> str | None:
    if isinstance(cell, str):
        return cell.strip() or None
    return schema_as_text(without_nulls(cell))


_READERS: dict[str, tuple[Callable[[Any], Any], str]] = {
    "max_tokens": (_count, "a whole number from 1 up"),
    "temperature": (_number, "a number from 0 up"),
    "stop": (_stops, "a stop string or a list of them"),
    "json_schema": (_schema, "a JSON schema"),
}
_NO_COLUMNS: dict[str, Any] = {f"{setting}_column": None for setting in _READERS}
