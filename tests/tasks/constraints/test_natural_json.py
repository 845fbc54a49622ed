"""Under a schema or a regex, the model writes and sees the tokens that it would have written without one."""

import json
import re

import pytest
from tokenizers import pre_tokenizers

from tests.tasks.support import (
    FLAG,
    TEXT,
    WHOLE,
    Asking,
    Forbidden,
    byte_level,
    compact,
    describe,
    record,
    sentencepiece,
)

ORDER = record(name=TEXT, lines={"type": "array", "items": record(count=WHOLE, extra={"type": "object"})})
VALUE = {"name": 'a: "b", c', "lines": [{"count": 1, "extra": {"k": [" ", {}]}}, {"count": 2, "extra": {}}]}
LAYOUTS = {
    "one line": json.dumps(VALUE),
    "two spaces": json.dumps(VALUE, indent=2),
    "four spaces": json.dumps(VALUE, indent=4),
    "tabs and CRLF": json.dumps(VALUE, indent="\t").replace("\n", "\r\n"),
    "spaces everywhere": json.dumps(VALUE, indent=1, separators=(", ", " : ")),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_model_keeps_its_layout_and_parsed_does_not_depend_on_it(checkpoint, layout):
    values = Asking(checkpoint, json_schema=ORDER, max_tokens=999).saying(LAYOUTS[layout])
    strict = Asking(checkpoint, json_schema=ORDER, json_whitespace="compact")
    assert (values["generated_text"], values["error"]) == (LAYOUTS[layout], None)
    assert values["parsed"] == strict.saying(compact(VALUE))["parsed"]
    assert values["parsed"]["lines"][0]["extra"] == '{"k":[" ",{}]}'
    with pytest.raises(Forbidden):
        strict.saying(LAYOUTS[layout])


@pytest.mark.parametrize("gap", ["  ", "\n\n", "\n" + " " * 9, "\n \n"])
def test_a_gap_is_one_space_or_one_indented_line(checkpoint, gap):
    with pytest.raises(Forbidden):
        Asking(checkpoint, json_schema=record(a=FLAG)).saying(f'{{{gap}"a":true}}')


def test_a_model_may_escape_letters(checkpoint):
    value = {"name": "Café 🦊"}
    assert Asking(checkpoint, json_schema=record(name=TEXT)).saying(json.dumps(value))["parsed"] == value


@pytest.mark.parametrize("tokenizer", [byte_level, sentencepiece])
def test_a_forced_run_stops_where_a_longer_token_would_change_it(tmp_path, tokenizer):
    """Alone, `abc"` is `ab`, `c"`. But `":` takes the quote, and then `bc` is merged before `ab` can be."""
    checkpoint = describe(tmp_path, tokenizer(['":', 'c"', "bc", "ab"]))
    tokens = Asking(checkpoint, json_schema=record(xyzabc=FLAG)).saying('{"xyzabc": true}')["generated_tokens"]
    assert {"bc", '":'} < set(checkpoint.tokenizer.convert_ids_to_tokens(tokens))


def test_forced_line_breaks_are_split_as_they_are_before_a_word(tmp_path):
    tokenizer = byte_level(["ĊĊ"])
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    checkpoint = describe(tmp_path, tokenizer)
    asking = Asking(checkpoint, regex=r"Verdict\n\n(yes|no|)")
    assert asking.spec_for({}, []).constraints.constraint().forced() == checkpoint.tokenizer.encode("Verdict")
    assert asking.saying("Verdict\n\nyes")["num_generated_tokens"] == len("Verdict\n\nyes") + 1
    assert asking.saying("Verdict\n\n")["num_generated_tokens"] == len("Verdict") + 2
    assert all(re.fullmatch(r"Verdict\n\n(yes|no|)", asking.at_random(seed)["generated_text"]) for seed in range(9))
