"""Sandboxed Jinja over a row's cells."""

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from jinja2 import StrictUndefined, TemplateSyntaxError, Undefined, meta, nodes
from jinja2.runtime import TemplateReference
from jinja2.sandbox import ImmutableSandboxedEnvironment

from pipeline.errors import Refusal, RowError, first_line, suggestion


class _Environment(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """In `order.items` the data comes before the dictionary's method."""
        if isinstance(obj, dict) and attribute in obj:
            return self.getitem(obj, attribute)
        value = super().getattr(obj, attribute)
        return _unless_null(attribute, None if isinstance(obj, dict) and isinstance(value, Undefined) else value)

    def getitem(self, obj: Any, argument: Any) -> Any:
        value = obj.get(argument) if isinstance(obj, dict) else super().getitem(obj, argument)
        return _unless_null(argument, value)


class _Null(StrictUndefined):
    """An error when it is printed, but a condition may ask about it."""

    def __bool__(self) -> bool:  # type: ignore[override]
        return False


def _is_null(value: object) -> bool:
    return value is None or isinstance(value, _Null) or (isinstance(value, float) and math.isnan(value))


def _unless_null(name: object, value: object) -> object:
    if _is_null(value):
        return _Null(hint=f"{name!r} is null; give it a default, as in {{{{ column | default('') }}}}")
    return value


def _printable(value: object) -> object:
    if isinstance(value, Undefined | str):
        return value
    if value is None or isinstance(value, bytes):
        raise RowError(f"the template prints {'a null' if value is None else 'binary data'}")
    if callable(value) or isinstance(value, Iterator | TemplateReference):
        raise RowError(f"the template prints a Python {type(value).__name__}, not data")
    return value


def _to_json(value: object, indent: int | None = None) -> str:
    """Jinja's own filter escapes for HTML, which a model should not have to read."""
    return json.dumps(value, ensure_ascii=False, indent=indent, default=str)


class Template:
    def __init__(self, source: str, option: str, columns: Sequence[str], mark_literal: Callable[[str], str]) -> None:
        environment = _Environment(undefined=StrictUndefined, keep_trailing_newline=True, finalize=_printable)
        environment.filters["tojson"] = _to_json
        environment.tests["none"] = _is_null
        try:
            tree = environment.parse(source)
            variables = meta.find_undeclared_variables(tree)
            for literal in tree.find_all(nodes.TemplateData):
                literal.data = mark_literal(literal.data)
            self._template = environment.from_string(tree)
        except TemplateSyntaxError as error:
            raise Refusal(f"{option}, line {error.lineno}: {error.message}") from None

        keys = _keys_of_row(tree)
        self._row_is_column = "row" in columns and not keys
        for name in sorted((variables - {"row"}) | set(keys)):
            if name not in columns:
                raise Refusal(
                    f"{option} uses {name!r}, which is not a column.{suggestion(name, columns)}\n"
                    f"The columns are: {', '.join(columns)}. "
                    'Write a name with spaces as {{ row["Review text"] }}.'
                )
        names = [node.name for node in tree.find_all(nodes.Name)]
        uses_whole_row = names.count("row") > len(keys) and not self._row_is_column
        self.columns = [column for column in columns if uses_whole_row or column in names or column in keys]
        for column in columns:
            if not self.columns and f"{{{column}}}" in source:
                raise Refusal(f"{option} has {{{column}}}, which is plain text. Double the braces to insert the cell.")

    def render(self, cells: Mapping[str, Any]) -> str:
        context = {name: _unless_null(name, cells.get(name)) for name in self.columns}
        if not self._row_is_column:
            context["row"] = {name: value for name, value in context.items() if not _is_null(value)}
        try:
            return self._template.render(context)
        except Exception as error:  # an expression can raise anything, and only this row is at fault
            raise RowError(first_line(error)) from None


def _keys_of_row(tree: nodes.Template) -> list[str]:
    """The names in `row["name"]` and `row.name`."""
    if any(node.name == "row" and node.ctx != "load" for node in tree.find_all(nodes.Name)):
        return []  # the template has a `row` of its own
    row = nodes.Name("row", "load")
    keys = [node.attr for node in tree.find_all(nodes.Getattr) if node.node == row and not hasattr(dict, node.attr)]
    items = [node.arg for node in tree.find_all(nodes.Getitem) if node.node == row]
    return keys + [str(item.value) for item in items if isinstance(item, nodes.Const)]
