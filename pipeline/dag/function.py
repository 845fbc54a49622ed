"""A user's function as a stage. Its parameters name columns, and its return annotation is the new column's type."""

import inspect
import types
from collections.abc import Callable, Sequence
from typing import Any, Union, get_args, get_origin, get_type_hints, is_typeddict

import pyarrow as pa

from pipeline.dag.stage import Batches, Stage
from pipeline.errors import Refusal, RowError, first_line, suggestion
from pipeline.plan.job import Job
from pipeline.plan.plan import StagePlan, Upstream
from pipeline.prompts.columns.names import find_column
from pipeline.prompts.templates.row_template import Condition
from pipeline.tables.columns import cell_names, cells, with_columns

SCALARS = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string(), bytes: pa.binary()}
ROW_PARAMETER = "row"  # gets the whole row, unless a column has this name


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

    def plan(self, upstream: Upstream) -> StagePlan:
        self._bind(cell_names(upstream.schema))
        return super().plan(upstream)

    def cells_read(self, upstream: Upstream) -> Sequence[str] | None:
        condition, parameters = self._bind(cell_names(upstream.schema))
        if None in parameters.values() or condition.reads_whole_row:
            return None
        return [*map(str, parameters.values()), *condition.columns]

    def run(self, batches: Batches) -> Batches:
        names = cell_names(self.planned.upstream.schema)
        condition, parameters = self._bind(names)
        used = {*parameters.values(), *condition.columns}
        columns = [name for name in names if name in used or None in used]
        for batch in batches:
            values, errors = [None] * len(batch), batch["error"].to_pylist()
            for index, row in enumerate(cells(batch, columns)):
                try:
                    values[index] = None if errors[index] or not condition.holds(row) else self._call(row, parameters)
                except RowError as error:
                    errors[index] = f"{self.name}: {error}"
            yield with_columns(batch, self.adds, {self.name: values, "error": errors})

    def _bind(self, names: list[str]) -> tuple[Condition, dict[str, str | None]]:
        """The node's condition, and the column of each parameter, which is None for the whole row."""
        condition, parameters = Condition(self._when, f"dag.{self.name}.when", names), {}
        for name, parameter in inspect.signature(self._function).parameters.items():
            if name in self._settings or parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                continue
            if (column := find_column(name, names)) or name == ROW_PARAMETER:
                parameters[name] = column
            elif parameter.default is parameter.empty:
                raise Refusal(
                    f"dag.{self.name}: {self._function.__name__} takes {name!r}, which is neither a column nor "
                    f"a key of the node.{suggestion(name, names)} The columns are: {', '.join(names)}."
                )
        return condition, parameters

    def _call(self, row: dict[str, Any], parameters: dict[str, str | None]) -> Any:
        arguments = {name: row.get(column) if column else row for name, column in parameters.items()}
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
    """Whether Arrow stored the value whole. It would cut 1.5 to 1, split a string into a list, or drop a key."""
    if isinstance(stored, dict):
        return isinstance(value, dict) and all(key in stored and _is_kept(value[key], stored[key]) for key in value)
    if isinstance(stored, list):
        return not isinstance(value, str | bytes) and all(map(_is_kept, value, stored))
    return not isinstance(stored, int) or bool(stored == value)


def _arrow_type(annotation: Any) -> pa.DataType:
    origin, parts = get_origin(annotation), [part for part in get_args(annotation) if part is not types.NoneType]
    if origin in (Union, types.UnionType) and len(parts) == 1:
        return _arrow_type(parts[0])
    if origin is list and parts:
        return pa.list_(_arrow_type(parts[0]))
    if is_typeddict(annotation):
        return pa.struct({name: _arrow_type(kind) for name, kind in get_type_hints(annotation).items()})
    if annotation not in SCALARS:
        raise TypeError("must be annotated to return bool, int, float, str, bytes, or a list or TypedDict of them")
    return SCALARS[annotation]
