"""A Jinja sandbox with limits, so that no cell's value can make a template exhaust memory or time by accident.

Jinja's own sandbox limits only `range`. Something like `'x' * n` allocates at once, so its size is estimated first.
"""

import re
import threading
from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from itertools import islice
from typing import Any

from jinja2 import StrictUndefined, nodes
from jinja2.filters import make_attrgetter
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment, SandboxedFormatter

from pipeline.errors import RowError
from pipeline.prompts.tokenized_prompt import TooLong

MAX_CHARACTERS = 2**24
MAX_OPERATIONS = 250_000  # loop iterations and calls
MAX_BITS = 2**14


class _Used(threading.local):
    operations = characters = 0  # by the row that this thread is rendering


class _Formatter(SandboxedFormatter):
    def format_field(self, value: Any, format_spec: str) -> Any:
        _check_characters(_widths(format_spec))
        return super().format_field(value, format_spec)


class BoundedEnvironment(ImmutableSandboxedEnvironment):
    """Raises `RowError` for a row that goes past a limit. `to_text` turns each value that is printed into text."""

    intercepted_binops = frozenset(["+", "*", "**", "%"])

    def __init__(self, filters: Mapping[str, Callable[..., Any]], to_text: Callable[[object], str]) -> None:
        super().__init__(finalize=self._print, undefined=StrictUndefined, keep_trailing_newline=True)
        self._to_text = to_text
        self._used = _Used()
        del self.globals["lipsum"]
        self.filters |= {**filters, "join": self._join, "_counted": self._counted}
        for name in ("center", "format", "indent", "replace", "tojson"):
            self._guard(name, _ADDED_CHARACTERS[name], _check_characters)
        self._guard("batch", _batch_filling, self._use)
        self._guard("slice", lambda _, slices, fill_with=None: slices, self._use)
        self._guard("round", lambda _, precision=0, method=None: 3 * abs(precision), _check_bits)  # of 10**n

    def renderer(self, tree: nodes.Template) -> Callable[[Mapping[str, Any]], str]:
        """Compile a template. The sandbox has no hook for loops or for `~`, so both are routed through filters."""
        for loop in list(tree.find_all(nodes.For)):
            loop.iter = _through_filter(loop.iter, "_counted")
        for concatenation in list(tree.find_all(nodes.Concat)):
            concatenation.nodes = [_through_filter(nodes.List(concatenation.nodes), "join")]
        template = self.from_string(tree.set_environment(self))  # type: ignore[arg-type]
        template.globals = dict(template.globals)  # every render copies them, which is slow for a ChainMap

        def render(context: Mapping[str, Any]) -> str:
            self._used.operations = self._used.characters = 0
            try:
                return template.render(context)
            except RecursionError:
                raise RowError("the template recurses past Python's limit on depth") from None

        return render

    def concat(self, pieces: Iterable[str]) -> str:
        """Join the output of a template, macro or block, and stop as soon as it is too long."""
        kept, length = [], 0
        for piece in pieces:
            length += len(piece)
            _check_characters(length)
            kept.append(piece)
        return "".join(kept)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        match left, operator, right:
            case int(), "**", int() if left:
                _check_bits((left.bit_length() - 1) * right)
            case int(), "*", int():
                _check_bits(left.bit_length() + right.bit_length())
            case (int(times), "*", items) | (items, "*", int(times)) if isinstance(items, str | bytes | list | tuple):
                _check_characters(text_size(items) * times)
            case str() | list() | tuple(), "+", _ if isinstance(right, type(left)):
                _check_characters(len(left) + len(right))
            case str(), "%", _:
                _check_characters(_printf_widths(left, *(right if isinstance(right, tuple) else [right])))
        return super().call_binop(context, operator, left, right)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._use(1)
        if isinstance(text := getattr(function, "__self__", None), str) and function.__name__ in _ADDED_CHARACTERS:
            given = {key: value for key, value in kwargs.items() if key not in ("_loop_vars", "_block_vars")}
            _check_characters(_ADDED_CHARACTERS[function.__name__](text, *args, **given))
        return super().call(context, function, *args, **kwargs)

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        wrapped = super().wrap_str_format(value)
        if wrapped and value.__name__ == "format":
            return lambda *args, **kwargs: _Formatter(self).vformat(value.__self__, args, kwargs)
        return wrapped

    def _guard(self, name: str, estimate: Callable[..., int], check: Callable[[int], None]) -> None:
        original = self.filters[name]
        first = 1 if hasattr(original, "jinja_pass_arg") else 0  # Jinja passes some filters a context first

        @wraps(original)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            check(estimate(*args[first:], **kwargs))
            return original(*args, **kwargs)

        self.filters[name] = guarded

    def _print(self, value: object) -> str:
        text = value if isinstance(value, str) else self._to_text(value)
        self._used.characters += len(text)  # a macro holds all its pieces before `concat` sees any
        _check_characters(self._used.characters)
        return text

    def _join(self, items: Iterable[Any], d: str = "", attribute: str | int | None = None) -> str:
        if attribute is not None:
            items = map(make_attrgetter(self, attribute), items)
        texts = map(self._to_text, self._counted(items))
        return self.concat(str(d) + text if index else text for index, text in enumerate(texts))

    def _counted(self, items: Iterable[Any]) -> list[Any]:
        listed = list(islice(items, MAX_OPERATIONS + 1))
        self._use(len(listed))
        return listed

    def _use(self, operations: int) -> None:
        self._used.operations += max(operations, 0)
        if self._used.operations > MAX_OPERATIONS:
            raise TooLong(f"the template is past the limit of {MAX_OPERATIONS:,} loop turns and calls")


def text_size(value: object) -> int:
    """About how many characters a value has, with all that is nested in it."""
    if isinstance(value, str | bytes):
        return len(value)
    items = list(value.values()) if isinstance(value, dict) else value
    return len(items) + sum(map(text_size, items)) if isinstance(items, list | tuple) else 1


def _through_filter(value: nodes.Node, name: str) -> nodes.Filter:
    return nodes.Filter(value, name, [], [], None, None, lineno=value.lineno)


def _check_characters(count: int) -> None:
    if count > MAX_CHARACTERS:
        raise TooLong(f"the template makes text past the limit of {MAX_CHARACTERS:,} characters")


def _check_bits(count: int) -> None:
    if count > MAX_BITS:
        raise RowError(f"the template makes a number past the limit of {MAX_BITS:,} bits")


def _widths(format_spec: str) -> int:
    return sum(map(int, re.findall("[0-9]+", format_spec)))


def _padding(_text: object, *arguments: object, **named: object) -> int:
    return sum(abs(width) for width in (*arguments, *named.values()) if isinstance(width, int))


def _printf_widths(text: object, *arguments: Any, **_: object) -> int:
    """The sum of the widths and precisions in a `%` format. A star takes its number from the arguments."""
    values, total = iter(arguments), 0
    for spec, kind in re.findall(r"%(?:\([^)]*\))?([-+ #0-9.*]*)(.)", str(text)):
        total += _widths(spec) + _padding(text, *islice(values, spec.count("*")))
        if kind != "%":
            next(values, None)
    return total


def _batch_filling(_items: object, linecount: int, fill_with: object = None) -> int:
    return min(linecount, 0) if fill_with is None else linecount  # `min` rejects text, which `batch` would ignore


def _indentation(text: object, width: object = 4, *_: object, **__: object) -> int:
    return (str(text).count("\n") + 1) * (width if isinstance(width, int) else text_size(width))


def _replacements(text: object, old: object, new: object, count: int | None = None) -> int:
    found = str(text).count(str(old))
    return (found if count is None or count < 0 else min(found, count)) * (len(str(new)) - len(str(old)))


# For each filter or string method that can make text much longer: from its arguments, the characters that it adds.
_ADDED_CHARACTERS: dict[str, Callable[..., int]] = {
    **dict.fromkeys(["center", "ljust", "rjust", "zfill"], _padding),
    "expandtabs": lambda text, tabsize=8: str(text).count("\t") * tabsize,
    "format": _printf_widths,
    "indent": _indentation,
    "join": lambda text, items: len(text) * len(items) if hasattr(items, "__len__") else 0,
    "replace": _replacements,
    "tojson": lambda value, indent=None: (str(value).count(",") + 1) * indent if isinstance(indent, int) else 0,
}
