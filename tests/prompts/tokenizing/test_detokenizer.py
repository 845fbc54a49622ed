import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from pipeline.errors import Refusal
from pipeline.prompts.tokenizing.detokenizer import Detokenizer
from tests.support.checkpoints import IMAGE, byte_tokenizer

BYTES = byte_tokenizer().backend_tokenizer
FALLBACK = Tokenizer(models.BPE({f"<0x{byte:02X}>": byte for byte in range(256)}, [], byte_fallback=True))
FALLBACK.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)])


def text_of(detokenizer, tokens):
    return detokenizer.cut(detokenizer.decode(tokens))


def stopping_at(tokenizer, stops, ends):
    return Detokenizer(tokenizer, stops, ends, skips_special=True, continues=False)


def until_stopped(detokenizer, tokens):
    return next((tokens[:n] for n in range(1, len(tokens) + 1) if detokenizer.reached_stop(tokens[:n])), tokens)


@pytest.mark.parametrize(("stops", "expected"), [(["td"], "ca"), (["og", "do"], "cat"), (["do", "og"], "cat")])
def test_the_earliest_stop_wins_across_and_inside_tokens(stops, expected):
    tokenizer = Tokenizer(models.WordLevel({"ca": 0, "tdog": 1, "fish": 2}))
    tokenizer.decoder = decoders.Fuse()
    detokenizer = stopping_at(tokenizer, stops, frozenset())
    assert until_stopped(detokenizer, [0, 1, 2]) == [0, 1]
    assert text_of(detokenizer, [0, 1]) == expected


@pytest.mark.parametrize("tokenizer", [BYTES, FALLBACK])
def test_bytes_cut_at_every_length(tokenizer):
    tokens = tokenizer.encode("naïve 猫 🦊").ids
    detokenizer = stopping_at(tokenizer, ["zz"], frozenset())
    for length in range(len(tokens) + 1):
        assert text_of(detokenizer, tokens[:length]).encode() == tokenizer.decode(tokens[:length]).encode()
    assert text_of(detokenizer, tokens) == "naïve 猫 🦊"


@given(st.text("a 猫🦊", max_size=30), st.text("a 猫🦊", min_size=1, max_size=3), st.sampled_from([BYTES, FALLBACK]))
def test_a_stop_is_seen_as_soon_as_the_whole_text_has_it(text, stop, tokenizer):
    tokens = tokenizer.encode(text).ids
    if tokenizer is BYTES:  # tokens that decode to nothing
        tokens = [spread for token in tokens for spread in (token, IMAGE, IMAGE)]
    first = next((n for n in range(len(tokens)) if stop in tokenizer.decode(tokens[:n])), len(tokens))
    assert until_stopped(stopping_at(tokenizer, [stop], frozenset()), tokens) == tokens[:first]


def test_a_control_token_stops_by_its_id():
    assert stopping_at(BYTES, ["<image>", "a"], frozenset({1})).end_tokens == {1, IMAGE}
    with pytest.raises(Refusal, match="a stop of its own"):
        stopping_at(BYTES, ["<image>\n"], frozenset())
