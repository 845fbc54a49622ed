import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers

from pipeline.prompts.tokenizing.prompt_encoder import TurnEncoder

PIECES = ["a", " ", "\n", "<s>", "[left]", "{right}", "(word)", "#norm", "&in", "a&in"]


def make_tokenizer(normalizer, pre_tokenizer):
    letters = sorted({*"".join(PIECES), "▁", "Ġ", "Ċ"})
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, []))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    kinds = {"<s>": {}, "[left]": {"lstrip": True}, "{right}": {"rstrip": True}, "(word)": {"single_word": True}}
    kinds |= {"#norm": {"normalized": True}, "&in": {}, "a&in": {}}
    tokenizer.add_special_tokens([AddedToken(text, special=True, **flags) for text, flags in kinds.items()])
    return tokenizer


@pytest.mark.parametrize(
    "tokenizer",
    [
        make_tokenizer(None, pre_tokenizers.ByteLevel(add_prefix_space=True)),
        make_tokenizer(None, pre_tokenizers.Metaspace(prepend_scheme="first")),
        make_tokenizer(normalizers.Prepend("▁"), None),
    ],
)
@settings(max_examples=300)
@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
def test_turn_by_turn_gives_the_ids_of_the_whole(tokenizer, text):
    assert TurnEncoder(tokenizer).encode(text) == tokenizer.encode(text, add_special_tokens=False).ids
