"""Models that think before they answer, with each way of tokenising the tags."""

import numpy as np
import pytest

from pipeline.core.masks import unpacked
from tests.support.checkpoints import CHAT_TEMPLATE
from tests.tasks.support import FLAG, Asking, Forbidden, byte_level, describe, encode, record, sentencepiece

TAGS = ["<think>", "</think>"]
SCHEMA, ANSWER = record(a=FLAG), '{"a":true}'
TURN = "<|im_start|>assistant\n"
MENTIONS_TAGS = CHAT_TEMPLATE + "{# </think> #}"


@pytest.fixture(scope="module", params=["special", "ordinary", "several", "sentencepiece"])
def thinker(request, tmp_path_factory):
    tokenizer = sentencepiece() if request.param == "sentencepiece" else byte_level()
    if request.param != "several":
        (tokenizer.add_special_tokens if request.param == "special" else tokenizer.add_tokens)(TAGS)
    template = MENTIONS_TAGS if request.param == "several" else CHAT_TEMPLATE
    return describe(tmp_path_factory.mktemp("thinker"), tokenizer, template)


def parts(values):
    return values["reasoning"], values["generated_text"]


def test_reasoning_is_detected_unless_the_option_says(thinker, checkpoint):
    assert "reasoning" in Asking(thinker).types
    assert "reasoning" not in Asking(thinker, reasoning=False).types
    assert "reasoning" not in Asking(checkpoint).types
    assert parts(Asking(checkpoint, reasoning=True).saying("\n<think>a</think>b")) == ("a", "b")


@pytest.mark.parametrize("sampling", [{}, {"json_schema": SCHEMA}, {"regex": r'\{"a":\w+\}'}])
def test_the_reasoning_is_free_whoever_opens_it(thinker, sampling):
    asking, rest = Asking(thinker, **sampling), f"not JSON: é </thin\n</think>\n\n{ANSWER}"
    expected = ("not JSON: é </thin", ANSWER)
    assert parts(asking.saying(f"<think>\n{rest}", TURN)) == expected
    assert parts(asking.saying(rest, f"{TURN}<think>\n")) == expected
    assert parts(asking.saying(ANSWER, TURN)) == (None, ANSWER)


def test_the_schema_binds_the_answer_and_the_turn_cannot_end_before_it(thinker):
    asking = Asking(thinker, json_schema=SCHEMA)
    assert asking.saying(f"<think>so</think>\n\n{ANSWER}", TURN)["parsed"] == {"a": True}
    for text in ("<think>so</think>\n\nyes", "<think>so", "<think>so<s>", "yes"):
        with pytest.raises(Forbidden):
            asking.saying(text, TURN)


def test_only_the_last_turn_of_the_prompt_counts(thinker):
    asking, thinking = Asking(thinker, json_schema=SCHEMA), f"<think>so</think>\n\n{ANSWER}"
    for cell in TAGS:
        assert parts(asking.saying(thinking, f"{cell}<|im_end|>{TURN}")) == ("so", ANSWER)
    closed = f"{TURN}<think>\n\n</think>\n\n"
    assert parts(asking.saying(ANSWER, closed)) == (None, ANSWER)
    with pytest.raises(Forbidden):
        asking.saying(thinking, closed)
    prompt = encode(thinker, closed)
    assert asking.spec_for({}, np.array(prompt, np.int32)) == asking.spec_for({}, prompt)


def test_a_token_may_run_past_the_closing_tag_only_into_the_gap(tmp_path):
    asking = Asking(describe(tmp_path, byte_level([">Ċ", ">y"]), MENTIONS_TAGS), json_schema=SCHEMA)
    assert parts(asking.saying(f"x>y</think>\n\n{ANSWER}", "<think>")) == ("x>y", ANSWER)
    constraint = asking.spec_for({}, encode(asking.checkpoint, "<think>")).constraints.constraint()
    for token in encode(asking.checkpoint, "</think"):
        constraint.accept(token)
    allowed = unpacked(constraint.allowed(), asking.checkpoint.architecture.vocabulary_size)
    assert [allowed[encode(asking.checkpoint, text)[0]] for text in (">\n", ">y")] == [True, False]


def test_reasoning_cut_short(thinker):
    plain = Asking(thinker, max_tokens=12).saying("<think>" + "x" * 20, TURN)
    assert (set(plain["reasoning"]), plain["generated_text"]) == ({"x"}, "")
    bound = Asking(thinker, max_tokens=12, json_schema=SCHEMA).saying("<think>" + "x" * 20, TURN)
    assert (
        plain["error"]
        == bound["error"]
        == (
            "decode: the thought was cut short after 12 tokens: raise sampling.max_tokens, "
            "bound the thought with sampling.max_reasoning_tokens, or set prompt.thinking=false"
        )
    )


@pytest.mark.parametrize("stop", [".", "\n", "<image>"])
def test_stops_apply_only_to_the_answer(thinker, stop):
    asking, kept = Asking(thinker, stop=stop), f"<think>a{stop}b</think>\n\nyes"
    values = asking.saying(f"{kept}{stop}more", TURN)
    assert parts(values) == (f"a{stop}b".replace("<image>", ""), "yes")
    assert values["generated_tokens"][:-1] == encode(thinker, kept)
    reading = asking.spec_for({}, encode(thinker, TURN)).output.parser
    assert reading.reply(values["generated_tokens"]) == encode(thinker, kept)
