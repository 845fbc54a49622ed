"""The user's Jinja templates and conditions over a row's cells. Printing a null cell is a row error."""

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from jinja2 import StrictUndefined, TemplateSyntaxError, Undefined, meta, nodes
from jinja2.runtime import TemplateReference

from pipeline.errors import Refusal, RowError, first_line, suggestion
from pipeline.prompts.columns.names import find_column
from pipeline.prompts.templates.sandbox import BoundedEnvironment
from pipeline.prompts.tokenized_prompt import TooLong


class _Environment(BoundedEnvironment):
    """Looks up keys and attributes so that a null or missing one gives `_Null`."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        """In `order.items`, a key named items wins over the dictionary's method."""
        if isinstance(obj, dict) and attribute in obj:
            return self.getitem(obj, attribute)
        value = super().getattr(obj, attribute)
        return _unless_null(attribute, None if isinstance(obj, dict) and isinstance(value, Undefined) else value)

    def getitem(self, obj: Any, argument: Any) -> Any:
        value = obj.get(argument) if isinstance(obj, dict) else super().getitem(obj, argument)
        return _unless_null(argument, value)

    def call_filter(self, name: str, value: Any, *args: Any, **kwargs: Any) -> Any:
        """`map` calls this for each item of a list, so that a null item is treated as a null cell is."""
        shown = value if name == "tojson" else _unless_null("an item", value)
        return super().call_filter(name, shown, *args, **kwargs)


class _Null(StrictUndefined):
    """A null cell. Printing it is an error, but a condition may test it."""

    def __bool__(self) -> bool:  # type: ignore[override]
        return False


def _is_null(value: object) -> bool:
    return value is None or isinstance(value, _Null) or (isinstance(value, float) and math.isnan(value))


def _unless_null(name: object, value: object) -> object:
    if _is_null(value):
        return _Null(hint=f"{name!r} is null; give it a default, as in {{{{ column | default('') }}}}")
    return value


def _to_text(value: object) -> str:
    if _is_null(value) and not isinstance(value, Undefined):
        raise RowError("the template prints a null; in a list, skip it as in {{ items | reject('none') | join }}")
    if isinstance(value, bytes):
        raise RowError("the template prints binary data")
    if not isinstance(value, Undefined) and (callable(value) or isinstance(value, Iterator | TemplateReference)):
        raise RowError(f"the template prints a Python {type(value).__name__}, not data")
    return str(value)


def _to_json(value: object, indent: int | None = None) -> str:
    """Replaces Jinja's `tojson`, whose HTML escapes a model should not have to read."""
    return json.dumps(value, ensure_ascii=False, indent=indent, default=str)


class Template:
    """A template whose variables are checked against `columns`. Raises `Refusal`, which names `option`.

    `mark_literal` is applied to the template's own text, as opposed to the values that it prints.
    """

    def __init__(self, source: str, option: str, columns: Sequence[str], mark_literal: Callable[[str], str]) -> None:
        environment = _Environment({"tojson": _to_json}, _to_text)
        environment.tests["none"] = _is_null
        try:
            tree = environment.parse(source)
            variables = meta.find_undeclared_variables(tree) - {"row"}
        except TemplateSyntaxError as error:
            raise Refusal(f"{option}, line {error.lineno}: {error.message}") from None

        names = [node.name for node in tree.find_all(nodes.Name)]
        attributes, items, optional = _row_lookups(tree)
        keys = [node.attr for node in attributes] + [str(key.value) for key in items]
        self._row_is_column = "row" in columns and not keys
        # A column may have the name of one of Jinja's functions, such as range. Only a call means the function.
        called = {call.node.name for call in tree.find_all(nodes.Call) if isinstance(call.node, nodes.Name)}
        variables |= {name for name in (set(names) - called) & set(environment.globals) if find_column(name, columns)}
        if self._row_is_column and "row" in names:
            variables.add("row")
        self._variables = {name: _column(name, columns, option) for name in sorted(variables)}
        used = {*self._variables.values(), *(_column(key, columns, option) for key in keys)}
        self.reads_whole_row = names.count("row") > len(keys) and not self._row_is_column
        self.columns = [column for column in columns if self.reads_whole_row or column in used]
        for column in columns:
            if not self.columns and f"{{{column}}}".casefold() in source.casefold():
                raise Refusal(f"{option} has {{{column}}}, which is plain text. Double the braces to insert the cell.")

        self._has_row = "row" in names and not self._row_is_column
        # Spell each key as its column is spelled. Adding the key to `row` would make a loop meet the cell twice.
        for node in attributes:
            node.attr = find_column(node.attr, columns) or node.attr
        for key in items + optional:
            key.value = find_column(str(key.value), columns) or key.value
        for literal in tree.find_all(nodes.TemplateData):
            literal.data = mark_literal(literal.data)
        self._render = environment.renderer(tree)

    def render(self, cells: Mapping[str, Any]) -> str:
        context = {name: _unless_null(column, cells.get(column)) for name, column in self._variables.items()}
        if self._has_row:
            context["row"] = {name: cells[name] for name in self.columns if not _is_null(cells.get(name))}
        try:
            return self._render(context)
        except TooLong:
            raise
        except Exception as error:  # an expression can raise anything, and only this row is at fault
            raise RowError(first_line(error)) from None


class Condition:
    """A node's `when`: a Jinja expression over a row's cells. With no expression, it holds for every row."""

    def __init__(self, expression: object, option: str, columns: Sequence[str]) -> None:
        if "{{" in str(expression) or "%}" in str(expression):
            raise Refusal(f"{option} is an expression such as choice == 'bug'. Write it without braces.")
        source = f"{{% if {expression} %}}yes{{% endif %}}"
        self._template = None if expression is None else Template(source, option, columns, str)
        self.columns = self._template.columns if self._template else []
        self.reads_whole_row = bool(self._template and self._template.reads_whole_row)

    def holds(self, cells: Mapping[str, Any]) -> bool:
        return not self._template or bool(self._template.render(cells))


def _column(name: str, columns: Sequence[str], option: str) -> str:
    if (column := find_column(name, columns)) is None:
        raise Refusal(
            f"{option} uses {name!r}, which is not a column.{suggestion(name, columns)}\n"
            f"The columns are: {', '.join(columns)}. "
            'Write a name with spaces as {{ row["Review text"] }}.'
        )
    return column


def _row_lookups(tree: nodes.Template) -> tuple[list[nodes.Getattr], list[nodes.Const], list[nodes.Const]]:
    """The nodes where the template says `row.name`, `row["name"]` and `row.get("name")`."""
    if any(node.name == "row" and node.ctx != "load" for node in tree.find_all(nodes.Name)):
        return [], [], []  # the template has a `row` of its own
    row = nodes.Name("row", "load")
    items = [node.arg for node in tree.find_all(nodes.Getitem) if node.node == row]
    get = nodes.Getattr(row, "get", "load")
    optional = [key for call in tree.find_all(nodes.Call) if call.node == get for key in call.args[:1]]
    return (
        [node for node in tree.find_all(nodes.Getattr) if node.node == row and not hasattr(dict, node.attr)],
        [key for key in items if isinstance(key, nodes.Const)],
        [key for key in optional if isinstance(key, nodes.Const)],
    )
