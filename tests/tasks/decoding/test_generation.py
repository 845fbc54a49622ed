"""Settings that differ by row, and the tokens that a follow-up turn continues from."""

import json
from decimal import Decimal

import pyarrow as pa
import pytest

from pipeline.core.options import SamplingOptions
from pipeline.errors import Refusal, RowError
from tests.tasks.support import FLAG, TEXT, Asking, byte_level, describe, encode, record, sentencepiece

SETTINGS = ["max_tokens", "temperature", "stop", "json_schema"]


@pytest.fixture(scope="module")
def by_row(checkpoint):
    columns = {f"{name}_column": name for name in SETTINGS}
    return Asking(checkpoint, [name.upper() for name in SETTINGS], max_tokens=50, temperature=0.5, **columns)


def test_a_missing_column_is_refused_with_the_nearest(checkpoint):
    with pytest.raises(Refusal, match=r"sampling\.stop_column names 'stopp'.* Did you mean 'stops'"):
        Asking(checkpoint, ["text", "stops"], stop_column="stopp")


@pytest.mark.parametrize(
    ("setting", "cells", "expected"),
    [
        ("max_tokens", [7, 7.0, " 7", "7.0", Decimal(7)], 7),
        ("max_tokens", [None, "", " ", float("nan")], 50),
        ("temperature", [0, "0", 0.0], 0),
        ("stop", ["\n", ["\n"], '["\\n"]'], ("\n",)),
        ("stop", ['["'], ('["',)),
        ("stop", [None, "", []], None),
    ],
)
def test_cells_of_any_format(by_row, setting, cells, expected):
    assert by_row.generation.columns == [name.upper() for name in SETTINGS]
    specs = [by_row.spec_for({setting.upper(): cell}, []) for cell in cells]
    assert getattr(specs[0].sampling, setting) == expected
    assert len({spec[:3] for spec in specs}) == 1  # so that duplicates merge


@pytest.mark.parametrize(
    ("column", "cells"),
    [
        ("MAX_TOKENS", ["many", 0, 1.5, True, [1], 10**400, "inf"]),
        ("TEMPERATURE", ["0,7", -1, "nan"]),
        ("STOP", [5, [""], [None], "<image>\n", "\ud800"]),
        ("JSON_SCHEMA", ["{", "[]", 5, b"{}", '{"not":{}}', '{"const":"\ud800"}', "[" * 10**5]),
    ],
)
def test_a_bad_cell_names_its_column(by_row, column, cells):
    for cell in cells:
        with pytest.raises(RowError, match=f"^'{column}' ") as error:
            by_row.spec_for({column: cell}, [])
        pa.array([str(error.value)])


def test_a_row_cannot_have_both_a_schema_and_a_stop(by_row):
    with pytest.raises(RowError, match="cannot be combined with 'STOP'"):
        by_row.spec_for({"STOP": "}", "JSON_SCHEMA": "{}"}, [])


def test_each_row_follows_its_own_schema(by_row):
    schemas = [record(a=FLAG), record(b={"const": None}), {"enum": ["x"]}]
    in_a_struct = pa.array(schemas).to_pylist()
    for cells in (map(json.dumps, schemas), in_a_struct):
        for cell, text in zip(cells, ['{"a":true}', '{"b":null}', '"x"'], strict=True):
            assert by_row.saying(text, cells={"JSON_SCHEMA": cell})["parsed"] == text
    assert by_row.saying("free")["parsed"] is None


def test_a_row_never_names_a_file_or_code(by_row, tmp_path):
    (path := tmp_path / "schema.json").write_text(json.dumps(TEXT))
    with pytest.raises(RowError, match="is not JSON"):
        by_row.spec_for({"JSON_SCHEMA": str(path)}, [])
    with pytest.raises(RowError, match="is not JSON"):
        by_row.spec_for({}, [], SamplingOptions(json_schema=str(path)))
    assert by_row.spec_for({}, [], SamplingOptions(processors="json.dumps")).constraints.processor is None


def test_a_reply_keeps_the_very_tokens_that_the_model_chose(tmp_path):
    checkpoint = describe(tmp_path, byte_level(["ca", "tdog", "td"]))
    c, a, t, tdog, end = (encode(checkpoint, text)[0] for text in ("c", "a", "t", "tdog", "<|im_end|>"))
    assert Asking(checkpoint).spec_for({}, []).output.parser.reply([c, a, end]) == [c, a]
    assert Asking(checkpoint, stop="do").spec_for({}, []).output.parser.reply([c, a, tdog]) == [c, a, t]
    assert Asking(checkpoint, stop="atd").spec_for({}, []).output.parser.reply([c, a, tdog]) == [c]
    spec = Asking(checkpoint, ["s"], stop_column="s").spec_for({"s": "o"}, [])
    assert spec.output.parser.reply([c, a, tdog]) == [c, a, *encode(checkpoint, "td")]


def test_the_rest_of_a_reply_gains_no_space(tmp_path):
    checkpoint = describe(tmp_path, sentencepiece(["▁a", "bc"]))
    tokens = encode(checkpoint, "a猫bc")
    reply = Asking(checkpoint, stop="c").spec_for({}, []).output.parser.reply(tokens)
    assert (reply[:-1], checkpoint.tokenizer.decode(reply)) == (tokens[:-1], "a猫b")
