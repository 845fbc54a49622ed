"""The shared reader of tables whose cells are all strings: CSV, TSV, workbooks and plain text."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import pyarrow as pa

from pipeline.errors import Refusal
from pipeline.inputs.column_names import ColumnNames, strip_name
from pipeline.inputs.data_file import WORKBOOKS, DataFile
from pipeline.inputs.parsing.header import Grid, RawRow
from pipeline.inputs.reader import Chunk, Reader, in_chunks, is_unicode, replace_surrogates


class _ScannedFile(NamedTuple):
    file: DataFile
    rows: int
    places: dict[str, int]  # each column's index in a row
    partition: dict[str, str | None]


class GridReader(Reader):
    """Turns the `Grid` of each file into columns that match across the files."""

    @abstractmethod
    def read_grid(self, file: DataFile) -> Grid:
        """Parse one file. It is called once for each pass."""

    def scan(self, limit: int | None) -> tuple[pa.Schema, int]:
        self._scanned: list[_ScannedFile] = []
        names, total, notes = ColumnNames(), 0, []
        for file in self.files:
            header, rows, note = self.read_grid(file)
            if not header:  # an empty file, such as Spark leaves among its parts
                continue
            # A column with neither a name nor a value is left out.
            unnamed = {index for index, cell in enumerate(header) if not strip_name(cell)}
            count, unused = 0, set() if self.options.header_row == 0 else unnamed
            for _, cells, _ in islice(rows, None if limit is None else limit - total):
                count += 1
                if unused:
                    unused = {index for index in unused if index >= len(cells) or not cells[index].strip()}
            kept = {i: f"column_{i}" if i in unnamed else cell for i, cell in enumerate(header) if i not in unused}
            names.begin_file(file)
            places = dict(zip(names.resolve(kept.values()), kept, strict=True))
            self._scanned.append(_ScannedFile(file, count, places, names.partition(places)))
            if note:
                notes.append(note)
            if (total := total + count) == limit:
                break
        if not self._scanned:
            below = f" from dataset.header_row={self.options.header_row} on" if self.options.header_row else ""
            raise Refusal(f"{self.files[0].shown_path} is empty{below}.")
        if notes:
            self.note = notes[0] if len(notes) == 1 else f"{notes[0]} This holds for {len(notes):,} files."
        columns = (name for scanned in self._scanned for name in (*scanned.places, *scanned.partition))
        return pa.schema(dict.fromkeys(columns, pa.string())), total

    def read(self, schema: pa.Schema, rows: int) -> Iterator[Chunk]:
        for scanned in self._scanned:
            header, below, _ = self.read_grid(scanned.file)
            named = max((index + 1 for index, cell in enumerate(header) if strip_name(cell)), default=len(header))
            checked = (_checked(scanned.file, row, named, len(header)) for row in islice(below, scanned.rows))
            for chunk in in_chunks(checked, lambda row: row[2]):
                cells, errors, _ = zip(*chunk, strict=True)
                stored = list(zip(*cells, strict=True))
                columns: dict[str, Any] = {name: [value] * len(chunk) for name, value in scanned.partition.items()}
                columns |= {name: stored[index] for name, index in scanned.places.items()}
                arrays = [pa.array(columns.get(name) or [None] * len(chunk), pa.string()) for name in schema.names]
                yield Chunk(pa.StructArray.from_arrays(arrays, fields=list(schema)), list(errors), file=scanned.file)


def _checked(file: DataFile, row: RawRow, named: int, width: int) -> tuple[Sequence[str | None], str | None, int]:
    """The row's cells, padded or cut to `width`, with its error and its size. It must have the first `named` cells."""
    number, cells, problem = row
    text, is_sheet = "".join(cells), file.format in WORKBOOKS
    if not is_unicode(text):
        cells, problem = list(map(replace_surrogates, cells)), "has bytes that do not decode; set dataset.encoding"
    if len(cells) != width and not problem and (len(cells) < named or "".join(cells[width:]).strip()):
        problem = f"has {len(cells)} cells where the header has {width}"
        if width == 1 and not is_sheet:
            problem += "; if each line is one cell, set dataset.format=tsv"
    error = problem and f"{'row' if is_sheet else 'line'} {number} of {file.shown_path} {problem}"
    return cells if len(cells) == width else [*cells, *[None] * width][:width], error, len(text)
