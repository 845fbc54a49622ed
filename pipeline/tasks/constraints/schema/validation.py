"""Validates finished answers against the user's own schema, under its own draft, with the jsonschema package."""

import json
import re
from collections.abc import Callable, Iterator
from datetime import date
from fractions import Fraction
from functools import lru_cache, partial
from typing import Any

import regex
from jsonschema import FormatChecker, ValidationError, validators
from jsonschema.exceptions import best_match
from pydantic_core import SchemaError, SchemaValidator, core_schema
from referencing import Registry

from pipeline.errors import RowError, first_line

MAX_SECONDS = 1.0  # for one pattern on one string, as backtracking can take for ever
SPARE_FRAMES = 50

_DRAFTS: dict[str, Any] = {
    "draft-04": validators.Draft4Validator,
    "draft-06": validators.Draft6Validator,
    "draft-07": validators.Draft7Validator,
    "2019-09": validators.Draft201909Validator,
    "2020-12": validators.Draft202012Validator,
}
_DRAFT_7: dict[str, Any] = validators.Draft7Validator.VALIDATORS
# jsonschema has no entry for these keywords. Each maps to one that has an entry in just the same drafts.
_SAME_DRAFTS_AS = {"then": "if", "else": "if", "minContains": "dependentRequired", "maxContains": "dependentRequired"}
Errors = Iterator[ValidationError]


class Draft:
    """The draft that a schema declares. One that declares none may use the keywords of any."""

    def __init__(self, schema: dict[str, Any]) -> None:
        self.name = next((name for name in _DRAFTS if name in str(schema.get("$schema"))), None)
        self._stock = _DRAFTS[self.name or "2020-12"]
        self._keywords: dict[str, Any] = dict(self._stock.VALIDATORS)
        if not self.name:
            self._keywords |= {key: _DRAFT_7[key] for key in ("dependencies", "additionalItems")}
        self._keywords |= {key: check for key, check in _OVERRIDES.items() if key in self._keywords} | _BOUNDS
        if self._stock is not validators.Draft202012Validator:
            self._keywords["items"] = _DRAFT_7["items"]

    def checks(self, keyword: str, schema: dict[str, Any]) -> bool:
        """Whether the validator reads this keyword of this schema."""
        return _SAME_DRAFTS_AS.get(keyword, keyword) in self._keywords and keyword in dict(self._applicable(schema))

    def validator(self, linked: dict[str, Any]) -> Callable[[str], None]:
        """A function that raises `RowError` unless its JSON text is valid. `linked` has been through `link`."""
        # Without a metaschema, ids play no part. With an empty registry, nothing is fetched.
        kind = validators.create(
            {}, self._keywords, type_checker=self._stock.TYPE_CHECKER, applicable_validators=self._applicable
        )
        return partial(_validate, kind(linked, registry=Registry(), format_checker=_DATES))

    def _applicable(self, schema: Any) -> Any:
        """The keywords that count, with their values. Up to draft 7, those beside a `$ref` do not."""
        is_alone = "$ref" in schema and self.name in ("draft-04", "draft-06", "draft-07")
        return [("$ref", schema["$ref"])] if is_alone else schema.items()


@lru_cache(1024)
def searcher(pattern: str) -> Callable[[str], object]:
    """A function that searches a text for the pattern. Raises `ValueError` if it is no regex."""
    try:
        return partial(regex.compile(pattern).search, timeout=MAX_SECONDS)
    except (regex.error, RecursionError, OverflowError) as error:
        try:  # llguidance and Pydantic take Rust's syntax, such as \x{e9}
            return SchemaValidator(core_schema.str_schema(pattern=pattern)).isinstance_python
        except SchemaError:
            raise ValueError(first_line(error)) from None


def _validate(validator: Any, text: str) -> None:
    try:
        violation = best_match(validator.iter_errors(json.loads(text)))
    except Exception as error:  # jsonschema raises whatever an odd schema or value runs into
        raise RowError(f"the answer cannot be checked against the schema: {first_line(error):.200}") from None
    if violation:
        keyword, message = violation.validator or "false", violation.message
        if len(message) >= 200:
            message = f"{message[:80]} ... {message[-120:]}"
        raise RowError(f"the answer breaks the schema's {keyword!r} at {violation.json_path}: {message}")


def _matches(pattern: str, text: str) -> bool:
    try:
        return bool(searcher(pattern)(text))
    except TimeoutError:
        raise RowError(f"the pattern {pattern!r:.80} backtracks too much. Simplify it") from None


def _reference(validator: Any, reference: str, value: Any, schema: dict[str, Any]) -> Errors:
    """Stop a cycle while the stack has room. In jsonschema's Rust maps a `RecursionError` would become a panic."""
    _descend(SPARE_FRAMES)
    errors: Errors = _DRAFT_7["$ref"](validator, reference, value, schema)
    return errors  # not yielded, which would take a frame more at each level


def _descend(frames: int) -> None:
    if frames:
        _descend(frames - 1)


def _pattern(validator: Any, pattern: str, value: Any, schema: dict[str, Any]) -> Errors:
    if isinstance(value, str) and not _matches(pattern, value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _pattern_properties(validator: Any, patterns: dict[str, Any], value: Any, schema: dict[str, Any]) -> Errors:
    for name in value if isinstance(value, dict) else ():
        for pattern, subschema in patterns.items():
            if _matches(pattern, name):
                yield from validator.descend(value[name], subschema, path=name, schema_path=pattern)


def _additional_properties(validator: Any, subschema: Any, value: Any, schema: dict[str, Any]) -> Errors:
    if isinstance(value, dict):
        patterns = schema.get("patternProperties", ())
        rest = {name: value[name] for name in value if not any(_matches(pattern, name) for pattern in patterns)}
        listed = {"properties": schema.get("properties", {})}
        yield from _DRAFT_7["additionalProperties"](validator, subschema, rest, listed)


def _multiple_of(validator: Any, step: float, value: Any, schema: dict[str, Any]) -> Errors:
    """Check `multipleOf` in decimal. In floats, 19.99 is not a multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError(f"{value!r} is not a multiple of {step!r}")


def _items(validator: Any, items: Any, value: Any, schema: dict[str, Any]) -> Errors:
    draft = validators.Draft7Validator if isinstance(items, list) else validators.Draft202012Validator
    yield from draft.VALIDATORS["items"](validator, items, value, schema)


def _additional_items(validator: Any, subschema: Any, value: Any, schema: dict[str, Any]) -> Errors:
    if isinstance(schema.get("items"), list):
        yield from _DRAFT_7["additionalItems"](validator, subschema, value, schema)


def _bound(keyword: str, flag: str, validator: Any, bound: Any, value: Any, schema: dict[str, Any]) -> Errors:
    """Check a bound. Schemas of every draft write an exclusive one both ways: as a number, and as draft 4's flag."""
    if not isinstance(bound, bool):
        check = _DRAFT_7[flag if schema.get(flag) is True else keyword]
        yield from check(validator, bound, value, schema)


_BOUNDS: dict[str, Any] = {
    keyword: partial(_bound, keyword, flag)
    for inclusive, flag in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum"))
    for keyword in (inclusive, flag)
}
_OVERRIDES = {  # for cycles, a timeout on patterns, exact decimals, and tuples written in the style of any draft
    "$ref": _reference,
    "pattern": _pattern,
    "patternProperties": _pattern_properties,
    "additionalProperties": _additional_properties,
    "multipleOf": _multiple_of,
    "items": _items,
    "additionalItems": _additional_items,
}
_DATES = FormatChecker(())


@_DATES.checks("date", ValueError)
@_DATES.checks("date-time", ValueError)
def _is_in_the_calendar(value: object) -> bool:
    """The grammar enforces formats, but admits 29 February in every year, and the year 0."""
    if isinstance(value, str) and re.match(r"\d{4}-\d\d-\d\d", value):
        date.fromisoformat(value[:10])
    return True
