"""The `parsed` column: its type, and that its values are the model's."""

import json
from enum import Enum
from typing import Any, Literal

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pydantic import BaseModel, Field

from pipeline.errors import RowError
from pipeline.tasks.constraints.schema.arrow_type import parse
from tests.tasks.support import FLAG, TEXT, WHOLE, Asking, compact, record

NUMBER = {"type": "number"}


class Colour(Enum):
    RED = "red"
    BLUE = "blue"


class Line(BaseModel):
    price: float
    parts: list["Line"]


class Order(BaseModel):
    kind: Literal["order"]
    colour: Colour = Field(description="beside a $ref")
    count: int | None
    size: int | float
    first: Line | None
    pair: tuple[int, int]
    either: int | str
    extra: dict[str, Any]
    note: str = ""


def stored(tmp_path, kind, value):
    """As DuckDB reads it from Parquet. The journal's format must hold it too."""
    table = pa.table({"parsed": pa.array([value, None], kind)})
    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as writer:
        writer.write_table(table)
    assert pa.ipc.open_stream(sink.getvalue()).read_all() == table
    pq.write_table(table, tmp_path / "part.parquet")
    assert pq.read_table(tmp_path / "part.parquet").to_pylist() == table.to_pylist()
    return duckdb.read_parquet(str(tmp_path / "part.parquet")).fetchall()[0][0]


def test_a_pydantic_model_becomes_a_struct(checkpoint, tmp_path):
    asking = Asking(checkpoint, json_schema=Order.model_json_schema())
    text, whole, number = pa.string(), pa.int64(), pa.float64()
    line = pa.struct({"price": number, "parts": pa.list_(text)})
    kinds = text, text, whole, number, line, pa.list_(whole), text, text, text
    assert asking.types["parsed"] == pa.struct(zip(Order.model_fields, kinds, strict=True))

    part = {"price": 2, "parts": []}
    order = {"kind": "order", "colour": "red", "count": None, "size": 3, "first": {"price": 1.5, "parts": [part]}}
    order |= {"pair": [1, -2], "either": "7", "extra": {"k": [None]}}
    as_text = {"first": {"price": 1.5, "parts": [compact(part)]}, "either": '"7"', "extra": '{"k":[null]}'}
    parsed = asking.saying(compact(order))["parsed"]
    assert stored(tmp_path, asking.types["parsed"], parsed) == order | as_text | {"note": None}


KEPT_AS_TEXT = [
    ({"type": "object"}, '{"a":1,"a":1e999,"b":123456789012345678901234567890}'),
    ({"type": "object", "properties": {}, "additionalProperties": False}, "{}"),
    (record(a=WHOLE) | {"additionalProperties": True}, '{"a":1,"more":2}'),
    (record(a=WHOLE) | {"patternProperties": {"^x": FLAG}, "additionalProperties": False}, '{"a":1,"x1":true}'),
    (record(id=WHOLE, ID=WHOLE), '{"id":1,"ID":2}'),
    (record(**{"": WHOLE}), '{"":1}'),
    ({"anyOf": [record(a=FLAG), record(b=FLAG)]}, '{"b":true}'),
    ({"allOf": [record(a=FLAG), record(b=FLAG)]}, '{"a":true,"b":true}'),
    ({"enum": [1, True]}, "true"),
    ({}, '[1,"]"]'),
]


@pytest.mark.parametrize(("schema", "text"), KEPT_AS_TEXT, ids=range(len(KEPT_AS_TEXT)))
def test_what_no_struct_holds_is_kept_as_the_model_wrote_it(checkpoint, schema, text):
    asking = Asking(checkpoint, json_schema=record(value=schema, after=FLAG))
    assert asking.saying(f'{{"value":{text},"after":true}}')["parsed"] == {"value": text, "after": True}


@pytest.mark.parametrize(
    ("schema", "kind", "value"),
    [
        (TEXT, pa.string(), 'null,"\n'),
        ({"type": ["integer", "null"]}, pa.int64(), -(2**63)),
        ({"enum": [0, 2.5]}, pa.float64(), 0),
        (FLAG, pa.bool_(), False),
        ({"type": "null"}, pa.string(), None),
        ({"type": "array", "items": record(a=FLAG)}, pa.list_(pa.struct({"a": pa.bool_()})), [{"a": True}] * 2),
        ({"properties": {"a.b c": FLAG}}, pa.struct({"a.b c": pa.bool_()}), {"a.b c": True}),
    ],
)
def test_a_root_gets_its_own_type(checkpoint, tmp_path, schema, kind, value):
    asking = Asking(checkpoint, json_schema=schema)
    values = asking.saying(compact(value))
    assert (asking.types["parsed"], values["error"]) == (kind, None)
    assert stored(tmp_path, kind, values["parsed"]) == value


def test_a_deep_or_multiplying_schema_still_gives_a_column(checkpoint, tmp_path):
    deep, value = FLAG, True
    for _ in range(45):
        deep, value = {"type": "array", "items": deep}, [value]
    asking = Asking(checkpoint, json_schema=deep)
    assert "true" in str(stored(tmp_path, asking.types["parsed"], asking.saying(compact(value))["parsed"]))

    twice = {str(n): {"properties": {key: {"$ref": f"#/$defs/{n + 1}"} for key in "ab"}} for n in range(40)}
    asking = Asking(checkpoint, json_schema={"$defs": twice | {"40": FLAG}, "$ref": "#/$defs/0"})
    assert len(str(asking.types["parsed"])) < 10**5


@pytest.mark.parametrize(
    ("schema", "text"),
    [(WHOLE, str(2**63)), (WHOLE, "9" * 4400), (NUMBER, str(2**53 + 1)), (NUMBER, "1e999"), (NUMBER, "1e-999")],
    ids=range(5),
)
def test_a_number_that_does_not_fit_fails_its_row(checkpoint, schema, text):
    values = Asking(checkpoint, json_schema=schema, max_tokens=5000).saying(text)
    assert (values["generated_text"], values["parsed"]) == (text, None)
    assert "does not fit" in values["error"]


def test_what_python_or_arrow_cannot_hold_is_a_row_error():
    assert parse('"\\ud83e\\udd8a"', "string") == json.loads('"\\ud83e\\udd8a"')
    with pytest.raises(RowError, match="surrogate"):
        parse('"\\ud83e"', "string")
    with pytest.raises(RowError, match="too deeply"):
        parse("[" * 10**6, "json")


def test_an_answer_cut_short_keeps_its_text_and_names_the_mend(checkpoint):
    values = Asking(checkpoint, json_schema=WHOLE, max_tokens=2).saying("123")
    assert (values["finish_reason"], values["generated_text"], values["parsed"]) == ("length", "12", None)
    assert values["error"] == "decode: the JSON was cut short after 2 tokens: raise sampling.max_tokens"
    assert "regex was cut short" in Asking(checkpoint, regex="a+", max_tokens=2).saying("aaa")["error"]
