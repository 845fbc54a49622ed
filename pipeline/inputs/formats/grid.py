"""Tables whose cells are all strings: CSV, TSV, workbooks and plain text."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import pyarrow as pa

from pipeline.core.options import DatasetOptions
from pipeline.errors import Refusal
from pipeline.inputs.files import DataFile
from pipeline.inputs.formats.header import Grid, Row
from pipeline.inputs.names import ColumnNames, tidy
from pipeline.inputs.reader import Chunk, in_chunks, is_unicode, mended


class _Shard(NamedTuple):
    file: DataFile
    rows: int
    places: dict[str, int]  # of each column in a row
    partition: dict[str, str | None]
    note: str | None


class GridReader:
    def __init__(
        self, read_grid: Callable[[DataFile, DatasetOptions], Grid], files: list[DataFile], options: DatasetOptions
    ) -> None:
        self._read_grid, self._files, self._options = read_grid, files, options
        self._shards: list[_Shard] = []

    @property
    def note(self) -> str | None:
        """After `scan`, about headers that may be rows of data."""
        notes = [shard.note for shard in self._shards if shard.note]
        if len(notes) > 1:
            return f"{notes[0]} This holds for {len(notes):,} files."
        return notes[0] if notes else None

    def scan(self, limit: int | None) -> tuple[pa.Schema, int]:
        names, total = ColumnNames(), 0
        for file in self._files:
            header, rows, note = self._read_grid(file, self._options)
            if not header:  # as Spark leaves among its parts
                continue
            # A column with neither a name nor a value is only a margin.
            count, unused = 0, {i for i, cell in enumerate(header) if not tidy(cell) and self._options.header_row != 0}
            for _, cells, _ in islice(rows, None if limit is None else limit - total):
                count += 1
                if unused:
                    unused = {index for index in unused if index >= len(cells) or not cells[index].strip()}
            kept = {i: cell if tidy(cell) else f"column_{i}" for i, cell in enumerate(header) if i not in unused}
            names.begin(file)
            places = dict(zip(names.line_up(kept.values()), kept, strict=True))
            self._shards.append(_Shard(file, count, places, names.partition(places), note))
            if (total := total + count) == limit:
                break
        if not self._shards:
            below = f" from dataset.header_row={self._options.header_row} on" if self._options.header_row else ""
            raise Refusal(f"{self._files[0].shown_path} is empty{below}.")
        return pa.schema(
            {name: pa.string() for each in self._shards for name in (*each.places, *each.partition)}
        ), total

    def read(self, schema: pa.Schema, rows: int) -> Iterator[Chunk]:
        for shard in self._shards:
            header, below, _ = self._read_grid(shard.file, self._options)
            named = max((index + 1 for index, cell in enumerate(header) if tidy(cell)), default=len(header))
            checked = (_checked(shard.file, row, named, len(header)) for row in islice(below, shard.rows))
            for chunk in in_chunks(checked, lambda row: row[2]):
                cells, errors, _ = zip(*chunk, strict=True)
                stored = list(zip(*cells, strict=True))
                columns = [
                    stored[shard.places[name]] if name in shard.places else [shard.partition.get(name)] * len(chunk)
                    for name in schema.names
                ]
                arrays = [pa.array(column, pa.string()) for column in columns]
                yield Chunk(pa.StructArray.from_arrays(arrays, fields=list(schema)), list(errors), file=shard.file)


def _checked(file: DataFile, row: Row, named: int, width: int) -> tuple[Sequence[str | None], str | None, int]:
    """Exactly `width` cells, the row's error and its size."""
    number, cells, fault = row
    text, is_sheet = "".join(cells), file.format == "xlsx"
    if not is_unicode(text):
        cells, fault = list(map(mended, cells)), "has bytes that do not decode; set dataset.encoding"
    if len(cells) != width and not fault and (len(cells) < named or "".join(cells[width:]).strip()):
        fault = f"has {len(cells)} cells where the header has {width}"
        if width == 1 and not is_sheet:
            fault += "; if each line is one cell, set dataset.format=tsv"
    error = fault and f"{'row' if is_sheet else 'line'} {number} of {file.shown_path} {fault}"
    return cells if len(cells) == width else [*cells, *[None] * width][:width], error, len(text)
