"""Resolves the references within a schema, in the style of any draft. Nothing is ever fetched.

The `referencing` package reads ids by the rules of one draft, so it fails on schemas that mix drafts, as many do.
"""

from collections.abc import Iterator
from typing import Any
from urllib.parse import quote, unquote, urljoin

from pipeline.tasks.constraints.schema.keywords import DEPENDENCIES, NAMED_SCHEMAS

_BASE = "https://schema.invalid/root"  # the base URI of a schema with no id. `urljoin` needs a scheme that it knows
_DATA = ("const", "enum", "default", "example", "examples")
_KEYED_BY_NAME = (*NAMED_SCHEMAS, *DEPENDENCIES, "$defs", "definitions")


def link(root: dict[str, Any]) -> None:
    """Rewrite each reference to an id or an anchor as a `$ref` with a JSON pointer from the root.

    One that leads nowhere stays as it is, since no answer may need it. Each `$schema` is removed, as jsonschema would
    go back to its own validator there.
    """
    schemas = list(_schemas(root))
    pointers: dict[str, str] = {}
    for schema, pointer, base in schemas:
        pointers.setdefault(base, pointer)
        own_id = _id(schema).partition("#")[2]
        for anchor in (own_id, schema.get("$anchor"), schema.get("$dynamicAnchor")):
            if anchor and isinstance(anchor, str):
                pointers.setdefault(f"{base}#{anchor}", pointer)

    root_base = schemas[0][2]
    for schema, _, base in schemas:
        schema.pop("$schema", None)
        # A dynamic reference goes to the outermost schema with its anchor, which is the root if that has one.
        if "$ref" not in schema and "$dynamicRef" in schema:
            schema["$ref"] = schema.pop("$dynamicRef")
            if schema["$ref"] == f"#{root.get('$dynamicAnchor')}":
                base = root_base
        if "$ref" not in schema and "$recursiveRef" in schema:
            schema["$ref"] = schema.pop("$recursiveRef")
            if root.get("$recursiveAnchor"):
                base = root_base
        if isinstance(reference := schema.get("$ref"), str):
            schema["$ref"] = _from_root(reference, base, pointers, root)


def find(root: dict[str, Any], pointer: str) -> Any:
    """The value at a JSON pointer such as `#/$defs/Order`. Raises `LookupError`."""
    start, *segments = unquote(pointer).split("/")
    if start != "#":
        raise LookupError(pointer)
    found: Any = root
    try:
        for segment in segments:
            found = found[int(segment) if isinstance(found, list) else segment.replace("~1", "/").replace("~0", "~")]
    except (TypeError, ValueError):
        raise LookupError(pointer) from None
    return found


def _from_root(reference: str, base: str, pointers: dict[str, str], root: dict[str, Any]) -> str:
    address, _, fragment = reference.partition("#")
    document = _join(base, address)
    if fragment and not fragment.startswith("/"):
        return pointers.get(f"{document}#{fragment}", reference)
    try:
        find(root, pointer := pointers[document] + fragment)
    except LookupError:
        return reference  # Many schemas give every property an id, and still mean "#/definitions" as the root's.
    return pointer


def _schemas(root: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str, str]]:
    """Each object that may be a schema, with its pointer and its base URI. A parent comes before its children."""
    pending: list[tuple[Any, str, str, bool]] = [(root, "#", _BASE, True)]
    while pending:
        value, pointer, base, is_schema = pending.pop()
        has_keywords = is_schema and isinstance(value, dict)
        if has_keywords:
            base = _join(base, _id(value).partition("#")[0])
            yield value, pointer, base
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(child, dict | list) and not (has_keywords and key in _DATA):
                segment = quote(str(key).replace("~", "~0").replace("/", "~1"), safe="$")
                pending.append((child, f"{pointer}/{segment}", base, not (has_keywords and key in _KEYED_BY_NAME)))


def _id(schema: dict[str, Any]) -> str:
    name = schema.get("$id", schema.get("id"))
    return name if isinstance(name, str) else ""


def _join(base: str, address: str) -> str:
    try:
        return urljoin(base, address)
    except ValueError:  # not a URI, so only its own spelling refers to it
        return address
