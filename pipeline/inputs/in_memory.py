"""Stages Python data (prompts, rows, frames, PIL images) as an in-memory Arrow file, to be read like any dataset."""

import io
import json
import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import fsspec
import numpy as np
import pyarrow as pa
from PIL import ExifTags, Image

from pipeline.core.options import Options
from pipeline.errors import Refusal, first_line
from pipeline.inputs import hugging_face
from pipeline.inputs.formats.columnar import WITHOUT_VIEWS, cast
from pipeline.inputs.reader import CHUNK_ROWS

STAGING = "memory:///prefold-staged/"  # also the placeholder for `dataset.path` until the data is staged


@contextmanager
def staged_for(options: Options, data: object) -> Iterator[Options]:
    """Write `data` to an in-memory file that lasts for the block, and yield the options with it as their dataset."""
    if options.dataset.path != STAGING:
        raise Refusal("A dataset is passed, and the overrides name another. Give one.")
    filesystem, url = fsspec.filesystem("memory"), f"{STAGING}{uuid.uuid4().hex}/table.arrow"
    table = _as_table(hugging_face.columns_of(data, options.dataset.limit))
    # Each slice of a column of views would be written with the whole column's text.
    columns = [cast(column, WITHOUT_VIEWS.get(column.type, column.type)) for column in table.columns]
    table = pa.table(columns, table.schema.names)
    try:
        with filesystem.open(url, "wb") as sink, pa.ipc.new_stream(sink, table.schema) as writer:
            for start in range(0, len(table), CHUNK_ROWS):
                # Copied afresh, so that equal data gives equal bytes, and so the same output folder.
                columns = [pa.concat_arrays(column.chunks) for column in table.slice(start, CHUNK_ROWS).columns]
                writer.write_batch(pa.record_batch(columns, schema=table.schema))
        del table, columns
        media = hugging_face.media_columns(data) if options.media.enabled else []
        yield replace(options, dataset=replace(options.dataset.with_media(media), path=url))
    finally:
        filesystem.rm_file(url)


def pandas_index(data: Any) -> tuple[Any, list[str]]:
    """The index of a pandas frame or Series, else None; and the columns that are staged from its levels."""
    if not hasattr(data, "iloc"):
        return None, []
    levels = _index_columns(data) if hasattr(data, "columns") else []
    return data.index.copy(), [str(name) for name, _ in levels]


def _index_columns(frame: Any) -> list[tuple[Any, Any]]:
    """The levels of a named index as columns, except those that the frame also has as columns."""
    if not any(frame.index.names):
        return []
    return [(name, cells) for name, cells in frame.iloc[:, :0].reset_index().items() if name not in frame.columns]


def _is_one_column(data: Any) -> bool:
    """Whether it is a list of strings, or a Series or an array of anything but rows."""
    if isinstance(data, list | tuple):
        return bool(data) and all(isinstance(cell, str) or _is_missing(cell) for cell in data)
    if isinstance(data, pa.Array | pa.ChunkedArray):
        return not pa.types.is_struct(data.type)
    is_flat = hasattr(data, "dtype") and len(getattr(data, "shape", ())) == 1
    return is_flat and not any(isinstance(cell, Mapping) for cell in islice(data, CHUNK_ROWS))


def _as_table(data: Any) -> pa.Table:
    if _is_one_column(data):
        name = getattr(data, "name", None)
        data = {name if isinstance(name, str) and name else "text": data}
    if isinstance(data, list | tuple) and all(isinstance(row, Mapping) for row in data):
        if not data:
            raise Refusal("The dataset is an empty list.")
        data = {name: [row.get(name) for row in data] for name in dict.fromkeys(chain(*data))}
    try:
        if isinstance(data, Mapping):
            columns = list(data.items())
        elif hasattr(data, "iloc") and hasattr(data, "columns"):  # pandas
            columns = [*_index_columns(data), *data.items()]
        elif hasattr(data, "get_columns"):  # Polars, which would export objects as their addresses
            columns = [(column.name, column) for column in data.get_columns()]
        elif hasattr(data, "__arrow_c_stream__"):
            return pa.RecordBatchReader.from_stream(data).read_all()
        else:
            raise Refusal(
                "The dataset must be a path, a URL, a list of strings, a list of dicts, a dict of lists, an Arrow "
                "table, a data frame, a Series or a Hugging Face dataset, "
                f"and this {type(data).__name__} is none of them."
            )
        if {"custom_id", "url", "body"} <= {name for name, _ in columns}:  # OpenAI requests, whose bodies vary in type
            columns = [(name, _as_json(cells) if name == "body" else cells) for name, cells in columns]
        return pa.table([_column(str(name), cells) for name, cells in columns], [str(name) for name, _ in columns])
    except (pa.ArrowException, ValueError) as error:
        raise Refusal(f"The dataset is not a table: {first_line(error)}") from None


def _as_json(cells: Any) -> Any:
    if not isinstance(cells, list | tuple) and str(getattr(cells, "dtype", "")).lower() != "object":
        return cells

    def from_numpy(value: Any) -> Any:
        if not isinstance(value, np.ndarray | np.generic):
            raise ValueError(f"a body holds a {type(value).__name__}, which is not JSON")
        return value.tolist()

    return [json.dumps(cell, default=from_numpy) if isinstance(cell, dict) else cell for cell in cells]


def _column(name: str, cells: Any) -> Any:
    if isinstance(cells, str | bytes | Mapping) or not hasattr(cells, "__len__"):
        raise Refusal(f"Column {name!r} must be a list of cells, not a {type(cells).__name__}.")
    try:
        if isinstance(cells, list | tuple) or str(getattr(cells, "dtype", "")).lower() == "object":
            return pa.array(_unify(list(cells), name), from_pandas=True)
        if isinstance(cells, pa.Array | pa.ChunkedArray):
            return cells
        is_categorical = hasattr(cells, "iloc") and cells.dtype == "category"
        if is_categorical and cells.cat.categories.inferred_type in ("interval", "period"):  # as from pandas.cut
            cells = cells.cat.rename_categories(str)  # Arrow cannot read such categories back
        if str(getattr(cells, "dtype", "")).startswith("period["):  # Arrow would count the periods since 1970
            cells = cells.astype("string")
        return cells.to_arrow() if hasattr(cells, "to_arrow") else pa.array(_plain_value(cells))
    except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
        raise Refusal(f"Column {name!r} cannot be stored as one type: {first_line(error)}") from None


def _unify(values: list[Any], key: str) -> list[Any]:
    """Reshape the values so that one Arrow type can hold them all. `key` is the name of their column or field."""
    values = list(map(_plain_value, values))

    def any_is(kind: Any) -> bool:
        return any(isinstance(value, kind) for value in values)

    if any_is(list | tuple):
        lists = [_as_list(value, key) for value in values]
        items = iter(_unify([item for cell in lists for item in cell or ()], key))
        return [None if cell is None else list(islice(items, len(cell))) for cell in lists]
    if not (any_is(Mapping) or (any_is(bytes) and any_is(str))):
        return values
    structs = [_as_struct(value) for value in values]
    present = [cell for cell in structs if cell is not None]
    names = dict.fromkeys(chain(*present))
    fields = {name: iter(_unify([cell.get(name) for cell in present], name)) for name in names}
    return [None if cell is None else {name: next(cells) for name, cells in fields.items()} for cell in structs]


def _plain_value(value: Any) -> Any:
    if isinstance(value, Image.Image):
        return _encode_image(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, np.ndarray) and (value.ndim > 1 or value.dtype == object):
        return list(value)
    return None if _is_missing(value) else value


def _is_missing(value: Any) -> bool:
    """The ways that pandas marks a missing cell."""
    return value is None or (isinstance(value, float) and value != value) or type(value).__name__ == "NAType"


def _as_list(value: Any, key: str) -> Any:
    """The value as a list. A chat message's text becomes a content part, to match the messages that have parts."""
    if value is None or isinstance(value, list | tuple | np.ndarray):
        return value if value is None else list(value)
    return [{"type": "text", "text": value} if key == "content" and isinstance(value, str) else value]


def _as_struct(value: Any) -> Mapping[str, Any] | None:
    if value is None or isinstance(value, Mapping):
        return value
    if isinstance(value, str | bytes):
        return {"bytes": None, "path": value} if isinstance(value, str) else {"bytes": value, "path": None}
    raise TypeError(f"it mixes {type(value).__name__} with structs or media")


def _encode_image(image: Image.Image) -> dict[str, Any]:
    """The image as a media cell. It is lossless and keeps mode and orientation, so it decodes as its file would."""
    try:
        image.load()
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = image.getexif().get(ExifTags.Base.Orientation, 1)
        if image.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16"):
            image.save(sink := io.BytesIO(), "PNG", exif=exif, compress_level=1)
        elif image.mode in ("CMYK", "I", "F", "I;16B", "I;16L", "LAB"):
            image.save(sink := io.BytesIO(), "TIFF", exif=exif, compression="raw")
        else:  # no file format keeps these modes
            colours = image.convert("LA" if image.mode == "La" else "RGBA" if image.has_transparency_data else "RGB")
            colours.save(sink := io.BytesIO(), "PNG", exif=exif, compress_level=1)
        return {"bytes": sink.getvalue(), "path": None}
    except Exception:  # opened lazily from a damaged or closed file: its row reads the file again, or fails
        path = getattr(image, "filename", None)
        return {"bytes": None, "path": os.fsdecode(path)} if path else {"bytes": b"", "path": None}
