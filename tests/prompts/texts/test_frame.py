"""Special tokens, token types and truncation, against the tokenizer's own."""

from functools import cache

from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models

from pipeline.prompts.texts.frame import Frame, longest_first
from pipeline.prompts.tokenizing.special_tokens import SpecialTokens
from tests.support.search_models import bytes_with_end, word_pieces

made = cache(lambda make: make())


@given(
    st.sampled_from([word_pieces, bytes_with_end]),
    st.lists(st.integers(1, 24), min_size=1, max_size=2),
    st.integers(5, 24),
)
def test_a_text_or_pair_is_framed_and_cut_as_the_tokenizer_does(make, lengths, max_length):
    tokenizer, texts = made(make), ["abcdefghijklmnopqrstuvwxyz"[-length:] for length in lengths]
    theirs = tokenizer(*texts, truncation=True, max_length=max_length)
    ids = [tokenizer.encode(text, add_special_tokens=False) for text in texts]
    frame = Frame(tokenizer, len(texts))
    kept = longest_first(lengths, max_length - frame.num_tokens)
    ours, types = frame.around([part[:count] for part, count in zip(ids, kept, strict=True)])
    assert ours == theirs["input_ids"]
    assert list(types or bytes(len(ours))) == theirs.get("token_type_ids", [0] * len(ours))


def test_a_special_token_stays_text_though_it_is_a_piece_of_the_vocabulary():
    tokenizer = Tokenizer(models.Unigram([("<unk>", 0), ("</s>", 0), *((letter, -5) for letter in "</s>")], 0))
    tokenizer.add_special_tokens(["<unk>", "</s>"])
    special = SpecialTokens(tokenizer)
    assert special.tokenizer_for_escaped.encode(special.escape("</s>")).tokens == list("</s>")
