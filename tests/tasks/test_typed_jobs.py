"""Whole jobs under schemas, on the tiny model."""

import csv
import json
import re

import jsonschema
import pytest

import pipeline
from pipeline.errors import Refusal
from pipeline.tasks.constraints.grammar import Matcher
from tests.support.checkpoints import byte_tokenizer, save_tiny
from tests.tasks.support import FLAG, TEXT, WHOLE, record

SHORT, SMALL = TEXT | {"maxLength": 4}, WHOLE | {"minimum": -20, "maximum": 300}
PET = {"oneOf": [record(kind={"const": "cat"}, lives=SMALL), record(kind={"const": "dog"}, name=SHORT)]}
VARIED = [
    record(name=SHORT, age=SMALL, member=FLAG),
    {"type": "array", "items": {"enum": ["a", 'q"', 1, None]}, "minItems": 2, "maxItems": 4},
    record(day=TEXT | {"format": "date"}, code=TEXT | {"pattern": r"^[A-Z]{2}-\d{3}$"}),
    record(share={"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}, step=SMALL | {"multipleOf": 7}),
    record(pet={"$ref": "#/$defs/pet"}) | {"$defs": {"pet": PET}},
    record(value=FLAG, rest={"anyOf": [{"$ref": "#"}, {"type": "null"}]}),
    {"type": "array", "prefixItems": [FLAG, TEXT | {"minLength": 2, "maxLength": 3}], "items": False},
    {"type": "object", "properties": {"größe": {"type": ["boolean", "null"]}, "b": SHORT}},
    {"type": "object", "patternProperties": {"^k[0-9]$": FLAG}, "additionalProperties": False, "maxProperties": 3},
    {"allOf": [SMALL, {"exclusiveMaximum": 10}]},
]
INVOICE = "Invoice 1042\nFrom: Harbor Paper Co.\nDate: 3 March 2025\nTotal: $120.50"
MOSTLY_KEYS = record(**{f"is_the_{name}_mentioned": FLAG for name in ("price", "delivery", "quality")})


def inline(schema):
    return f"sampling.json_schema={json.dumps(schema)}"


def test_every_row_that_stops_is_valid(run):
    rows = [{"text": f"Row {index}", "schema": json.dumps(VARIED[index % len(VARIED)])} for index in range(200)]
    table = run(rows, "sampling.json_schema_column=schema", "sampling.temperature=1", "sampling.max_tokens=80").table
    stopped = [row for row in table.to_pylist() if row["finish_reason"] == "stop"]
    for row in stopped:
        jsonschema.validate(json.loads(row["parsed"]), json.loads(row["schema"]))
        assert row["error"] is None
    assert len({row["schema"] for row in stopped}) == len(VARIED)
    assert len(stopped) > 160
    assert len({row["generated_text"] for row in stopped}) > 100


@pytest.mark.parametrize("whitespace", ["natural", "compact"])
def test_forced_tokens_save_half_the_steps(run, monkeypatch, whitespace):
    rows = [{"text": "a"}, {"text": "b"}]
    settings = inline(MOSTLY_KEYS), "sampling.max_tokens=200", f"sampling.json_whitespace={whitespace}"
    forced = run(rows, *settings)
    monkeypatch.setattr(Matcher, "forced", lambda _: [])
    stepwise = run(rows, *settings)
    assert forced.table["generated_tokens"] == stepwise.table["generated_tokens"]
    assert 2 * forced.metrics["steps"] <= stepwise.metrics["steps"]


def favour_whitespace(input_ids, scores):
    scores[0, [198, 220]] += 100  # a newline and a space
    return scores


def test_whitespace_is_bounded_and_an_answer_cut_short_is_an_error(run):
    assert byte_tokenizer().decode([198, 220]) == "\n "
    settings = inline(record(a=FLAG, b=FLAG, c=SMALL)), f"sampling.processors=[{__name__}.favour_whitespace]"
    (whole,) = run([{"text": "a"}], *settings, "sampling.max_tokens=200").table.to_pylist()
    assert (whole["finish_reason"], whole["parsed"]) == ("stop", json.loads(whole["generated_text"]))
    assert 1 < max(map(len, re.findall(r"\s+", whole["generated_text"]))) <= 10

    (tight,) = run(
        [{"text": "a"}], *settings, "sampling.max_tokens=40", "sampling.json_whitespace=compact"
    ).table.to_pylist()
    assert json.dumps(tight["parsed"], separators=(",", ":")) == tight["generated_text"]

    result = run([{"text": "a"}], *settings, "sampling.max_tokens=5")
    (cut,) = result.table.to_pylist()
    assert (cut["finish_reason"], cut["generated_text"], cut["parsed"]) == ("length", whole["generated_text"][:5], None)
    assert "raise sampling.max_tokens" in cut["error"]
    assert result.metrics["rows_failed"] == 1


@pytest.mark.slow
def test_a_real_model_gives_the_same_answer_under_a_schema(tmp_path):
    prompt = f"{INVOICE}\n\nWho is the vendor? Reply in JSON, with the key vendor."
    settings = "model=smollm2_360m", inline(record(vendor=TEXT)), "sampling.max_tokens=40", f"output.path={tmp_path}"
    assert pipeline.run([{"text": prompt}], settings).table["parsed"].to_pylist() == [{"vendor": "Harbor Paper Co."}]


def think_briefly(input_ids, scores):
    """Opens a thought after the prompt "?", tries to end the turn, and closes the thought after two letters."""
    wishes = {1: [260], 2: [258, 64], 3: [258, 65], 4: [261]}.get(input_ids.shape[1], [])
    for rank, token in enumerate(wishes):
        scores[0, token] += 200 - 100 * rank
    return scores


def test_a_model_thinks_freely_and_then_follows_the_schema(run, tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"])
    settings = f"model={save_tiny(tmp_path / 'thinker', tokenizer=tokenizer)}", "prompt.chat=false"
    settings += inline(record(a=FLAG)), f"sampling.processors=[{__name__}.think_briefly]", "sampling.max_tokens=80"
    (row,) = run([{"text": "?"}], *settings).table.to_pylist()
    assert (row["reasoning"], row["finish_reason"], list(row["parsed"])) == ("ab", "stop", ["a"])
    assert json.loads(row["generated_text"]) == row["parsed"]


def test_settings_come_from_the_cells_of_a_csv_file(run, tmp_path):
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        cells = [("text", "Limit", "heat"), ("a", "", ""), ("a", "7", "0"), ("a", "7", "5"), ("a", "lots", "")]
        csv.writer(file).writerows(cells)
    table = run(tmp_path / "rows.csv", "sampling.max_tokens_column=limit", "sampling.temperature_column=heat").table
    usual, longer, hot, _ = table["generated_tokens"].to_pylist()
    assert (len(usual), len(longer), longer[:4]) == (4, 7, usual)
    assert hot != longer
    assert table["error"].to_pylist()[:3] == [None] * 3
    assert "'Limit' should be a whole number" in table["error"][3].as_py()


def test_a_changed_schema_file_is_another_job(run, tmp_path):
    settings = f"sampling.json_schema={tmp_path}/schema.json", f"output.path={tmp_path}/kept", "sampling.max_tokens=20"
    (tmp_path / "schema.json").write_text(json.dumps({"enum": ["a"]}))
    assert run([{"text": "a"}], *settings).table["parsed"].to_pylist() == ["a"]
    (tmp_path / "schema.json").write_text(json.dumps({"enum": ["b"]}))
    with pytest.raises(Refusal, match="json_schema"):
        run([{"text": "a"}], *settings)
