"""Keeps the few rows that are most worth reading."""

import heapq
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import pyarrow as pa

from pipeline.report.answers.reader import Sample
from pipeline.report.answers.tally import as_text
from pipeline.tables.columns import python_values

SHOWN_ROWS = 12
SHOWN_CHARACTERS = 300


class Example(NamedTuple):
    sample: Sample
    inputs: dict[str, str]


class Examples:
    """The rows with the lowest `rank`, and among equals the earliest. A row is shown by one of its samples."""

    def __init__(self, rank: Callable[[Sample], float]) -> None:
        self._rank = rank
        self.rows: list[Example] = []

    @property
    def has_room(self) -> bool:
        return len(self.rows) < SHOWN_ROWS

    def add(self, batch: pa.RecordBatch, inputs: list[str], candidates: Iterable[tuple[int, Sample]]) -> None:
        """Each candidate has its place in `batch`."""
        best: dict[int, tuple[float, int, int, Sample]] = {}
        for place, sample in candidates:
            entry = self._rank(sample), sample.row, place, sample
            best[sample.row] = min(best.get(sample.row, entry), entry)
        for _, _, place, sample in heapq.nsmallest(SHOWN_ROWS, best.values()):
            cells = {name: shortened(python_values(batch[name].slice(place, 1))[0]) for name in inputs}
            texts = {name: shortened(getattr(sample, name)) for name in ("answer", "written", "gold", "error")}
            self.rows.append(Example(sample._replace(gold_cell=None, **texts), cells))  # type: ignore[arg-type]
        by_row: dict[int, Example] = {}
        for example in sorted(self.rows, key=lambda example: (self._rank(example.sample), example.sample.row)):
            by_row.setdefault(example.sample.row, example)
        self.rows = list(by_row.values())[:SHOWN_ROWS]


def shortened(cell: Any, limit: int = SHOWN_CHARACTERS) -> str:
    """A cell as text, without its middle if it is long."""
    if isinstance(cell, list) and cell and isinstance(cell[-1], dict) and "content" in cell[-1]:
        cell = cell[-1]["content"]  # a conversation's last message
    if isinstance(cell, dict) and isinstance(cell.get("bytes"), bytes):
        cell = cell.get("path") or cell["bytes"]  # an image or a recording
    text = f"({len(cell):,} bytes)" if isinstance(cell, bytes) else as_text(cell)
    return text if len(text) <= limit else f"{text[: limit // 2]} […] {text[-limit // 2 :]}"
