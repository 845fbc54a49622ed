"""The Lark grammar of a JSON schema. It also decides which whitespace and escapes the model may write."""

import json
import re
from typing import Any, Literal

from pipeline.tasks.constraints.schema.arrow_type import depth, shape_of
from pipeline.tasks.constraints.schema.keywords import walk

Whitespace = Literal["natural", "compact"]

INDENT, MAX_INDENTS = 4, 8  # spaces for each level, and the most levels that may be indented


def json_value(closed: dict[str, Any], whitespace: Whitespace) -> str:
    """The body of a Lark rule for a schema that `close_objects` has closed."""
    options: dict[str, Any] = {"whitespace_flexible": False, "coerce_one_of": True}
    if whitespace == "natural":
        # A gap is a space, or one line break and an indent. Without a bound, a weak model pads for ever.
        widest = INDENT * min(depth(shape_of(closed)) + 1, MAX_INDENTS)
        options["whitespace_pattern"] = rf" | ?\r?\n[ \t]{{0,{widest}}}"

    # With \u escapes a model can repeat a listed key with another type. Only control characters need them.
    if whitespace == "natural" and not any(map(_has_listed_and_other_keys, walk(closed))):
        options["json_allow_general_unicode_escapes"] = True  # or a model that begins \u00e9 must go on with \n
    elif not re.search(r"\\(u00|x)[017]", json.dumps(closed)):
        options["json_allowed_escapes"] = 'nrbtf\\"'
    return f"%json {json.dumps(closed | {'x-guidance': options})}"


def _has_listed_and_other_keys(schema: dict[str, Any]) -> bool:
    is_open = schema.get("additionalProperties") is not False
    return is_open and any(schema.get(key) for key in ("properties", "patternProperties", "required"))
