"""A result's table as a pandas or Polars frame. Neither library is a dependency."""

import importlib
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.errors import Refusal


def as_pandas(table: pa.Table) -> Any:
    pandas = _library("pandas")
    return pandas.DataFrame({name: _series(pandas, table[name]) for name in table.column_names})


def as_polars(table: pa.Table) -> Any:
    return _library("polars").from_arrow(table)


def categoricals_of(data: Any) -> dict[str, Any]:
    """The categorical columns of a pandas frame or Series, which a result stores as plain values."""
    if not hasattr(data, "iloc"):
        return {}
    columns = data.items() if hasattr(data, "columns") else [(data.name, data)]
    return {str(name): cells.array.copy() for name, cells in columns if cells.dtype == "category"}


def _series(pandas: Any, column: pa.ChunkedArray) -> Any:
    """The column as a Series. Arrow alone would turn integers with nulls into floats, and lists into arrays."""
    kind = column.type
    if pa.types.is_nested(kind) and not _has_vectors(column):
        return pandas.Series(column.to_pylist(), dtype=object)
    if column.null_count and pa.types.is_boolean(kind):
        return column.to_pandas(types_mapper=lambda _: pandas.BooleanDtype())
    if column.null_count and pa.types.is_integer(kind):
        name = f"{'U' * pa.types.is_unsigned_integer(kind)}Int{kind.bit_width}"
        return column.to_pandas(types_mapper=lambda _: pandas.api.types.pandas_dtype(name))
    return column.to_pandas()


def _has_vectors(column: pa.ChunkedArray) -> bool:
    """Whether its cells are lists of numbers that NumPy holds exactly."""
    item = getattr(column.type, "value_type", pa.null())
    return bool(pa.types.is_floating(item) or (pa.types.is_integer(item) and not pc.list_flatten(column).null_count))


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        raise Refusal(f"to_{name}() needs {name}. Install it with `pip install {name}`.") from None
