"""Checks that a schema is well formed, and normalises the part that a grammar can enforce.

A normalised schema has no annotations and no booleans but `false`, and each `$ref` names an entry of the root's
`$defs`. So llguidance never meets an unknown keyword, which it would skip silently, nor a reference to elsewhere.
"""

from typing import Any

from pipeline.errors import suggestion
from pipeline.tasks.constraints.schema import keywords
from pipeline.tasks.constraints.schema.diagnostics import Diagnostics
from pipeline.tasks.constraints.schema.keywords import Schema, definition_name
from pipeline.tasks.constraints.schema.loading import Unenforceable
from pipeline.tasks.constraints.schema.references import find
from pipeline.tasks.constraints.schema.unsupported_keywords import replace_unsupported
from pipeline.tasks.constraints.schema.validation import Draft, searcher

MAX_LEVELS = 48
# llguidance follows references by recursion, and overflows the stack somewhere below 2,000 levels.
MAX_LEVELS_THROUGH_REFERENCES = 400
LARGEST_EXACT = 2**53  # llguidance holds numbers as float64

_VALUE_TYPES = keywords.ENFORCED | keywords.CHECKED


class Normalizer:
    """Normalises a schema whose references `references.link` has rewritten. Raises `Unenforceable`."""

    def __init__(self, root: dict[str, Any], draft: Draft, diagnostics: Diagnostics) -> None:
        self._root, self._draft, self._diagnostics = root, draft, diagnostics
        # Each `$ref`'s target, with its union's discriminator. Its index here is its name in `$defs`.
        self._targets: list[tuple[str, str | None]] = [("#", None)]
        self._reference_level = 0  # the depth of the deepest `$ref` in the current definition

    def normalized(self) -> dict[str, Any]:
        definitions, levels = {}, 0
        for index, (pointer, tag) in enumerate(self._targets):  # the list grows as references are found
            self._reference_level = 0
            definition = definitions[str(index)] = self._normalize(find(self._root, pointer), pointer, 1)
            if definition and tag in definition.get("properties", ()) and tag not in definition.get("required", ()):
                definition["required"] = [*definition.get("required", ()), tag]
            levels += self._reference_level
            if levels > MAX_LEVELS_THROUGH_REFERENCES:
                raise Unenforceable(f"has too many definitions that use $ref in turn, such as {pointer}")
        normalized = {"$ref": f"{keywords.DEFS_PREFIX}0", "$defs": definitions}
        replace_unsupported(normalized, self._diagnostics)
        _check_finite(definitions, self._diagnostics)
        return normalized

    def _normalize(self, schema: Any, at: str, level: int, tag: str | None = None) -> Schema:
        if isinstance(schema, bool):
            return schema and {}
        if not isinstance(schema, dict):
            raise Unenforceable(f"has {schema!r:.40} at {at}, where a schema belongs")
        if level > MAX_LEVELS:
            raise Unenforceable(f"is nested more than {MAX_LEVELS} levels deep at {at}")
        normalized = self._keywords(schema, at)
        for key, value in normalized.items():
            where = f"{at}/{key}"
            if key in (*keywords.ONE_SCHEMA, *keywords.ONE_CHECKED_SCHEMA, *keywords.UNEVALUATED):
                normalized[key] = self._normalize(value, where, level + 1)
            elif key in keywords.LISTED_SCHEMAS:
                own_tag = _discriminator(schema) if key == "oneOf" else None
                normalized[key] = [
                    self._normalize(item, f"{where}/{index}", level + 1, own_tag) for index, item in enumerate(value)
                ]
            elif key in keywords.NAMED_SCHEMAS:
                normalized[key] = {name: self._normalize(value[name], f"{where}/{name}", level + 1) for name in value}
            elif key in keywords.DEPENDENCIES:
                needs = {name: {"required": need} if isinstance(need, list) else need for name, need in value.items()}
                normalized[key] = {name: self._normalize(needs[name], f"{where}/{name}", level + 1) for name in needs}
            elif key == "$ref":
                self._reference_level = max(self._reference_level, level)
                normalized[key] = self._reference(value, tag, at)
        self._diagnostics.place(normalized, at)
        return normalized

    def _reference(self, pointer: str, tag: str | None, at: str) -> str:
        if (pointer, tag) not in self._targets:
            try:
                find(self._root, pointer)
            except LookupError:
                if pointer.startswith("#"):
                    raise Unenforceable(f"has the $ref {pointer!r} at {at}, which points to nothing") from None
                hint = f"Nothing is fetched: put its target under #/$defs, and refer to that at {at}"
                raise Unenforceable(f"has the $ref {pointer!r}. {hint}") from None
            self._targets.append((pointer, tag))
        return f"{keywords.DEFS_PREFIX}{self._targets.index((pointer, tag))}"

    def _keywords(self, schema: dict[str, Any], at: str) -> dict[str, Any]:
        """The keywords of one schema that constrain an answer, as draft 2020-12 spells them."""
        kept: dict[str, Any] = {}
        for key, value in _modernized(schema).items():
            if _constrains_nothing(key, value):
                continue
            if key not in _VALUE_TYPES:
                self._diagnostics.ignore_unknown(key, at)
            elif key in keywords.CHECKED and not self._draft.checks(key, schema):
                hint = f" The schema declares {self._draft.name}, which does not read it there."
                self._diagnostics.ignore(repr(key), at, f"{hint} Change or remove `$schema`.")
            elif key == "format" and value not in (*keywords.FORMATS, *keywords.UUID_PATTERNS):
                self._diagnostics.ignore(f"the format {value!r:.40}", at, suggestion(str(value), keywords.FORMATS))
            elif problem := _problem(key, value):
                raise Unenforceable(f"has {key!r} at {at}, which {problem}")
            elif key in keywords.BOUNDS and abs(value) > LARGEST_EXACT:
                self._diagnostics.check_afterwards(key, at)
            else:
                kept[key] = int(value) if key in keywords.COUNTS else value
        if kept.get("format") in keywords.UUID_PATTERNS:
            kept.setdefault("pattern", keywords.UUID_PATTERNS[kept["format"]])
            kept["format"] = "uuid"

        # llguidance admits a whole number that is an exclusive bound when the range holds no other.
        low, high = (kept.get(f"exclusive{end.title()}", kept.get(end)) for end in ("minimum", "maximum"))
        if low is not None and high is not None and 0 < high - low < 1:
            for key, inwards in (("exclusiveMinimum", 1), ("exclusiveMaximum", -1)):
                if kept.get(key, 0.5) % 1 == 0:
                    kept[key] += inwards * (high - low) / 10**6
        return kept


def _modernized(schema: dict[str, Any]) -> dict[str, Any]:
    """A copy without the older spellings of a tuple and of an exclusive bound."""
    modern = dict(schema)
    if isinstance(modern.get("items"), list):
        modern["prefixItems"], modern["items"] = modern["items"], modern.pop("additionalItems", True)
    for bound, flag in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(modern.get(flag), bool) and modern.pop(flag) and bound in modern:
            modern[flag] = modern.pop(bound)
    return modern


def _discriminator(union: dict[str, Any]) -> str | None:
    """The key by which Pydantic picks a union's member. It requires the key even if the member has a default."""
    discriminator = union.get("discriminator")
    name = discriminator.get("propertyName") if isinstance(discriminator, dict) else None
    # A union with further keywords is left as it is written, so that stored results keep their grammar.
    is_bare = len(union["oneOf"]) > 1 and all(key == "oneOf" or key not in keywords.ENFORCED for key in union)
    return name if isinstance(name, str) and is_bare else None


def _constrains_nothing(key: str, value: Any) -> bool:
    is_extension = key.startswith("x-") and key != "x-guidance"
    return key in keywords.ANNOTATIONS or is_extension or (key in ("uniqueItems", "nullable") and value is False)


def _problem(key: str, value: Any) -> str | None:
    """Why this value is not valid for this keyword, or None."""
    if key == "required" and isinstance(value, bool):
        return f"cannot be {value}. List the required keys on the object that has them"
    is_numeric = key in keywords.BOUNDS + keywords.COUNTS
    if not isinstance(value, _VALUE_TYPES[key]) or (is_numeric and isinstance(value, bool)):
        return f"cannot be {value!r:.40}"
    if (key in keywords.COUNTS and (value < 0 or value % 1)) or (key == "multipleOf" and value <= 0):
        return f"cannot be {value}"
    if key in ("required", "type") and not all(isinstance(name, str) for name in value):
        return "must list names in quotes"
    if key == "type" and (wrong := {*([value] if isinstance(value, str) else value)} - {*keywords.TYPES}):
        return f"cannot be enforced. Invalid type: {min(wrong):.40}. The types are {', '.join(keywords.TYPES)}"
    if key in ("const", "enum") and _largest_number(value) > LARGEST_EXACT:
        return "cannot be enforced exactly beyond 2**53"
    for pattern in [value] if key == "pattern" else value if key == "patternProperties" else ():
        try:
            searcher(pattern)
        except ValueError as error:
            return f"is not a regex: {error}"
    return None


def _largest_number(value: Any) -> float:
    """The largest magnitude of a number in a JSON value. It does not recurse, as the value may be deeply nested."""
    values = [value]
    for item in values:
        if isinstance(item, dict | list):
            values += item.values() if isinstance(item, dict) else item
    return max((abs(item) for item in values if isinstance(item, int | float)), default=0)


def _check_finite(definitions: dict[str, Schema], diagnostics: Diagnostics) -> None:
    """Raise `Unenforceable` if the root requires a recursive `$ref`, so that no finite value fits it."""
    finite: set[str] = set()

    def endless(schema: Schema) -> Schema | None:
        """The `$ref`, if any, by which this schema needs a definition that is not known to end."""
        if not schema:  # llguidance judges `false`
            return None
        if "$ref" in schema and definition_name(schema) not in finite:
            return schema
        needed = list(schema.get("allOf", ()))
        if schema.get("type", "object") == "object":
            needed += [schema.get("properties", {}).get(name) for name in schema.get("required", ())]
        if schema.get("type") == "array":
            needed += [*schema.get("prefixItems", ()), schema.get("items")][: schema.get("minItems", 0)]
        causes = [endless(part) for part in needed]
        for key in ("anyOf", "oneOf"):
            if (of_branches := [endless(branch) for branch in schema.get(key, ())]) and all(of_branches):
                causes.append(of_branches[0])
        return next(filter(None, causes), None)

    while found := {name for name, schema in definitions.items() if name not in finite and not endless(schema)}:
        finite |= found
    if cause := endless(definitions["0"]):
        raise Unenforceable(
            f"has a $ref at {diagnostics.where(cause)} that requires itself, so no answer could end. "
            "Make it optional or nullable"
        )
