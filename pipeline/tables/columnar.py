"""Parquet, and Arrow in its file and stream forms."""

from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.errors import Refusal, first_line
from pipeline.options import DatasetOptions
from pipeline.tables.files import DataFile
from pipeline.tables.reader import CHUNK_ROWS, Chunk, refuse_repeated_columns


class ColumnarReader:
    def __init__(self, files: list[DataFile], options: DatasetOptions) -> None:
        if options.encoding:
            raise Refusal(f"dataset.encoding applies to text files, and {files[0].name} is {files[0].format}.")
        self._files = files

    def scan(self, limit: int | None) -> tuple[pa.Schema, int]:
        schemas, rows = [], 0
        for file in self._files:
            with _opened(file) as (schema, batches, count):
                rows += sum(map(len, batches)) if count is None else count
            refuse_repeated_columns(file.name, schema.names)
            types = {field.name: _plain(field.type) for field in schema}
            schemas.append(pa.schema(types | {key: pa.string() for key in file.partition if key not in types}))
            if limit is not None and rows >= limit:
                rows = limit
                break
        try:
            return pa.unify_schemas(schemas, promote_options="permissive"), rows
        except pa.ArrowException as error:
            raise Refusal(f"The dataset's files disagree about a column: {first_line(error)}") from None

    def read(self, schema: pa.Schema, rows: int) -> Iterator[Chunk]:
        for file in self._files:
            if not rows:
                return
            with _opened(file) as (_, batches, _):
                for batch in batches:
                    for start in range(0, min(len(batch), rows), CHUNK_ROWS):
                        piece = batch.slice(start, min(CHUNK_ROWS, rows))
                        rows -= len(piece)
                        yield Chunk(_conformed(piece, schema, file), [None] * len(piece))
                    if not rows:
                        return


@contextmanager
def _opened(file: DataFile) -> Iterator[tuple[pa.Schema, Iterator[pa.RecordBatch], int | None]]:
    """The file's schema, its batches and, if the footer has it, its number of rows."""
    with file.open() as stream:
        if file.format == "parquet":
            parquet = pq.ParquetFile(stream, buffer_size=2**20)
            yield parquet.schema_arrow, parquet.iter_batches(CHUNK_ROWS, use_threads=False), parquet.metadata.num_rows
            return
        is_file_form = stream.read(6) == b"ARROW1"
        stream.seek(0)
        reader = pa.ipc.open_file(stream) if is_file_form else pa.ipc.open_stream(stream)
        batches = map(reader.get_batch, range(reader.num_record_batches)) if is_file_form else iter(reader)
        yield reader.schema, batches, None


def cast(values: pa.Array | pa.ChunkedArray, kind: pa.DataType) -> pa.Array | pa.ChunkedArray:
    """Arrow's own cast corrupts a nested field of the null type, such as a `path` that no picture has."""
    if values.type == kind:
        return values
    return pa.array(values.to_pylist(), kind) if _has_null_field(kind) else values.cast(kind)


def _has_null_field(kind: pa.DataType) -> bool:
    types = (kind.field(index).type for index in range(kind.num_fields))
    return any(pa.types.is_null(each) or _has_null_field(each) for each in types)


def _plain(kind: pa.DataType) -> pa.DataType:
    """The same values in a layout that Arrow can sort and join: no views, and no dictionary for each batch."""
    if pa.types.is_dictionary(kind):
        return _plain(kind.value_type)
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_plain(field.type)) for field in kind])
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        item = kind.value_field.with_type(_plain(kind.value_type))
        return pa.list_(item) if pa.types.is_list(kind) else pa.large_list(item)
    if pa.types.is_string_view(kind):
        return pa.large_string()
    return pa.large_binary() if pa.types.is_binary_view(kind) else kind


def _conformed(batch: pa.RecordBatch, schema: pa.Schema, file: DataFile) -> pa.StructArray:
    def column(field: pa.Field) -> pa.Array:
        if field.name not in batch.schema.names:
            value = file.partition.get(field.name)
            return pa.nulls(len(batch), field.type) if value is None else pa.repeat(value, len(batch)).cast(field.type)
        values = batch[field.name]
        if pa.types.is_dictionary(values.type):
            return values.dictionary.cast(field.type).take(values.indices)
        return cast(values, field.type)

    return pa.StructArray.from_arrays([column(field) for field in schema], fields=list(schema))
