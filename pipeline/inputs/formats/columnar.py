"""Parquet, and Arrow in its file and stream forms."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.core.compatibility import HUGGING_FACE_FEATURES, Behaviour
from pipeline.core.options import DatasetOptions
from pipeline.errors import Refusal
from pipeline.inputs.features import can_hold_media, features_of, is_media, type_with_names, with_names
from pipeline.inputs.files import DataFile
from pipeline.inputs.names import ColumnNames
from pipeline.inputs.reader import CHUNK_BYTES, CHUNK_ROWS, Chunk
from pipeline.media.source import COLUMN_KINDS

_JSON_TYPES = (pa.null(), pa.bool_(), pa.float32(), pa.float64(), pa.string(), pa.large_string())


class _Shard(NamedTuple):
    file: DataFile
    types: dict[str, pa.DataType]  # by the dataset's names: the file's own columns, then the partition's
    partition: dict[str, str | None]
    features: dict[str, Any]  # Hugging Face's, by the same names
    labels: Sequence[str] = ()  # the columns whose class labels become names, as `types` already says


class ColumnarReader:
    def __init__(self, files: list[DataFile], options: DatasetOptions, behaviour: Behaviour) -> None:
        self._files, self._options, self._behaviour = files, options, behaviour
        self._shards: list[_Shard] = []
        # Set by `scan`.
        self.media_columns: list[str] = []  # those that only their features show to be media
        self.note: str | None = None

    def scan(self, limit: int | None) -> tuple[pa.Schema, int]:
        """The schema is that of all the files, so that a trial with a limit has the types of the whole job."""
        names, rows = ColumnNames(), 0
        for file in self._files:
            with _opened(file) as (schema, batches, count):
                if limit is None or rows < limit:
                    rows += sum(map(len, batches)) if count is None else count
            names.begin(file)
            stored = names.line_up(schema.names)
            types, partition = dict(zip(stored, map(_plain, schema.types), strict=True)), names.partition(stored)
            described = self._features(file, schema)
            features = {new: described[old] for old, new in zip(schema.names, stored, strict=True) if old in described}
            self._shards.append(_Shard(file, types | dict.fromkeys(partition, pa.string()), partition, features))
        self._apply_features()
        columns = dict.fromkeys(name for shard in self._shards for name in shard.types)
        schema = pa.schema({name: _common_type(name, self._shards) for name in columns})
        return schema, rows if limit is None else min(rows, limit)

    def read(self, schema: pa.Schema, rows: int) -> Iterator[Chunk]:
        keeps_originals = _widens_to_floats(schema, self._shards) and all(map(_suits_json, _leaves(pa.struct(schema))))
        for shard in self._shards:
            if not rows:
                return
            for batch in _batches(shard):
                for start in range(0, min(len(batch), rows), CHUNK_ROWS):
                    piece = batch.slice(start, min(CHUNK_ROWS, rows))
                    rows -= len(piece)
                    columns = [_column(piece, field.name, field.type) for field in schema]
                    cells = pa.StructArray.from_arrays(columns, fields=list(schema))
                    for span in _spans(cells, 0, len(cells)):
                        originals = _as_json(piece[span], schema) if keeps_originals else None
                        copied = pa.concat_arrays([cells[span]])  # a slice would keep its whole batch in memory
                        yield Chunk(copied, [None] * len(copied), originals, shard.file)
                if not rows:
                    return

    def _features(self, file: DataFile, schema: pa.Schema) -> dict[str, Any]:
        try:
            return features_of(schema)
        except ValueError:
            self.note = (
                f"Note: the Hugging Face metadata of {file.shown_path} is damaged, so it names no labels or media. "
                "Save the file again."
            )
            return {}

    def _apply_features(self) -> None:
        """A file that does not describe a column has the feature of the first file that does."""
        first = {name: feature for shard in reversed(self._shards) for name, feature in shard.features.items()}
        shards, media = [], []
        for shard in self._shards:
            features = first | shard.features
            types = {name: type_with_names(kind, features.get(name)) for name, kind in shard.types.items()}
            labels = [name for name in types if types[name] != shard.types[name]]
            shards.append(shard._replace(types=types, features=features, labels=labels))
            media += [name for name, kind in types.items() if is_media(features.get(name)) and can_hold_media(kind)]
        named = self._options.media or ()
        media = [name for name in dict.fromkeys(media) if name.lower() not in COLUMN_KINDS and name not in named]
        if (media or any(shard.labels for shard in shards)) and self._behaviour.has(HUGGING_FACE_FEATURES):
            self._shards, self.media_columns = shards, media


def _spans(rows: pa.Array, start: int, end: int) -> Iterator[slice]:
    """Halves the rows until each span is within `CHUNK_BYTES`, or is one row."""
    if end - start == 1 or rows[start:end].nbytes <= CHUNK_BYTES:
        yield slice(start, end)
    else:
        yield from _spans(rows, start, (start + end) // 2)
        yield from _spans(rows, (start + end) // 2, end)


def _batch_rows(metadata: pq.FileMetaData) -> int:
    """As many as fit a chunk, in the row group whose rows are largest."""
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


def _batches(shard: _Shard) -> Iterator[pa.RecordBatch]:
    with _opened(shard.file) as (_, batches, _):
        for batch in batches:
            added = [pa.repeat(pa.scalar(value, pa.string()), len(batch)) for value in shard.partition.values()]
            columns = dict(zip(shard.types, [*batch.columns, *added], strict=True))
            for name in shard.labels:
                cells = [with_names(cell, shard.features[name]) for cell in columns[name].to_pylist()]
                columns[name] = pa.array(cells, shard.types[name])
            yield pa.record_batch(columns)


def _common_type(name: str, shards: list[_Shard]) -> pa.DataType:
    """A wider type if every value fits it, and else text."""
    shards = [shard for shard in shards if shard.types.get(name, pa.null()) != pa.null()]
    kinds = {shard.types[name]: shard.file for shard in shards}
    if len(kinds) < 2:
        return next(iter(kinds), pa.null())
    candidates = [] if any(map(pa.types.is_nested, kinds)) else [pa.string()]
    with suppress(pa.ArrowException):
        wider = pa.unify_schemas([pa.schema({name: kind}) for kind in kinds], promote_options="permissive").types[0]
        if not (pa.types.is_floating(wider) and any(map(pa.types.is_decimal, kinds))):  # Arrow would round silently
            candidates.insert(pa.types.is_binary(wider) and pa.string() in kinds, wider)
    for kind in candidates:
        if all(shard.types[name] == kind or _fits(shard, name, kind) for shard in shards):
            return kind
    found = " and ".join(f"{kind} in {file.shown_path}" for kind, file in list(kinds.items())[:4])
    raise Refusal(f"The column {name!r} is {found}, and no one type holds all its values. Run the files apart.")


def _fits(shard: _Shard, name: str, kind: pa.DataType) -> bool:
    for batch in _batches(shard):
        try:
            _column(batch, name, kind)
        except (pa.ArrowException, OverflowError):
            return False
    return True


def _widens_to_floats(schema: pa.Schema, shards: list[_Shard]) -> bool:
    """Whether a 7 may become 7.0, which a prompt should not show."""
    floating = [field for field in schema if any(map(pa.types.is_floating, _leaves(field.type)))]
    return any(shard.types.get(each.name) not in (None, pa.null(), each.type) for each in floating for shard in shards)


def _suits_json(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or kind in _JSON_TYPES


def _as_json(batch: pa.RecordBatch, schema: pa.Schema) -> list[str | None]:
    absent = dict.fromkeys(schema.names)
    return [json.dumps(absent | row, default=str) for row in batch.to_pylist()]


def _leaves(kind: pa.DataType) -> list[pa.DataType]:
    if not kind.num_fields or pa.types.is_map(kind):
        return [kind]
    return [leaf for index in range(kind.num_fields) for leaf in _leaves(kind.field(index).type)]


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
    if pa.types.is_fixed_size_list(kind):
        return pa.list_(kind.value_field.with_type(_plain(kind.value_type)), kind.list_size)
    if pa.types.is_map(kind):
        return pa.map_(_plain(kind.key_type), _plain(kind.item_type))
    if pa.types.is_string_view(kind):
        return pa.large_string()
    return pa.large_binary() if pa.types.is_binary_view(kind) else kind


def _column(batch: pa.RecordBatch, name: str, kind: pa.DataType) -> pa.Array:
    if name not in batch.schema.names or batch[name].type == pa.null():
        return pa.nulls(len(batch), kind)
    values = batch[name]
    if pa.types.is_dictionary(values.type):
        return values.dictionary.cast(kind).take(values.indices)
    return cast(values, kind)
