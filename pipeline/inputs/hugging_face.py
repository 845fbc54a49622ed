"""Converts a Hugging Face dataset object to plain columns. `datasets` is no dependency, so it is never imported."""

import sys
from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from pipeline.errors import Refusal
from pipeline.inputs.features import is_media, type_with_names, with_names
from pipeline.inputs.reader import CHUNK_ROWS


def is_hugging_face(data: object) -> bool:
    return _is_instance(data, "Dataset", "IterableDataset", "DatasetDict", "IterableDatasetDict")


def columns_of(data: Any, limit: int | None) -> dict[str, Any] | list[dict[str, Any]]:
    """The columns, or a list of rows if Python code makes them. A stream may be endless, so `limit` cuts it."""
    if _is_instance(data, "DatasetDict", "IterableDatasetDict"):
        splits = list(map(str, data)) or ["train"]
        raise Refusal(f"The dataset has the splits {', '.join(splits)}. Pass one, as in dataset[{splits[0]!r}].")
    if _is_instance(data, "IterableDataset"):
        data = data if limit is None else data.take(limit)
        if not data.features:
            return list(data.with_format(None))
        batches = list(data.with_format("arrow").iter(CHUNK_ROWS))
        table = pa.concat_tables(batches or [data.features.arrow_schema.empty_table()], promote_options="permissive")
    elif data.format["type"] == "custom":  # set_transform
        return list(data)
    else:
        table = data.with_format("arrow", _visible_columns(data))[:]
    features = _features(data)
    return {name: _plain(table[name], features.get(name)) for name in table.schema.names}


def media_columns(data: Any) -> list[str]:
    if _is_instance(data, "Dataset"):
        names: Iterable[str] = next(iter(data), ()) if data.format["type"] == "custom" else _visible_columns(data)
    else:
        names = (data.features or ()) if _is_instance(data, "IterableDataset") else ()
    features = _features(data) if names else {}
    return [name for name in names if is_media(features.get(name))]


def _visible_columns(data: Any) -> list[str]:
    hides_none = data.format["output_all_columns"] or data.format["columns"] is None
    return list(data.column_names if hides_none else data.format["columns"])


def _is_instance(value: object, *classes: str) -> bool:
    library = sys.modules.get("datasets")
    return any(isinstance(value, getattr(library, name, ())) for name in classes)


def _features(data: Any) -> dict[str, Any]:
    """The features as JSON data, in the form that the library writes into its files."""
    return dict(data.features.to_dict()) if data.features else {}


def _plain(cells: pa.ChunkedArray, feature: Any) -> Any:
    """The column with names for its class labels, and without the library's extension types."""
    if type_with_names(cells.type, feature) != cells.type:
        return [with_names(cell, feature) for cell in cells.to_pylist()]
    if isinstance(cells.type, pa.BaseExtensionType):  # a reader of the result may lack the library
        return pa.chunked_array([chunk.storage for chunk in cells.chunks], cells.type.storage_type)
    return cells
