"""The keywords of `pipeline.run`, and options as Python values."""

import inspect
import json
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field, field_validator

import pipeline
from pipeline.app.keywords import KEYS, job_arguments
from pipeline.config.compose import load_options
from pipeline.errors import Refusal
from tests.support.jobs import steady


class Order(BaseModel):
    size: Literal["small", "large"] = Field(description="costs ${price}")
    gift: bool


def options_of(overrides=(), options=None, **keywords):
    return load_options(job_arguments(["hardware=cpu", "dataset=rows.csv", *overrides], keywords, options))


def test_every_keyword_is_in_the_signature():
    others = {"dataset", "overrides", "options", "progress", "config_dir"}
    assert inspect.signature(pipeline.run).parameters.keys() - others == KEYS.keys()


def test_keywords_are_the_command_lines_options(ask, run):
    rows = [{"review": "one", "team": "a"}, {"review": "two", "team": "b"}, {"review": "three", "team": "b"}]
    asked = ask(rows, template="Say: {{ review }}", system="Be brief.", max_tokens=5, temperature=1, limit=2)
    prompt = ["prompt.template=Say: {{ review }}", "prompt.system=Be brief."]
    expected = run(rows, *prompt, "sampling.max_tokens=5", "sampling.temperature=1", "dataset.limit=2")
    assert steady(asked.table) == steady(expected.table)

    asked = ask(rows, template="{{ review }}", choices=["a", "b"], gold="team")
    expected = run(rows, "prompt.template={{ review }}", "dag=classify", "classify.choices=[a,b]", "evaluate.gold=team")
    assert steady(asked.table) == steady(expected.table)


def test_a_pydantic_class_is_the_schema(ask, caplog):
    frame = ask(["one", "two"], schema=Order, max_tokens=200).to_pandas()
    assert [Order(**row) for row in frame["parsed"]] == list(map(Order.model_validate_json, frame["generated_text"]))
    assert not caplog.messages


@pytest.mark.parametrize(
    ("error", "said"), [(ValueError, "size (Value error, sold out)"), (OSError, "OSError: sold out")]
)
def test_answers_that_a_validator_rejects_are_counted(ask, caplog, error, said):
    class Stocked(Order):
        @field_validator("size")
        @classmethod
        def is_in_stock(cls, size):
            raise error("sold out")

    ask([None, "one", "two"], {"output.prefix": "a_"}, schema=Stocked, max_tokens=200)
    assert "rejects 2 of the answers" in caplog.messages[-1] and caplog.messages[-1].endswith(f"row 1: {said}")


def test_other_kinds_of_schema():
    @dataclass
    class Point:
        x: int

    def schema_of(schema):
        return json.loads(options_of(schema=schema).sampling.json_schema)

    assert schema_of(Order) == schema_of(Order.model_json_schema()) == Order.model_json_schema()
    assert schema_of(Point)["required"] == ["x"]
    assert schema_of(list[Order])["type"] == "array"
    assert options_of(schema=Path("order.json")).sampling.json_schema == "order.json"


PIECES = st.sampled_from(
    ["${x}", "${", "}", "\\", "???", ",", "'", '"', "007", "true", "null", "[", "\n", " ", "é", "="]
)


@settings(max_examples=3)
@given(st.lists(PIECES, min_size=1, max_size=4).map("".join))
@example("???")
@example("null")
@example("\\${x}\\n")
def test_text_stays_as_it_was_written(text):
    given = {"sampling.stop": [text], "prompt.chat_template_kwargs": {text: [text]}, "dag.tokenize.prefix": text}
    options = options_of(options=given, template=text, system=text, choices=[text, "x"], gold=text, model=text)
    assert {options.prompt.template, options.prompt.system, options.evaluate.gold, options.model.path} == {text}
    assert (options.classify.choices, options.sampling.stop) == ((text, "x"), (text,))
    assert json.loads(options.prompt.chat_template_kwargs) == {text: [text]}
    assert options.dag["tokenize"]["prefix"] == text


def test_options_take_groups_and_python_values():
    given = {"dag": "draft_then_judge", "speculation": "ngram", "sampling": {"n": np.int64(2), "top_k": None}}
    given |= {"output.path": Path("a b"), "output.keep": ("a", "b"), "dry_run": True, "cache.device_size": "1MiB"}
    texts = ["dag=draft_then_judge", "speculation=ngram", "sampling.n=2", "output.path=a b", "output.keep=[a,b]"]
    texts += ["dry_run=true", "cache.device_size=1MiB", "model=smollm2_135m"]
    assert options_of(options=given, model="smollm2_135m") == options_of(texts)
    assert options_of(model=Path("smollm2_135m")).model.path == "smollm2_135m"


def test_none_unsets_what_a_preset_has_set():
    assert load_options(job_arguments([], {}, {})).sampling.stop == ("\n",)
    assert load_options(job_arguments([], {}, {"sampling.stop": None})).sampling.stop is None


@pytest.mark.parametrize(
    "choices", [pd.Series(["a", "b", "a"]).unique(), {"b", "a"}, Enum("Team", {"A": "a", "B": "b"}), Literal["a", "b"]]
)
def test_choices_pick_the_dag(choices):
    assert options_of(choices=choices) == options_of(["dag=classify", "classify.choices=[a,b]"])


def test_choices_may_be_whole_numbers_and_booleans():
    assert options_of(choices=np.arange(1, 3)).classify.choices == ("1", "2")
    assert options_of(choices=[True, False]).classify.choices == ("True", "False")


def test_choices_leave_a_dag_that_is_named():
    arguments = job_arguments([], {"choices": ["a"]}, {"dag": "cascade"})
    assert [argument.value for argument in arguments if argument.key == "dag"] == ["cascade"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({"max_tokens": 1, "options": {"sampling.max_tokens": 1}}, "given twice, by max_tokens= and by options"),
        ({"model": "a", "overrides": ["+model.path=b"]}, "given twice, by overrides and by model="),
        ({"options": {"sampling": {"n": 1}, "sampling.n": 2}}, "sampling.n is given twice"),
        ({"options": {"dataset.path": "other.csv"}}, "Give one"),
        ({"options": {"sampling.max_token": 1}}, "Did you mean 'sampling.max_tokens'"),
        ({"options": {"max_tokens": 1}}, "max_tokens is not an option"),
        ({"options": {"dag": "clasify"}}, "Did you mean 'classify'"),
        ({"options": ["sampling.n=2"]}, "must be a mapping"),
        ({"options": {"sampling.n=2": 2}}, "Each must be an option's name"),
        ({"max_tokens": "3"}, "sampling.max_tokens should be a valid integer"),
        ({"template": Path("label.j2")}, "takes the text itself"),
        ({"choices": list[str]}, "cannot take this"),
        ({"options": {"sampling.logit_bias": {1: 2}}}, "not an option"),
        ({"template": len}, "cannot take this builtin"),
        ({"template": "\ud800"}, "not valid UTF-8"),
        ({"schema": Order(size="small", gift=True)}, "a schema may be a class"),
        ({"schema": Refusal}, "has no JSON schema"),
        ({"output": Path("answers.xlsx")}, r"call result.export\('answers.xlsx'\)"),
        ({"progress": "no"}, "True or False"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(Refusal, match=message):
        pipeline.run("rows.csv", **call)


def test_an_open_engine_takes_the_keywords(ask, tiny, tmp_path):
    with pipeline.open_engine([f"model={tiny}", "hardware=cpu", "prompt.system=Replaced."]) as engine:
        result = engine.run(["one"], system="Be brief.", choices=["a", "b"], output=tmp_path / "out", progress=False)
        with pytest.raises(TypeError, match="Did you mean 'template'"):
            engine.run(["one"], templat="{{ text }}")
    assert steady(result.table) == steady(ask(["one"], system="Be brief.", choices=["a", "b"]).table)


def test_only_the_keyword_form_prints_and_only_to_stderr(ask, run, capsys):
    run([{"text": "one"}])
    ask(["one"], progress=False)
    assert capsys.readouterr() == ("", "")
    ask(["one", None], progress=None)
    printed = capsys.readouterr()
    assert not printed.out
    assert "Writing to" in printed.err and "of which 1 failed" in printed.err
