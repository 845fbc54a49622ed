"""Finds one Arrow type for JSON values that need not agree. What no type fits is kept as JSON text."""

import json
from typing import Any

import pyarrow as pa

DEEPEST_TYPE = 24
MAX_FIELDS = 1000  # an object with more keys is taken for a map, and is kept as JSON text

_SCALARS = {bool: pa.bool_(), int: pa.int64(), float: pa.float64()}


class JsonType:
    """The type of one column, list item or object field, widened to fit each value that it observes."""

    def __init__(self, depth: int = 0) -> None:
        self._depth = depth
        self._kind: type | None = None  # `str` also stands for JSON text
        self._inexact_as_float = False
        self._has_json_text = False
        self._item: JsonType | None = None
        self.fields: dict[str, JsonType] = {}

    def observe(self, value: Any) -> None:
        """Widen the type so that it also holds this value."""
        kind = type(value)
        if value is None or self._has_json_text or kind is self._kind is str:
            return
        if kind is int and abs(value) > 2**53:
            self._inexact_as_float = True
            kind = int if -(2**63) <= value < 2**63 else str
        if self._kind not in (None, kind):
            kind = float if {kind, self._kind} == {int, float} else str
        is_map = max(len(self.fields), len(value) if kind is dict else 0) > MAX_FIELDS
        if self._depth > DEEPEST_TYPE or is_map or (kind is float and self._inexact_as_float):
            kind = str
        self._has_json_text = kind is str and (type(value) is not str or self._kind is not None)
        self._kind = kind

        if kind is list:
            self._item = self._item or JsonType(self._depth + 1)
            for item in value:
                self._item.observe(item)
        elif kind is dict:
            for key, item in value.items():
                if key not in self.fields:
                    self.fields[key] = JsonType(self._depth + 1)
                self.fields[key].observe(item)

    def arrow_type(self) -> pa.DataType:
        if self._kind is list and self._item:
            return pa.list_(self._item.arrow_type())
        if self._is_struct:
            return pa.struct([(key, field.arrow_type()) for key, field in self.fields.items()])
        return _SCALARS.get(self._kind or str, pa.string())

    def convert(self, value: Any) -> Any:
        """An observed value, in the form that `arrow_type` takes."""
        if value is None or self._kind in _SCALARS:
            return value
        if self._kind is list and self._item:
            return [self._item.convert(item) for item in value]
        if self._is_struct:
            return {key: self.fields[key].convert(item) for key, item in value.items()}
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    @property
    def is_plain(self) -> bool:
        """Whether `convert` has nothing to do."""
        if self._has_json_text or (self._kind is dict and not self._is_struct):
            return False
        return all(inner.is_plain for inner in ([self._item] if self._item else self.fields.values()))

    @property
    def _is_struct(self) -> bool:
        return self._kind is dict and bool(self.fields)  # Parquet has no empty struct
