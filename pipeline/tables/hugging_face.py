"""A dataset of the `datasets` library as plain columns. The library is the caller's, and is never imported here."""

import sys
from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from pipeline.errors import Refusal
from pipeline.tables.reader import CHUNK_ROWS

MEDIA_FEATURES = ("Image", "Audio", "Video", "Pdf")


def is_hugging_face(data: object) -> bool:
    return _is(data, "Dataset", "IterableDataset", "DatasetDict", "IterableDatasetDict")


def columns_of(data: Any, limit: int | None) -> dict[str, Any] | list[dict[str, Any]]:
    """Or the rows, where only Python code knows what they are. A stream may be endless, so `limit` cuts it."""
    if _is(data, "DatasetDict", "IterableDatasetDict"):
        splits = list(map(str, data)) or ["train"]
        raise Refusal(f"The dataset has the splits {', '.join(splits)}. Pass one, as in dataset[{splits[0]!r}].")
    if _is(data, "IterableDataset"):
        data = data if limit is None else data.take(limit)
        if not data.features:
            return list(data.with_format(None))
        batches = list(data.with_format("arrow").iter(CHUNK_ROWS))
        table = pa.concat_tables(batches or [data.features.arrow_schema.empty_table()], promote_options="permissive")
    elif data.format["type"] == "custom":  # set_transform
        return list(data)
    else:
        table = data.with_format("arrow", _shown_columns(data))[:]
    return {name: _plain(table[name], data.features.get(name)) for name in table.schema.names}


def media_columns(data: Any) -> list[str]:
    if _is(data, "Dataset"):
        names: Iterable[str] = next(iter(data), ()) if data.format["type"] == "custom" else _shown_columns(data)
    else:
        names = (data.features or ()) if _is(data, "IterableDataset") else ()
    return [name for name in names if _is(_item_of(data.features.get(name)), *MEDIA_FEATURES)]


def _shown_columns(data: Any) -> list[str]:
    hides_none = data.format["output_all_columns"] or data.format["columns"] is None
    return list(data.column_names if hides_none else data.format["columns"])


def _is(value: object, *classes: str) -> bool:
    library = sys.modules.get("datasets")
    return any(isinstance(value, getattr(library, name, ())) for name in classes)


def _item_of(feature: Any) -> Any:
    """What a list holds, however deep. Older versions of the library write its feature as `[feature]`."""
    inner = feature[0] if isinstance(feature, list) else getattr(feature, "feature", None)
    return feature if inner is None else _item_of(inner)


def _plain(cells: pa.ChunkedArray, feature: Any) -> Any:
    if _has_labels(feature):
        return [_named(cell, feature) for cell in cells.to_pylist()]
    if isinstance(cells.type, pa.BaseExtensionType):  # a reader of the result may lack the library
        return pa.chunked_array([chunk.storage for chunk in cells.chunks], cells.type.storage_type)
    return cells


def _has_labels(feature: Any) -> bool:
    item = _item_of(feature)
    return any(map(_has_labels, item.values())) if isinstance(item, dict) else _is(item, "ClassLabel")


def _named(cell: Any, feature: Any) -> Any:
    item = _item_of(feature)
    if cell is None or not _has_labels(item):
        return cell
    if isinstance(cell, list):
        return [_named(each, item) for each in cell]
    if isinstance(cell, dict):
        return {key: _named(value, item[key]) for key, value in cell.items()}
    return item.names[cell] if 0 <= cell < len(item.names) else None  # -1 marks a row without a label
