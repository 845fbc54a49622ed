"""The columns of a text's pieces, and the result table that has a row for each piece."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.core.options import OutputOptions
from pipeline.tables.columns import ResultLayout
from pipeline.tables.repeats import repeated

PIECE_INDEX = pa.field("piece_index", pa.int32())
NUM_PIECES = pa.field("num_pieces", pa.int32())
PIECE_START = pa.field("piece_start", pa.int64())  # in Unicode code points, as Python and DuckDB count
PIECE_END = pa.field("piece_end", pa.int64())
PIECE_TEXT = pa.field("piece_text", pa.large_string())
PIECE_FIELDS = (PIECE_INDEX, NUM_PIECES, PIECE_START, PIECE_END, PIECE_TEXT)
WHOLE_ROW = "piece.whole_row"  # on a text's first piece: all the columns of the row that was split
NESTED = "row's pieces"  # on a row that is about to be written: a list with all the columns of each piece


def piece_cells(column: str, text: str, start: int, end: int, index: int, count: int) -> dict[str, object]:
    """What a template sees of one piece of `text`. The piece stands in for the text of `column`."""
    values = index, count, start, end, (piece := text[start:end])
    return {field.name: value for field, value in zip(PIECE_FIELDS, values, strict=True)} | {column: piece}


def unnested(table: pa.Table, prefix: str = "") -> pa.Table:
    """A row for each of the pieces in `NESTED`, numbered by `sample_index`. A table without them stays as it is."""
    if prefix + NESTED not in table.column_names:
        return table
    lists, rows = table[prefix + NESTED], table.drop_columns(prefix + NESTED)
    counts = pc.list_value_length(lists).to_numpy()
    each = (row for batch in rows.to_batches() for row in (batch[at : at + 1] for at in range(len(batch))))
    copies = [batch for row, count in zip(each, counts.tolist(), strict=True) for _, batch in repeated(row, count)]
    flat, pieces = pa.Table.from_batches(copies, rows.schema), pa.Table.from_struct_array(pc.list_flatten(lists))
    places = pa.array(np.arange(len(flat)) - np.repeat(np.cumsum(counts) - counts, counts), pa.int32())
    flat = flat.set_column(flat.column_names.index(prefix + "sample_index"), prefix + "sample_index", places)
    names = [*flat.column_names, *(prefix + name for name in pieces.column_names)]
    return pa.table([*flat.columns, *pieces.columns], names)


def nested(pieces: pa.Table, fields: Iterable[pa.Field], starts: Iterable[int]) -> pa.Array:
    """For each row, the list of its pieces with these fields. `starts` are the places of the rows' first pieces."""
    fields = list(fields)
    columns = [pieces[field.name].cast(field.type).combine_chunks() for field in fields]
    structs = pa.StructArray.from_arrays(columns, fields=fields)
    return pa.LargeListArray.from_arrays(pa.array([*starts, len(pieces)], pa.int64()), structs)


class PiecesLayout(ResultLayout):
    """The layout of a result with a row for each piece.

    Only the table's parts have that form. In the journal and in an update's store, an input row is still one row, with
    its pieces in `NESTED`, so no other code has to count pieces.
    """

    def __init__(self, stage_schema: pa.Schema, options: OutputOptions, split_column: str) -> None:
        if options.keep is None:  # each piece would repeat the whole text
            names = (field.name for field in stage_schema.field("row").type)
            options = replace(options, keep=tuple(name for name in names if name != split_column))
        pieces = stage_schema.field(NESTED)
        self._piece_fields = list(pieces.type.value_type)
        row_fields = [field for field in stage_schema if field.name != NESTED]
        super().__init__(pa.schema([*row_fields, *self._piece_fields]), options, samples=1)
        own = [field for field in self.answer_schema if field not in self._piece_fields]
        self.answer_schema = pa.schema([*own, pieces])

    def arrange(self, rows: pa.ChunkedArray, answers: pa.Table) -> pa.Table:
        inputs = pa.Table.from_struct_array(rows).select(self.kept)
        names = [*self.kept, *(self.prefix + name for name in answers.column_names)]
        table = unnested(pa.table([*inputs.columns, *answers.columns], names), self.prefix)
        return pa.Table.from_arrays([table[name] for name in self.schema.names], schema=self.schema)

    def answers_in(self, part: pa.Table) -> pa.Table:
        flat = self._without_prefix(part)
        starts = np.flatnonzero(flat["sample_index"].to_numpy() == 0)
        rows = flat.drop_columns([field.name for field in self._piece_fields]).take(starts)
        return self.conformed(rows.append_column(NESTED, nested(flat, self._piece_fields, starts)))

    def has_all_rows(self, row_indexes: pa.ChunkedArray, rows: int) -> bool:
        return len(row_indexes.unique()) == rows
