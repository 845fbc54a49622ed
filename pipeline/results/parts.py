"""Encodes and decodes one part of a result table, as Parquet or Arrow, with checksums that reveal damage."""

from collections.abc import Iterable, Sequence

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

BATCH_ROWS = 2**16
ROW_GROUP_BYTES = 64 * 2**20  # a reader holds one at a time
# Arrow has no checksums of its own. Ours follows this mark, in the first batch's metadata and so ahead of any cell.
_MARK = b"prefold-xxh3:"
_DIGITS = 16


def encode(table: pa.Table, format: str) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    if format == "parquet":
        rows = min(max(len(table) * ROW_GROUP_BYTES // max(table.nbytes, 1), 1), BATCH_ROWS)
        pq.write_table(table, sink, compression="zstd", row_group_size=rows, write_page_checksum=True)
        return sink.getvalue()
    first, *rest = table.to_batches(BATCH_ROWS) or [pa.RecordBatch.from_pylist([], table.schema)]
    with pa.ipc.new_file(sink, table.schema) as writer:
        writer.write_batch(first, custom_metadata={"checksum": _MARK + b"0" * _DIGITS})
        for batch in rest:
            writer.write_batch(batch)
    content = bytearray(sink.getvalue())
    place, checksum = _checksum(content)
    content[place] = checksum
    return pa.py_buffer(content)


def decode(content: bytes, format: str, names: Sequence[str] | None = None) -> tuple[pa.Schema, pa.Table] | None:
    """The part's schema and its table, or only those of `names` that it has. None if any column is damaged."""
    try:
        if format == "parquet":
            file = pq.ParquetFile(pa.BufferReader(content), page_checksum_verification=True)
            schema = file.schema_arrow
            pieces: Iterable[pa.Table] = (
                file.read_row_group(group, use_threads=False) for group in range(file.num_row_groups)
            )
        else:
            place, checksum = _checksum(content)
            if content[place] != checksum:
                return None
            table = pa.ipc.open_file(content).read_all()
            schema, pieces = table.schema, [table]
        kept = schema.names if names is None else [name for name in names if name in schema.names]
        return schema, pa.concat_tables(piece.select(kept) for piece in pieces)
    except (pa.ArrowException, OSError, ValueError):
        return None


def as_stored(schema: pa.Schema, format: str) -> pa.Schema:
    """The schema as it reads back from a part. Parquet changes a few types."""
    part = decode(bytes(encode(schema.empty_table(), format)), format)
    assert part
    return part[0]


def _checksum(content: bytes | bytearray) -> tuple[slice, bytes]:
    """Where an Arrow part's checksum is, and its right value: the hash of all the other bytes."""
    start, view = content.index(_MARK) + len(_MARK), memoryview(content)
    digest = xxhash.xxh3_64(view[:start])
    digest.update(view[start + _DIGITS :])
    return slice(start, start + _DIGITS), digest.hexdigest().encode()
