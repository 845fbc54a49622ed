"""Schemas as people write them: what is ignored, what is enforced, and what is checked afterwards."""

import json
import random
from decimal import Decimal
from enum import Enum
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pyarrow as pa
import pytest
from pydantic import UUID4, BaseModel, Field

from pipeline.core import notices
from pipeline.tasks.constraints.schema import validation
from tests.tasks.support import FLAG, TEXT, WHOLE, Asking, Forbidden, compact, encode, record

DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
DRAFT_2019 = {"$schema": "https://json-schema.org/draft/2019-09/schema"}
DRAFT_2020 = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
WHOLES = {"type": "array", "items": WHOLE}
A_AND_B = {"type": "object", "properties": {"a": WHOLE, "b": WHOLE}}


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    indoor: bool


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    indoor: bool


class Size(Enum):
    SMALL = "s.m"
    LARGE = "l"


class Form(BaseModel):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    key: UUID4
    file: Path
    tags: set[str]
    counts: dict[Literal["a", "b"], int]
    sizes: dict[Size, bool]


class Bill(Form):
    price: Decimal


def answers_at_random(asking, count):
    """By a model that is keen to end its strings."""
    (quote,) = encode(asking.checkpoint, '"')
    rng = random.Random(0)

    def choose(_, allowed):
        return quote if quote in allowed and rng.random() < 0.5 else rng.choice(allowed)

    return [asking.answer(choose) for _ in range(count)]


def test_answers_to_pydantics_schemas_validate_there_too(checkpoint):
    asking = Asking(checkpoint, json_schema=Form.model_json_schema(), max_tokens=2000)
    answers = answers_at_random(asking, 25)
    forms = [Form.model_validate_json(answer["generated_text"]) for answer in answers if not answer["error"]]
    assert len(forms) > 15
    assert {type(form.pet) for form in forms} == {Cat, Dog}
    assert {key for form in forms for key in (*form.counts, *form.sizes)} == {"a", "b", *Size}

    schema = Bill.model_json_schema()
    answers = answers_at_random(Asking(checkpoint, json_schema=schema, max_tokens=2000), 10)
    texts = [answer["generated_text"] for answer in answers if not answer["error"]]
    assert texts
    for text in texts:
        jsonschema.validate(json.loads(text), schema)


def test_what_constrains_nothing_is_ignored_and_named(checkpoint, caplog):
    fields = record(age=WHOLE | {"format": "int32"}, mood=TEXT | {"emum": ["glad"]}, day=TEXT | {"format": "datetime"})
    fields["properties"]["note"] = TEXT | {"nullable": True, "x-order": 1, "description": "quiet"}
    asking = Asking(checkpoint, json_schema=DRAFT_4 | fields | {"id": "urn:a", "self": {"id": 1}, "if": TEXT})
    value = {"age": 2**40, "mood": "sad", "day": "", "note": ""}
    assert asking.saying(compact(value))["parsed"] == value
    assert caplog.messages == [
        "Warning: in the schema, 'if' at # is ignored. The schema declares draft-04, which does not read it there. "
        "Change or remove `$schema`.",
        "Warning: in the schema, 'emum' at #/properties/mood is ignored. Did you mean 'enum'?",
        "Warning: in the schema, the format 'datetime' at #/properties/day is ignored. Did you mean 'date-time'?",
        "Warning: in the schema, 'nullable' at #/properties/note is ignored. "
        'To allow null, list it as a type: ["string", "null"].',
        "Warning: these parts of the schema constrain nothing, and are ignored: 'id' at #, 'self' at #, "
        "the format 'int32' at #/properties/age.",
    ]


def test_warnings_about_the_schemas_of_rows_are_distinct_and_bounded(checkpoint, caplog):
    asking = Asking(checkpoint, ["schema"], json_schema_column="schema")
    for index in range(100):
        asking.spec_for({"schema": json.dumps({"title": str(index), f"vendor{index // 2}": 1})}, [])
    assert len(set(caplog.messages)) == len(caplog.messages) == notices.MAX_WARNINGS
    assert caplog.messages[-1].endswith("Further warnings about schemas are not shown.")


IF_A = {"if": {"required": ["a"]}, "then": {"properties": {"c": FLAG}, "required": ["c"]}}
SEALED = {"allOf": [A_AND_B], "unevaluatedProperties": False, "required": ["a"]}
# A schema, a valid answer, an answer that the grammar lets through, and one that it still forbids.
CHECKED = {
    "uniqueItems": (WHOLES | {"uniqueItems": True}, "[1,2]", "[1,1]", '["a"]'),
    "dependencies": (A_AND_B | {"dependencies": {"a": ["b"]}}, '{"a":1,"b":2}', '{"a":1}', '{"a":"x"}'),
    "dependentRequired": (A_AND_B | {"dependentRequired": {"a": ["c"]}}, '{"a":1,"c":2}', '{"a":1}', '{"d":1}'),
    "required-dependent": (A_AND_B | {"dependentSchemas": {"a": record(c=FLAG)}}, '{"a":1,"c":true}', '{"a":1}', "1"),
    "required-if": (A_AND_B | IF_A, '{"a":1,"c":true}', '{"a":1}', '{"a":1,"c":1}'),
    "required-allOf": (A_AND_B | {"allOf": [IF_A, IF_A]}, '{"a":1,"c":true}', '{"a":1}', '{"d":1}'),
    "pattern-ahead": (TEXT | {"pattern": r"^(?!(0|[)])+$)\d{2}$"}, '"01"', '"00"', '"ab"'),
    "pattern-behind": (TEXT | {"pattern": r"^\b[a-z]+(?<!s)\>$"}, '"cat>"', '"cats>"', '"CAT>"'),
    "pattern-backreference": (TEXT | {"pattern": r"^([ab])\1$"}, '"aa"', '"ab"', '"cc"'),
    "oneOf": ({"oneOf": [TEXT, TEXT | {"maxLength": 3}]}, '"long"', '"a"', "1"),
    "not": (TEXT | {"not": {"enum": ["no"]}}, '"yes"', '"no"', "1"),
    "contains": (WHOLES | {"contains": {"const": 1}}, "[2,1]", "[2]", '["a"]'),
    "maxContains": (WHOLES | {"contains": {"const": 1}, "maxContains": 1}, "[1]", "[1,1]", '["a"]'),
    "maxLength-names": (A_AND_B | {"required": ["cc"], "propertyNames": {"maxLength": 1}}, None, '{"cc":1}', "{}"),
    "minProperties-optional": (A_AND_B | {"minProperties": 2}, '{"a":1,"b":2}', '{"a":1}', '{"a":"x"}'),
    "minProperties-repeated": ({"type": "object", "minProperties": 2}, '{"a":1,"b":2}', '{"a":1,"a":2}', "{}"),
    "maxProperties-allOf": ({"allOf": [A_AND_B, {"maxProperties": 1}]}, '{"a":1}', '{"a":1,"b":2}', '{"a":"x"}'),
    "maximum": (WHOLE | {"minimum": 0, "maximum": 2**60}, str(2**60), str(2**60 + 1), "-1"),
    "exclusiveMaximum": ({"type": "number", "exclusiveMaximum": 1}, "0.9", "0." + "9" * 20, "1"),
    "multipleOf": ({"type": "number", "multipleOf": 1e-12}, "0.07", "1e-13", '"a"'),
    "minimum-patterns": ({"patternProperties": {"a": WHOLE, "b": WHOLE | {"minimum": 5}}}, '{"ab":5}', '{"ab":1}', "?"),
    "unevaluatedProperties": (SEALED, '{"a":1}', '{"a":1,"c":1}', "{}"),
    "format": (TEXT | {"format": "date"}, '"2024-02-29"', '"2023-02-29"', '"soon"'),
}


@pytest.mark.parametrize("case", CHECKED)
def test_what_the_grammar_cannot_enforce_is_checked_afterwards(checkpoint, case):
    schema, valid, breach, forbidden = CHECKED[case]
    asking = Asking(checkpoint, json_schema=record(field=schema))
    if valid:
        assert asking.saying(f'{{"field":{valid}}}')["error"] is None
    values = asking.saying(text := f'{{"field":{breach}}}')
    assert (values["generated_text"], values["parsed"], values["finish_reason"]) == (text, None, "stop")
    assert values["error"].startswith(f"decode: the answer breaks the schema's '{case.partition('-')[0]}' at $.field")
    with pytest.raises(Forbidden):
        asking.saying(f'{{"field":{forbidden}}}')


def test_the_user_learns_what_is_checked_afterwards_and_the_column_keeps_its_type(checkpoint, caplog):
    asking = Asking(checkpoint, json_schema=record(a=WHOLES | {"uniqueItems": True}) | {"allOf": [IF_A]})
    assert asking.types["parsed"] == pa.struct({"a": pa.list_(pa.int64()), "c": pa.bool_()})
    assert caplog.messages == [
        "Warning: these parts of the schema are checked after generating, and a breach fails its row: "
        "'if' at #/allOf/0, 'then' at #/allOf/0, 'uniqueItems' at #/properties/a."
    ]


def refers(reference, **more):
    return record(a={"$ref": reference}) | more


def tree(child):
    return {"type": "object", "properties": {"a": child}}


NESTED_ID = {"$id": "inner.json", "$ref": "#/$defs/b", "$defs": {"b": FLAG}}
ROOT = {"$ref": "#"}
ENFORCED = {
    "exclusive flag": (DRAFT_4 | WHOLE | {"minimum": 1, "exclusiveMinimum": True}, "2", "1"),
    "inclusive flag": (WHOLE | {"maximum": 1, "exclusiveMaximum": False}, "1", "2"),
    "flag in a later draft": (DRAFT_7 | WHOLE | {"minimum": -5, "exclusiveMinimum": True}, "0", "-5"),
    "number in draft 4": (DRAFT_4 | WHOLE | {"exclusiveMinimum": 1}, "2", "1"),
    "tuple in a later draft": (DRAFT_2020 | {"type": "array", "items": [FLAG, WHOLE]}, "[true,1]", "[1]"),
    "idle additionalItems": (DRAFT_4 | {"type": "array", "items": True, "additionalItems": False}, "[1]", "1"),
    "id": (DRAFT_4 | refers("#b", definitions={"a b": FLAG | {"id": "#b"}}), '{"a":true}', '{"a":1}'),
    "anchor": (refers("#b", **{"$defs": {"b": FLAG | {"$anchor": "b"}}}), '{"a":true}', '{"a":1}'),
    "own address": (refers("urn:a#/$defs/b", **{"$id": "urn:a", "$defs": {"b": FLAG}}), '{"a":true}', '{"a":1}'),
    "inner id": (refers("inner.json", **{"$defs": {"b": WHOLE, "c": NESTED_ID}}), '{"a":true}', '{"a":1}'),
    "stray id": (record(a={"id": "a", "$ref": "#/$defs/b"}) | {"$defs": {"b": FLAG}}, '{"a":true}', '{"a":1}'),
    "dynamicRef": (tree({"$dynamicRef": "#node"}) | {"$dynamicAnchor": "node"}, '{"a":{}}', '{"a":1}'),
    "recursiveRef": (DRAFT_2019 | tree({"$recursiveRef": "#"}), '{"a":{}}', '{"a":1}'),
    "recursion beside a type": (tree(ROOT | {"type": "object"}), '{"a":{"a":{}}}', '{"a":{"b":1}}'),
    "recursion in allOf": (tree({"allOf": [ROOT, record(b=FLAG)]}), '{"a":{"a":{"b":true},"b":true}}', '{"a":{}}'),
    "recursion in a condition": (tree(A_AND_B | {"if": {"required": ["b"]}, "then": ROOT}), '{"a":{"b":1}}', "1"),
    "reference to false": (tree({"$ref": "#/$defs/b"}) | {"$defs": {"b": False}}, "{}", '{"a":1}'),
    "never": ({"anyOf": [{"not": {}}, FLAG]}, "true", "1"),
    "names": ({"type": "object", "propertyNames": {"enum": ["a", "b."]}}, '{"b.":1,"a":1}', '{"bb":1}'),
    "pattern of names": ({"type": "object", "propertyNames": {"pattern": "^x"}}, '{"x1":1}', '{"y":1}'),
    "length of names": ({"type": "object", "propertyNames": {"maxLength": 2}}, '{"ab":1}', '{"abc":1}'),
    "unevaluated": ({"type": "array", "prefixItems": [FLAG], "unevaluatedItems": False}, "[true]", "[true,1]"),
    "decimal step": (DRAFT_7 | {"items": ROOT, "multipleOf": 0.01}, "[19.99,0.07]", "[0.001]"),
    "Rust's regex": (TEXT | {"pattern": r"^\p{Lu}\x{e9}$"}, '"Ré"', '"ré"'),
    "whole float": (TEXT | {"maxLength": 1.0}, '"a"', '"ab"'),
}


@pytest.mark.parametrize("case", ENFORCED)
def test_each_drafts_spelling_is_enforced(checkpoint, case):
    schema, valid, forbidden = ENFORCED[case]
    asking = Asking(checkpoint, json_schema=schema)
    assert asking.saying(valid)["error"] is None
    with pytest.raises(Forbidden):
        asking.saying(forbidden)


def test_an_answer_is_checked_under_the_draft_that_its_schema_declares(checkpoint):
    schema = {"definitions": {"b": WHOLES}, "$ref": "#/definitions/b", "uniqueItems": True}
    assert Asking(checkpoint, json_schema=DRAFT_7 | schema).saying("[1,1]")["error"] is None
    assert "'uniqueItems'" in Asking(checkpoint, json_schema=DRAFT_2020 | schema).saying("[1,1]")["error"]


def test_a_check_that_cannot_end_fails_its_row(checkpoint, monkeypatch):
    monkeypatch.setattr(validation, "MAX_SECONDS", 0.01)
    asking = Asking(checkpoint, json_schema=TEXT | {"pattern": "^(?=(a|a)+$)"})
    assert "backtracks too much" in asking.saying(f'"{"a" * 60}!"')["error"]
    assert "cannot be checked" in Asking(checkpoint, json_schema=TEXT | {"not": ROOT}).saying('"a"')["error"]


def test_a_cycle_fails_its_row_wherever_the_stack_runs_out(checkpoint):
    asking = Asking(checkpoint, json_schema=TEXT | {"not": ROOT})

    def error_at(depth):
        return error_at(depth - 1) if depth else asking.saying('"a"')["error"]

    assert all("cannot be checked" in error_at(depth) for depth in range(12))
