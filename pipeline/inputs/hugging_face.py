"""Reads Hugging Face datasets: the library's objects, and the `features` that mark class labels and media.

`datasets` is no dependency, so it is never imported.
"""

import json
import sys
from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from pipeline.errors import Refusal
from pipeline.inputs.reader import CHUNK_ROWS

MEDIA_FEATURES = ("Image", "Audio", "Video", "Pdf")


def columns_of(data: Any, limit: int | None) -> Any:
    """A Hugging Face dataset's columns, or rows if Python code makes them. Other data is returned as it is."""
    if _is_instance(data, "DatasetDict", "IterableDatasetDict"):
        splits = list(map(str, data)) or ["train"]
        raise Refusal(f"The dataset has the splits {', '.join(splits)}. Pass one, as in dataset[{splits[0]!r}].")
    if _is_instance(data, "IterableDataset"):
        data = data if limit is None else data.take(limit)  # a stream may be endless
        if not data.features:
            return list(data.with_format(None))
        batches = list(data.with_format("arrow").iter(CHUNK_ROWS))
        table = pa.concat_tables(batches or [data.features.arrow_schema.empty_table()], promote_options="permissive")
    elif not _is_instance(data, "Dataset"):
        return data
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


def features_of(schema: pa.Schema) -> dict[str, Any] | None:
    """Each column's feature, from a Parquet or Arrow file's metadata. None if that is damaged."""
    try:
        description = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        return dict(description.get("info", {}).get("features") or {})
    except (ValueError, AttributeError, TypeError, RecursionError):
        return None


def is_media(feature: Any) -> bool:
    """Whether the feature is media, or a list of media."""
    return _type_of(_item_of(feature)) in MEDIA_FEATURES


def can_hold_media(kind: pa.DataType) -> bool:
    """Whether the type suits media. Programs that change a column often leave its old feature in the metadata."""
    if _is_list(kind):
        return can_hold_media(kind.value_type)
    return pa.types.is_struct(kind) or kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def type_with_names(kind: pa.DataType, feature: Any) -> pa.DataType:
    """The column's type once its class labels are names."""
    item = _item_of(feature)
    if _is_list(kind):
        field = kind.value_field.with_type(type_with_names(kind.value_type, item))
        return kind if field == kind.value_field else pa.list_(field)
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(type_with_names(field.type, _field_of(item, field.name))) for field in kind])
    return pa.string() if pa.types.is_integer(kind) and _label_names(item) else kind


def with_names(cell: Any, feature: Any) -> Any:
    """The cell with each class label's name in place of its number."""
    item = _item_of(feature)
    if isinstance(cell, list):
        return [with_names(element, item) for element in cell]
    if isinstance(cell, dict):
        return {key: with_names(value, _field_of(item, key)) for key, value in cell.items()}
    if type(cell) is int and (names := _label_names(item)):
        return str(names[cell]) if 0 <= cell < len(names) else None  # -1 marks a row without a label
    return cell


def _item_of(feature: Any) -> Any:
    """The feature of the innermost items, if it is a list. Older versions of `datasets` write one as `[feature]`."""
    if isinstance(feature, list) and feature:
        return _item_of(feature[0])
    return _item_of(feature["feature"]) if _type_of(feature) and "feature" in feature else feature


def _type_of(feature: Any) -> str | None:
    """The feature's class name. It is None for a struct, which is a plain mapping from field names to features."""
    name = feature.get("_type") if isinstance(feature, dict) else None
    return name if isinstance(name, str) else None


def _field_of(feature: Any, name: str) -> Any:
    return feature.get(name) if isinstance(feature, dict) and not _type_of(feature) else None


def _label_names(feature: Any) -> list[Any]:
    names = feature.get("names") if _type_of(feature) == "ClassLabel" else None
    return names if isinstance(names, list) else []


def _is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))
