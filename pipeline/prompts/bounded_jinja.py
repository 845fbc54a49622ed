"""A Jinja sandbox in which no cell's value can exhaust memory or time by accident."""

import threading
from collections.abc import Callable, Iterable, Mapping
from functools import partial, wraps
from itertools import islice
from typing import Any

from jinja2 import nodes
from jinja2.filters import make_attrgetter
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment, SandboxedFormatter

from pipeline.errors import RowError
from pipeline.prompts import growth
from pipeline.prompts.built import TooLong

MAX_CHARACTERS = 2**24
MAX_STEPS = 250_000
MAX_BITS = 2**14


class _Spent(threading.local):
    """On the row that this thread is rendering."""

    steps = 0
    characters = 0


class _Formatter(SandboxedFormatter):
    def format_field(self, value: Any, format_spec: str) -> Any:
        _check_characters(growth.widths(format_spec))
        return super().format_field(value, format_spec)


class BoundedEnvironment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["+", "*", "**", "%"])

    def __init__(self, filters: Mapping[str, Callable[..., Any]], **options: Any) -> None:
        super().__init__(finalize=self._print, **options)
        self._spent = _Spent()
        del self.globals["lipsum"]
        self.filters.update(filters)
        for name in ("center", "format", "indent", "replace", "tojson"):
            self._guard(name, partial(_check_call, name))
        self._guard("batch", lambda _, linecount, fill_with=None: self._step(linecount * (fill_with is not None)))
        self._guard("slice", lambda _, slices, fill_with=None: self._step(slices))
        self._guard("round", lambda _, precision=0, method=None: _check_bits(growth.bits("**", 10, abs(precision))))
        self.filters |= {"join": self._join, "_steps": self._steps}

    def renderer(self, tree: nodes.Template) -> Callable[[Mapping[str, Any]], str]:
        # The sandbox has no hook for loops or for `~`, so both go through filters.
        for loop in list(tree.find_all(nodes.For)):
            loop.iter = _filtered(loop.iter, "_steps")
        for concatenation in list(tree.find_all(nodes.Concat)):
            concatenation.nodes = [_filtered(nodes.List(concatenation.nodes), "join")]
        template = self.from_string(tree.set_environment(self))  # type: ignore[arg-type]
        template.globals = dict(template.globals)  # each row copies them, which is slow for a ChainMap

        def render(context: Mapping[str, Any]) -> str:
            self._spent.steps = self._spent.characters = 0
            try:
                return template.render(context)
            except RecursionError:
                raise RowError("the template recurses past Python's limit on depth") from None

        return render

    def as_text(self, value: object) -> str:
        return str(value)

    def concat(self, pieces: Iterable[str]) -> str:
        """Jinja gathers the output with it, and that of each macro and block."""
        kept, length = [], 0
        for piece in pieces:
            length += len(piece)
            _check_characters(length)
            kept.append(piece)
        return "".join(kept)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        _check_bits(growth.bits(operator, left, right))
        _check_characters(growth.of_operator(operator, left, right))
        return super().call_binop(context, operator, left, right)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._step(1)
        if isinstance(subject := getattr(function, "__self__", None), str) and function.__name__ in growth.OF_CALL:
            own = {key: value for key, value in kwargs.items() if key not in ("_loop_vars", "_block_vars")}
            _check_call(function.__name__, subject, *args, **own)
        return super().call(context, function, *args, **kwargs)

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        wrapped = super().wrap_str_format(value)
        if wrapped and value.__name__ == "format":
            return lambda *args, **kwargs: _Formatter(self).vformat(value.__self__, args, kwargs)
        return wrapped

    def _guard(self, name: str, check: Callable[..., None]) -> None:
        original = self.filters[name]
        hidden = int(hasattr(original, "jinja_pass_arg"))  # Jinja hands some filters a context first

        @wraps(original)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            check(*args[hidden:], **kwargs)
            return original(*args, **kwargs)

        self.filters[name] = guarded

    def _print(self, value: object) -> str:
        """Counted here too, as a macro holds all its pieces before it gathers them."""
        text = value if isinstance(value, str) else self.as_text(value)
        self._spent.characters += len(text)
        _check_characters(self._spent.characters)
        return text

    def _join(self, items: Iterable[Any], d: str = "", attribute: str | int | None = None) -> str:
        if attribute is not None:
            items = map(make_attrgetter(self, attribute), items)
        return self.concat(str(d) * bool(index) + self.as_text(item) for index, item in enumerate(self._steps(items)))

    def _steps(self, items: Iterable[Any]) -> list[Any]:
        listed = list(islice(items, MAX_STEPS + 1))
        self._step(len(listed))
        return listed

    def _step(self, count: int) -> None:
        self._spent.steps += max(count, 0)
        if self._spent.steps > MAX_STEPS:
            raise TooLong(f"the template is past the limit of {MAX_STEPS:,} loop turns and calls")


def _filtered(value: nodes.Node, name: str) -> nodes.Filter:
    return nodes.Filter(value, name, [], [], None, None, lineno=value.lineno)


def _check_call(name: str, /, *args: Any, **kwargs: Any) -> None:
    _check_characters(growth.OF_CALL[name](*args, **kwargs))


def _check_characters(count: int) -> None:
    if count > MAX_CHARACTERS:
        raise TooLong(f"the template makes text past the limit of {MAX_CHARACTERS:,} characters")


def _check_bits(count: int) -> None:
    if count > MAX_BITS:
        raise RowError(f"the template makes a number past the limit of {MAX_BITS:,} bits")
