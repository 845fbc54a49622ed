"""What a schema or a regex admits, and which are refused."""

import json
import re
import sys
from types import SimpleNamespace

import jsonschema
import pytest

from pipeline.core.masks import unpacked
from pipeline.errors import Refusal
from tests.tasks.support import (
    FLAG,
    TEXT,
    WHOLE,
    Asking,
    Forbidden,
    byte_level,
    compact,
    describe,
    encode,
    record,
    sentencepiece,
)

LIST = {"type": "array", "items": WHOLE}


@pytest.fixture(scope="module", params=[byte_level, sentencepiece])
def either(request, tmp_path_factory):
    return describe(tmp_path_factory.mktemp("either"), request.param())


def nested(levels):
    return record(a=nested(levels - 1)) if levels else FLAG


def chain(links):
    definitions = {f"d{index}": record(a={"$ref": f"#/$defs/d{index + 1}"}) for index in range(links)}
    return {"$defs": definitions | {f"d{links}": FLAG}, "$ref": "#/$defs/d0"}


REFUSED = [
    (record(a=TEXT | {"pattern": "(a"}), "'pattern' at #/properties/a, which is not a regex"),
    ({"not": {"patternProperties": {"*": FLAG}}}, "'patternProperties' at #/not, which is not a regex"),
    (record(a=WHOLE | {"multipleOf": 0}), "'multipleOf' at #/properties/a, which cannot be 0"),
    (record(a=LIST | {"uniqueItems": "yes"}), "'uniqueItems' at #/properties/a"),
    ({"not": {"$ref": "urn:elsewhere"}}, "Nothing is fetched.* at #/not"),
    (record(a=record(b=TEXT | {"minLength": 2, "maxLength": 1})), "at #/properties/a/properties/b: Unsatisfiable"),
    ({"$ref": "other.json#/a"}, r"\$ref 'other.json#/a'. Nothing is fetched"),
    ({"$ref": "#/$defs/absent"}, "at #, which points to nothing"),
    (record(a=TEXT, again={"$ref": "#"}), "at #/properties/again that requires itself"),
    ({"properties": {"a": TEXT, "b": {"$ref": "#"}}, "required": ["a", "b"]}, "requires itself"),
    (record(a=WHOLE | {"minimum": 5, "maximum": 2}), "at #/properties/a: .*'a' is unsatisfiable"),
    ({"enum": []}, "Unsatisfiable"),
    ({"const": 2**60 + 1}, "'const' .* exactly"),
    ({"enum": [[2**70]]}, "'enum' .* exactly"),
    ({"const": "\ud800"}, "not JSON"),
    ({"maximum": float("inf")}, "not JSON"),
    ({"type": "text"}, "Invalid type: text"),
    ({"type": [["string"]]}, "'type'"),
    ({"properties": ["a"]}, "'properties' at #, which cannot be"),
    ({"properties": {"a": "string"}}, "'string' at #/properties/a, where a schema belongs"),
    (record(a=TEXT | {"required": True}), "'required'"),
    (nested(60), "nested more than"),
    (chain(1500), "too many definitions"),
    (TEXT | {"description": "x" * 2**20}, "larger than 1 MiB"),
]


@pytest.mark.parametrize(("schema", "message"), REFUSED, ids=range(len(REFUSED)))
def test_a_schema_that_cannot_be_enforced_is_refused(checkpoint, schema, message):
    with pytest.raises(Refusal, match=f"^sampling.json_schema .*{message}") as refusal:
        Asking(checkpoint, json_schema=json.dumps(schema))
    assert "\n" not in str(refusal.value)


def test_a_forced_run_without_end_is_refused(checkpoint):
    schema = record(a={"type": "array", "items": {"const": 1}, "minItems": 10**7})
    with pytest.raises(Refusal, match=r"at #/properties/a: .*Too many items"):
        Asking(checkpoint, json_schema=schema, json_whitespace="compact")


@pytest.mark.parametrize(
    ("regex", "message"),
    [
        ("(", "unclosed group"),
        (r"(a)\1", "backreferences"),
        (r"\bx", "lookarounds"),
        (r"[^\s\S]", "no text"),
        ("a\\", "lone backslash"),
    ],
)
def test_a_regex_that_cannot_be_enforced_is_refused(checkpoint, regex, message):
    with pytest.raises(Refusal, match=f"^sampling.regex cannot be enforced: [^\n]*{message}[^\n]*$"):
        Asking(checkpoint, regex=regex)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"json_schema": TEXT, "regex": "a"}, "json_schema cannot be combined with sampling.regex"),
        ({"json_schema": TEXT, "ignore_eos": True}, "sampling.ignore_eos"),
        ({"regex": "a", "stop": "b"}, "sampling.stop"),
        ({"json_schema": TEXT, "stop_column": "c"}, "sampling.stop_column"),
        ({"json_schema_column": "c", "regex": "a"}, "json_schema_column cannot"),
        ({"logprobs_mode": "processed"}, "needs sampling.logprobs"),
    ],
)
def test_senseless_combinations_are_refused(checkpoint, settings, message):
    with pytest.raises(Refusal, match=message):
        Asking(checkpoint, ["c"], **settings)


def test_a_schema_is_known_by_its_content_in_json_or_yaml(checkpoint, tmp_path):
    schema = {"enum": ["yes", "no", "2024-01-01", 1.5, True, None]}
    (tmp_path / "a.json").write_text(json.dumps(schema, indent=2), encoding="utf-8-sig")
    (tmp_path / "a.yaml").write_text("enum: [yes, no, 2024-01-01, 15e-1, true, null]")
    for name in ("a.json", "a.yaml"):
        identity = Asking(checkpoint, json_schema=str(tmp_path / name)).generation.identity
        assert identity == {"sampling.json_schema": compact(schema)}
    assert Asking(checkpoint).generation.identity == {}


def test_a_file_that_holds_no_schema_is_refused(checkpoint, tmp_path):
    aliases = "".join(f"a{level + 1}: &a{level + 1} [{f'*a{level},' * 9}]\n" for level in range(12))
    files = {
        "absent.json": (None, "cannot be read"),
        "cut.json": ('{"type":', "cannot be read"),
        "list.json": ("[]", "must be a JSON object"),
        "code.yaml": ("type: !!python/name:os.getcwd", "cannot be read"),
        "aliases.yaml": (f"a0: &a0 {'x' * 999}\n{aliases}", "larger than"),
    }
    for name, (content, message) in files.items():
        if content:
            (tmp_path / name).write_text(content)
        with pytest.raises(Refusal, match=message):
            Asking(checkpoint, json_schema=str(tmp_path / name))


BASE = {"$ref": "#/$defs/base"}
EXTENDED = record(plain=BASE, more={"allOf": [BASE, record(b=FLAG)]}) | {"$defs": {"base": record(a=FLAG)}}
OPEN = record(a=WHOLE) | {"additionalProperties": TEXT}


@pytest.mark.parametrize(
    ("schema", "admitted", "forbidden"),
    [
        (record(a=FLAG), '{"a": true}', '{"a":  true}'),
        (record(a=FLAG), '{"a":true}', '{"a":true,"b":1}'),
        (OPEN, '{"a":1,"b":"x"}', r'{"a":1,"\u0061":"x"}'),
        (EXTENDED, '{"plain":{"a":true},"more":{"a":true,"b":true}}', '{"plain":{"a":true,"b":true}'),
        ({"properties": {"a": FLAG}, "required": ["b"]}, '{"b":1}', "7"),
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}, "0.001", "0"),
        ({"type": "number", "minimum": -1.5, "exclusiveMaximum": -1}, "-1.001", "-1"),
        ({"type": "array", "items": [FLAG], "additionalItems": False, "uniqueItems": False}, "[true]", "[true,1]"),
        (record(title=FLAG, **{"not": FLAG}) | {"title": "A", "x-note": 1}, '{"title":true,"not":true}', "{}"),
        (chain(190), '{"a":' * 190 + "true" + "}" * 190, "{}"),
    ],
    ids=range(10),
)
def test_what_a_schema_admits(checkpoint, schema, admitted, forbidden):
    asking = Asking(checkpoint, json_schema=schema, max_tokens=2000)
    assert asking.saying(admitted)["error"] is None
    with pytest.raises(Forbidden):
        asking.saying(forbidden)


def test_forced_text_is_spelled_exactly(either):
    value = {"a b": "<image> <|im_end|> ▁ e\u0301 猫\n\x01"}
    values = Asking(either, json_schema={"const": value}).at_random(0)
    assert json.loads(values["generated_text"]) == value
    assert values["generated_tokens"][-1] == either.tokenizer.eos_token_id


@pytest.mark.parametrize("regex", [r" ?a{1,3}", r"  a|b", r"^\d{2}/[é猫]$", "(?i)no|", r"\s\s?"])
def test_the_text_matches_the_regex_whatever_the_tokenizer_does_with_spaces(either, regex):
    asking = Asking(either, regex=regex)
    texts = {asking.at_random(seed)["generated_text"] for seed in range(30)}
    assert len(texts) > 1
    assert all(re.fullmatch(regex, text) for text in texts)


def test_a_sentencepiece_model_may_start_with_its_usual_space(tmp_path):
    checkpoint = describe(tmp_path, sentencepiece())
    asking = Asking(checkpoint, json_schema=record(a=FLAG, b=TEXT | {"maxLength": 3}))
    values = asking.saying('{"a":true,"b":" a"}')
    assert checkpoint.tokenizer.convert_ids_to_tokens(values["generated_tokens"][0]) == "▁{"
    assert (values["generated_text"], values["parsed"]) == ('{"a":true,"b":" a"}', {"a": True, "b": " a"})
    for seed in range(20):
        jsonschema.validate(json.loads(asking.at_random(seed)["generated_text"]), record(a=FLAG, b=TEXT))


def test_each_end_token_may_end_an_answer_and_no_other_control_token_is_allowed(checkpoint):
    constraint = Asking(checkpoint, regex="(?s).+").spec_for({}, []).constraints.constraint()
    size = checkpoint.architecture.vocabulary_size
    assert not any(unpacked(bytes(constraint.allowed()), size)[256:])
    constraint.accept(*encode(checkpoint, "a"))
    allowed = {token for token, bit in enumerate(unpacked(bytes(constraint.allowed()), size)) if bit and token >= 256}
    assert allowed == checkpoint.end_tokens == set(encode(checkpoint, "<s><|im_end|>"))


def test_plain_generation_does_not_load_llguidance(checkpoint, monkeypatch):
    monkeypatch.setitem(sys.modules, "pipeline.tasks.constraints.grammar", None)
    assert Asking(checkpoint).saying("a")["generated_text"] == "a"
    with pytest.raises(ImportError):
        Asking(checkpoint, regex="a")


def test_a_speech_model_takes_no_constraint(checkpoint, monkeypatch):
    monkeypatch.setattr(checkpoint, "media", SimpleNamespace(transcription=True))
    with pytest.raises(Refusal, match=r"sampling\.regex does not apply to a speech model"):
        Asking(checkpoint, regex="a")
