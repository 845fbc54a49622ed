"""Reads Parquet, and Arrow in its file and stream forms."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.core.compatibility import HUGGING_FACE_FEATURES
from pipeline.errors import Refusal
from pipeline.inputs.column_names import ColumnNames
from pipeline.inputs.data_file import DataFile
from pipeline.inputs.hugging_face import can_hold_media, features_of, is_media, type_with_names, with_names
from pipeline.inputs.reader import CHUNK_BYTES, CHUNK_ROWS, Chunk, Reader
from pipeline.media.source import COLUMN_KINDS

DAMAGED_METADATA = (
    "Note: the Hugging Face metadata of {} is damaged, so it names no labels or media. Save the file again."
)
WITHOUT_VIEWS = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
_JSON_TYPES = (pa.null(), pa.bool_(), pa.float32(), pa.float64(), pa.string(), pa.large_string())


class _ScannedFile(NamedTuple):
    file: DataFile
    types: dict[str, pa.DataType]  # by the dataset's names: the file's own columns, then the partition's
    partition: dict[str, str | None]
    features: dict[str, Any]  # Hugging Face's, by the same names
    labels: Sequence[str] = ()  # the columns whose class labels become names, as `types` already says


class ColumnarReader(Reader):
    """Gives a column one type across the files, and applies the Hugging Face features in their metadata."""

    def scan(self, limit: int | None) -> tuple[pa.Schema, int]:
        """Find the schema of all the files, so that a trial run with a limit has the types of the whole job."""
        self._scanned: list[_ScannedFile] = []
        names, rows = ColumnNames(), 0
        for file in self.files:
            with _opened(file) as (schema, batches, count):
                if limit is None or rows < limit:
                    rows += sum(map(len, batches)) if count is None else count
            names.begin_file(file)
            stored = names.resolve(schema.names)
            types, partition = dict(zip(stored, map(_plain_type, schema.types), strict=True)), names.partition(stored)
            if (described := features_of(schema)) is None:
                described, self.note = {}, DAMAGED_METADATA.format(file.shown_path)
            features = {new: described[old] for old, new in zip(schema.names, stored, strict=True) if old in described}
            self._scanned.append(_ScannedFile(file, types | dict.fromkeys(partition, pa.string()), partition, features))
        self._apply_features()
        columns = dict.fromkeys(name for scanned in self._scanned for name in scanned.types)
        schema = pa.schema({name: _common_type(name, self._scanned) for name in columns})
        return schema, rows if limit is None else min(rows, limit)

    def read(self, schema: pa.Schema, rows: int) -> Iterator[Chunk]:
        leaves = (kind for kind in _types_in(pa.struct(schema)) if not kind.num_fields or pa.types.is_map(kind))
        suits_json = all(pa.types.is_integer(kind) or kind in _JSON_TYPES for kind in leaves)
        keeps_originals = _widens_to_floats(schema, self._scanned) and suits_json
        for scanned in self._scanned:
            if not rows:
                return
            for batch in _batches(scanned):
                for start in range(0, min(len(batch), rows), CHUNK_ROWS):
                    piece = batch.slice(start, min(CHUNK_ROWS, rows))
                    rows -= len(piece)
                    columns = [_column(piece, field.name, field.type) for field in schema]
                    cells = pa.StructArray.from_arrays(columns, fields=list(schema))
                    for span in _spans(cells, 0, len(cells)):
                        originals = _as_json(piece[span], schema) if keeps_originals else None
                        copied = pa.concat_arrays([cells[span]])  # a slice would keep its whole batch in memory
                        yield Chunk(copied, [None] * len(copied), originals, scanned.file)
                if not rows:
                    return

    def _apply_features(self) -> None:
        """Name class labels and find media columns. A file that lacks a column's feature takes the first file's."""
        first = {name: feature for scanned in reversed(self._scanned) for name, feature in scanned.features.items()}
        files, media = [], []
        for scanned in self._scanned:
            features = first | scanned.features
            types = {name: type_with_names(kind, features.get(name)) for name, kind in scanned.types.items()}
            labels = [name for name in types if types[name] != scanned.types[name]]
            files.append(scanned._replace(types=types, features=features, labels=labels))
            media += [name for name, kind in types.items() if is_media(features.get(name)) and can_hold_media(kind)]
        named = self.options.media or ()
        media = [name for name in dict.fromkeys(media) if name.lower() not in COLUMN_KINDS and name not in named]
        if (media or any(scanned.labels for scanned in files)) and self.behaviour.has(HUGGING_FACE_FEATURES):
            self._scanned, self.media_columns = files, media


def _spans(rows: pa.Array, start: int, end: int) -> Iterator[slice]:
    """Split the rows in halves until each span is within `CHUNK_BYTES`, or is one row."""
    if end - start == 1 or rows[start:end].nbytes <= CHUNK_BYTES:
        yield slice(start, end)
    else:
        yield from _spans(rows, start, (start + end) // 2)
        yield from _spans(rows, (start + end) // 2, end)


def _batch_rows(metadata: pq.FileMetaData) -> int:
    """How many rows fit a chunk, judged by the row group whose rows are largest."""
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    row_bytes: int = max((group.total_byte_size // max(group.num_rows, 1) for group in groups), default=0)
    return min(CHUNK_ROWS, max(CHUNK_BYTES // max(row_bytes, 1), 1))


@contextmanager
def _opened(file: DataFile) -> Iterator[tuple[pa.Schema, Iterator[pa.RecordBatch], int | None]]:
    """The file's schema, its batches and, if the footer has it, its number of rows."""
    with file.open_seekable() as stream:
        if file.format == "parquet":
            parquet = pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
            batches = parquet.iter_batches(_batch_rows(parquet.metadata), use_threads=False)
            yield parquet.schema_arrow, batches, parquet.metadata.num_rows
            return
        is_file_form = stream.read(6) == b"ARROW1"
        stream.seek(0)
        reader = pa.ipc.open_file(stream) if is_file_form else pa.ipc.open_stream(stream)
        batches = map(reader.get_batch, range(reader.num_record_batches)) if is_file_form else iter(reader)
        yield reader.schema, batches, None


def _batches(scanned: _ScannedFile) -> Iterator[pa.RecordBatch]:
    with _opened(scanned.file) as (_, batches, _):
        for batch in batches:
            added = [pa.repeat(pa.scalar(value, pa.string()), len(batch)) for value in scanned.partition.values()]
            columns = dict(zip(scanned.types, [*batch.columns, *added], strict=True))
            for name in scanned.labels:
                cells = [with_names(cell, scanned.features[name]) for cell in columns[name].to_pylist()]
                columns[name] = pa.array(cells, scanned.types[name])
            yield pa.record_batch(columns)


def _common_type(name: str, files: list[_ScannedFile]) -> pa.DataType:
    """One type for a column in all the files: a wider type if every value fits it, and otherwise text."""
    files = [scanned for scanned in files if scanned.types.get(name, pa.null()) != pa.null()]
    kinds = {scanned.types[name]: scanned.file for scanned in files}
    if len(kinds) < 2:
        return next(iter(kinds), pa.null())
    candidates = [] if any(map(pa.types.is_nested, kinds)) else [pa.string()]
    with suppress(pa.ArrowException):
        wider = pa.unify_schemas([pa.schema({name: kind}) for kind in kinds], promote_options="permissive").types[0]
        if not (pa.types.is_floating(wider) and any(map(pa.types.is_decimal, kinds))):  # Arrow would round silently
            prefers_text = pa.types.is_binary(wider) and pa.string() in kinds
            candidates.insert(1 if prefers_text else 0, wider)
    for kind in candidates:
        if all(scanned.types[name] == kind or _fits(scanned, name, kind) for scanned in files):
            return kind
    found = " and ".join(f"{kind} in {file.shown_path}" for kind, file in list(kinds.items())[:4])
    raise Refusal(f"The column {name!r} is {found}, and no one type holds all its values. Run the files apart.")


def _fits(scanned: _ScannedFile, name: str, kind: pa.DataType) -> bool:
    for batch in _batches(scanned):
        try:
            _column(batch, name, kind)
        except (pa.ArrowException, OverflowError):
            return False
    return True


def _widens_to_floats(schema: pa.Schema, files: list[_ScannedFile]) -> bool:
    """Whether some file's 7 may become 7.0, which a prompt should not show."""
    floats = {field.name: field.type for field in schema if any(map(pa.types.is_floating, _types_in(field.type)))}
    return any(file.types.get(name) not in (None, pa.null(), kind) for name, kind in floats.items() for file in files)


def _as_json(batch: pa.RecordBatch, schema: pa.Schema) -> list[str | None]:
    absent = dict.fromkeys(schema.names)
    return [json.dumps(absent | row, default=str) for row in batch.to_pylist()]


def _types_in(kind: pa.DataType) -> list[pa.DataType]:
    """The type itself, and those of its fields or items at every depth."""
    return [kind, *(inner for index in range(kind.num_fields) for inner in _types_in(kind.field(index).type))]


def cast(values: pa.Array | pa.ChunkedArray, kind: pa.DataType) -> pa.Array | pa.ChunkedArray:
    """Cast a column. Arrow's own cast corrupts a nested field of the null type, such as a `path` that no image has."""
    if values.type == kind:
        return values
    return pa.array(values.to_pylist(), kind) if pa.null() in _types_in(kind)[1:] else values.cast(kind)


def _plain_type(kind: pa.DataType) -> pa.DataType:
    """The type without views and dictionaries, in which Arrow can sort and join batches."""
    if pa.types.is_dictionary(kind):
        return _plain_type(kind.value_type)
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_plain_type(field.type)) for field in kind])
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        item = kind.value_field.with_type(_plain_type(kind.value_type))
        return pa.list_(item) if pa.types.is_list(kind) else pa.large_list(item)
    if pa.types.is_fixed_size_list(kind):
        return pa.list_(kind.value_field.with_type(_plain_type(kind.value_type)), kind.list_size)
    if pa.types.is_map(kind):
        return pa.map_(_plain_type(kind.key_type), _plain_type(kind.item_type))
    return next((plain for view, plain in WITHOUT_VIEWS.items() if kind == view), kind)


def _column(batch: pa.RecordBatch, name: str, kind: pa.DataType) -> pa.Array:
    if name not in batch.schema.names or batch[name].type == pa.null():
        return pa.nulls(len(batch), kind)
    values = batch[name]
    if pa.types.is_dictionary(values.type):
        return values.dictionary.cast(kind).take(values.indices)
    return cast(values, kind)
