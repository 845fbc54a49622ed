"""A user's function as a stage. Its parameters name columns, and its return annotation is the new column's type."""

import inspect
import types
from collections.abc import Callable
from typing import Any, Union, get_args, get_origin, get_type_hints, is_typeddict

import pyarrow as pa

from pipeline.dag.stage import Batches, Stage
from pipeline.errors import Refusal, RowError, first_line, suggestion
from pipeline.plan.job import Job
from pipeline.prompts.column_names import find_column
from pipeline.prompts.template import Condition
from pipeline.tables.columns import cell_names, cells, with_columns

SCALARS = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string(), bytes: pa.binary()}
WHOLE_ROW = "row"


class FunctionStage(Stage):
    def __init__(self, job: Job, name: str, function: Callable[..., Any], settings: dict[str, Any]) -> None:
        super().__init__(job, name)
        self._function, self._settings = function, dict(settings)
        self._when = self._settings.pop("when", None)
        try:
            inspect.signature(function).bind_partial(**self._settings)
            self.adds = [pa.field(name, _arrow_type(get_type_hints(function).get("return")))]
        except (TypeError, NameError) as error:
            raise Refusal(f"dag.{name}: {function.__name__} {error}.") from None

    def plan(self, schema: pa.Schema) -> pa.Schema:
        names = cell_names(schema)
        self._condition = Condition(self._when, f"dag.{self.name}.when", names)
        self._arguments: dict[str, str | None] = {}  # the column of each parameter, or None for the whole row
        for each in inspect.signature(self._function).parameters.values():
            if each.name in self._settings or each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
                continue
            if (column := find_column(each.name, names)) or each.name == WHOLE_ROW:
                self._arguments[each.name] = column
            elif each.default is each.empty:
                raise Refusal(
                    f"dag.{self.name}: {self._function.__name__} takes {each.name!r}, which is neither a column nor "
                    f"a key of the node.{suggestion(each.name, names)} The columns are: {', '.join(names)}."
                )
        used = {*self._arguments.values(), *self._condition.columns}
        self._columns = [name for name in names if name in used or None in used]
        return super().plan(schema)

    def run(self, batches: Batches) -> Batches:
        for batch in batches:
            values, errors = [None] * len(batch), batch["error"].to_pylist()
            for index, row in enumerate(cells(batch, self._columns)):
                try:
                    values[index] = None if errors[index] or not self._condition.holds(row) else self._call(row)
                except RowError as error:
                    errors[index] = f"{self.name}: {error}"
            yield with_columns(batch, self.adds, {self.name: values, "error": errors})

    def _call(self, row: dict[str, Any]) -> Any:
        arguments = {name: row.get(column) if column else row for name, column in self._arguments.items()}
        try:
            value = self._function(**arguments, **self._settings)
        except Exception as error:  # the user's code may raise anything, and only this row is at fault
            raise RowError(f"{type(error).__name__}: {first_line(error)}") from None
        try:
            if not _is_kept(value, stored := pa.scalar(value, self.adds[0].type).as_py()):
                raise ValueError
        except (pa.ArrowException, ValueError, TypeError, OverflowError):
            raise RowError(f"it returned {value!r:.80}, which is not of the type {self.adds[0].type}") from None
        return stored


def _is_kept(value: Any, stored: Any) -> bool:
    """Arrow would cut 1.5 to 1, spell a string as a list, and drop a key that it does not know."""
    if isinstance(stored, dict):
        return isinstance(value, dict) and all(key in stored and _is_kept(value[key], stored[key]) for key in value)
    if isinstance(stored, list):
        return not isinstance(value, str | bytes) and all(map(_is_kept, value, stored))
    return not isinstance(stored, int) or bool(stored == value)


def _arrow_type(annotation: Any) -> pa.DataType:
    origin, parts = get_origin(annotation), [each for each in get_args(annotation) if each is not types.NoneType]
    if origin in (Union, types.UnionType) and len(parts) == 1:
        return _arrow_type(parts[0])
    if origin is list and parts:
        return pa.list_(_arrow_type(parts[0]))
    if is_typeddict(annotation):
        return pa.struct({name: _arrow_type(kind) for name, kind in get_type_hints(annotation).items()})
    if annotation not in SCALARS:
        raise TypeError("must be annotated to return bool, int, float, str, bytes, or a list or TypedDict of them")
    return SCALARS[annotation]
