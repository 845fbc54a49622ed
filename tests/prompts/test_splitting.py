"""Pieces cover their text exactly, and none is over its limit, whatever the tokenizer and the script."""

from functools import cache
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

from pipeline.errors import RowError
from pipeline.prompts.splitting import Splitter
from tests.support.long_texts import PARTS, SPECIAL, texts


@cache
def tokenizer(kind):
    """A small one of each kind. WordPiece drops spaces, and makes one token of a word that it cannot spell."""
    model, normalizer, words, trainer = {
        "bytes": (models.BPE(), None, pre_tokenizers.ByteLevel(add_prefix_space=False), trainers.BpeTrainer),
        "wordpiece": (
            models.WordPiece(unk_token="[UNK]"),
            normalizers.BertNormalizer(),
            pre_tokenizers.BertPreTokenizer(),
            trainers.WordPieceTrainer,
        ),
        "metaspace": (
            models.BPE(unk_token="[UNK]"),
            normalizers.NFKC(),
            pre_tokenizers.Metaspace(),
            trainers.BpeTrainer,
        ),
    }[kind]
    result = Tokenizer(model)
    result.normalizer, result.pre_tokenizer = normalizer, words
    alphabet = pre_tokenizers.ByteLevel.alphabet() if kind == "bytes" else []
    options = {"special_tokens": ["[UNK]", *SPECIAL], "initial_alphabet": alphabet, "show_progress": False}
    result.train_from_iterator(PARTS, trainer(vocab_size=len(alphabet) + 110, **options))
    result.encode_special_tokens = True
    return result


splitter = cache(lambda kind, overlap: Splitter(tokenizer(kind), overlap))


def count(kind, text):
    return len(tokenizer(kind).encode(text))


def pieces(text, tokens, overlap=0, kind="bytes", fits=lambda start, end: True):
    return [text[start:end] for start, end in splitter(kind, overlap).spans(text, tokens, fits)]


@settings(max_examples=150)
@given(texts, st.sampled_from(["bytes", "wordpiece", "metaspace"]), st.integers(8, 60), st.sampled_from([0, 0, 1, 4]))
def test_pieces_cover_the_text_and_keep_to_the_limit(text, kind, tokens, overlap):
    spans = list(splitter(kind, overlap).spans(text, tokens, lambda start, end: True))
    assert (spans[0][0], spans[-1][1]) == (0, len(text))
    assert all(count(kind, text[start:end]) <= tokens for start, end in spans)
    for (start, end), (following, next_end) in pairwise(spans):
        assert start < following <= end < next_end
        assert overlap or following == end
    if count(kind, text) <= tokens and len(text) < 48 * tokens:
        assert len(spans) == 1


def test_the_best_boundary_is_taken():
    text = "One cat. Two cats.\n\nA dog. A second dog. A third dog that barks and barks and barks all day."
    plain = Splitter(Tokenizer(models.BPE({letter: at for at, letter in enumerate(set(text))}, [])))
    assert [text[start:end] for start, end in plain.spans(text, 32, lambda *_: True)] == [
        "One cat. Two cats.\n\n",
        "A dog. A second dog. ",
        "A third dog that barks and barks",
        " and barks all day.",
    ]
    assert next(plain.spans("A dog that barks. A cat.", 16, lambda *_: True)) == (0, len("A dog that "))


def test_a_sentence_ends_a_piece_rather_than_a_wrapped_line():
    assert {piece[-3:-1] for piece in pieces("The cat sat\non the mat. " * 20, 40)} == {"t."}
    assert {piece[-1] for piece in pieces("the cat sat on the mat\n" * 20, 40)} == {"\n"}


def test_a_heading_stays_with_its_text_and_no_piece_is_blank():
    for tokens in range(30, 50):
        found = pieces("A\n\n" + "The cat sat on the mat.\n\n## Why\n\nword word word.\n\n" * 6, tokens)
        assert all(piece.strip().endswith(".") for piece in found)
        assert all(piece.strip() for piece in pieces("word " * 40 + "\n\n\n", tokens))


def test_an_overlap_starts_at_a_word():
    text = "the cat sat on the mat " * 20
    for (_, end), (start, _) in pairwise(splitter("bytes", 6).spans(text, 30, lambda *_: True)):
        assert text[start - 1] == " " and 0 < count("bytes", text[start - 1 : end].rstrip()) <= 7


def test_the_work_grows_with_the_length_and_no_faster(monkeypatch):
    read, own = [], Splitter(tokenizer("bytes"))
    encode = own._encode
    monkeypatch.setattr(own, "_encode", lambda text: read.append(len(text)) or encode(text))
    text = "abcdefghij" * 2000
    assert len(list(own.spans(text, 50, lambda *_: True))) > 100 and sum(read) < 10 * len(text)


def test_a_piece_shrinks_until_it_fits_or_the_row_fails():
    assert max(map(len, pieces("word " * 100, 200, fits=lambda start, end: end - start <= 12))) <= 12
    with pytest.raises(RowError, match="no piece fits at character 0"):
        pieces("some text", 8, fits=lambda start, end: False)
    with pytest.raises(RowError, match="not valid Unicode"):
        pieces("half a pair \ud83d", 8)
