"""Tokenizers that were rebuilt from a file's metadata, against the originals and SentencePiece."""

import io
import json
import random

import pytest
import sentencepiece
from gguf import TokenType
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers
from transformers import GemmaTokenizer, GPT2Tokenizer, LlamaTokenizer, Qwen2Tokenizer, Qwen3_5Tokenizer

from pipeline.errors import Refusal
from pipeline.models.families.gguf_tokenizers import PRE_TOKENIZERS, scheme_of
from pipeline.models.loading.gguf.tokenizer import end_tokens_of, tokenizer_of

NORMAL, CONTROL, USER_DEFINED = TokenType.NORMAL, TokenType.CONTROL, TokenType.USER_DEFINED
FRAGMENTS = ["the", "The", "THE", "re", "ing", "'s", "'LL", " ", " ", " ", "   ", "\n", "\r\n", "\t", "1", "2024", "."]
FRAGMENTS += ["/", "?!", "é", "e\u0301", "नमस्ते", "中文", "かな", "🦙"]
ALPHABET = sorted(pre_tokenizers.ByteLevel.alphabet())


def texts(count, *more, seed=0):
    rng = random.Random(seed)
    return ["".join(rng.choices([*FRAGMENTS, *more], k=rng.randint(1, 16))) for _ in range(count)]


def metadata_of(kind, tokens, **settings):
    """`tokens` gives the type of each."""
    settings |= {"model": kind, "tokens": list(tokens), "token_type": list(tokens.values())}
    return {f"tokenizer.ggml.{key}": value for key, value in settings.items()}


def bytes_and(added=(), pre="gpt-2", **settings):
    return metadata_of("gpt2", dict.fromkeys(ALPHABET, NORMAL) | dict(added), pre=pre, **settings)


def assert_same(ours, theirs, samples):
    for text in samples:
        assert ours.encode(text) == (ids := theirs.encode(text)), text
        assert ours.decode(ids, skip_special_tokens=True) == theirs.decode(ids, skip_special_tokens=True)


@pytest.fixture(scope="module")
def byte_pairs():
    """Trained on unsplit text, so that a wrong split changes the ids."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(vocab_size=900, initial_alphabet=ALPHABET, show_progress=False)
    tokenizer.train_from_iterator(texts(1000, seed=1), trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return model["vocab"], [tuple(pair) for pair in model["merges"]]


def trained_pieces(adds_prefix, user_defined=()):
    """A SentencePiece model, and the metadata that llama.cpp's converter makes of it."""
    settings = {"model_type": "bpe", "vocab_size": 420, "byte_fallback": True, "add_dummy_prefix": adds_prefix}
    settings |= {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "minloglevel": 2}
    settings |= {"allow_whitespace_only_pieces": True, "user_defined_symbols": list(user_defined), "num_threads": 1}
    corpus, saved = (text.replace("🦙", "") for text in texts(500, seed=1)), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=corpus, model_writer=saved, **settings)
    model, tokens = sentencepiece.SentencePieceProcessor(model_proto=saved.getvalue()), {}
    for id in range(len(model)):
        piece, kind = model.id_to_piece(id), TokenType.BYTE if model.is_byte(id) else NORMAL
        kind = CONTROL if model.is_control(id) else TokenType.UNKNOWN if model.is_unknown(id) else kind
        tokens |= {piece.replace("▁", " "): USER_DEFINED} if piece in user_defined else {piece: kind}
    named = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "add_space_prefix": adds_prefix}
    return model, metadata_of("llama", tokens, scores=[model.get_score(id) for id in range(len(model))], **named)


@pytest.mark.parametrize(
    ("pre", "original"), [("gpt-2", GPT2Tokenizer), ("qwen2", Qwen2Tokenizer), ("qwen35", Qwen3_5Tokenizer)]
)
def test_byte_pairs_are_those_of_transformers(byte_pairs, pre, original):
    vocabulary, merges = byte_pairs
    theirs = original(vocab=vocabulary | {"<|endoftext|>": len(vocabulary)}, merges=merges)
    theirs.add_tokens(["<think>"])
    tokens = dict.fromkeys(vocabulary, NORMAL) | {"<|endoftext|>": CONTROL, "<think>": USER_DEFINED}
    tokens[f"[PAD{len(tokens)}]"] = TokenType.UNUSED
    ours = tokenizer_of(metadata_of("gpt2", tokens, pre=pre, merges=[" ".join(pair) for pair in merges]))
    assert_same(ours, theirs, texts(300, "<think>", "<|endoftext|>", "[PAD902]"))
    assert ours.get_vocab() == theirs.get_vocab()


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-2", "He|'|LL| say| camelCase| 12345|,| |\t|x|;/|\n| 中文a"),
        ("starcoder", "He|'|LL| say| camelCase| |1|2|3|4|5|,| |\t|x|;/|\n| 中文a"),
        ("llama-bpe", "He|'LL| say| camelCase| |123|45|,| |\tx|;/\n| 中文a"),
        ("gpt-4o", "He'LL| say| camel|Case| |123|45|,| |\tx|;/\n| 中文a"),
        ("tekken", "He|'LL| say| camel|Case| |1|2|3|4|5|,| |\tx|;/\n| 中文a"),
        ("tekken-num3", "He|'LL| say| camel|Case| |12|345|,| |\tx|;/\n| 中文a"),
        ("kimi-k2", "He'LL| say| camel|Case| |123|45|,| |\tx|;/\n| |中文|a"),
        ("deepseek-v3", "He|'LL| say| camelCase| |123|45|,| |\tx|;/\n| |中文|a"),
        ("deepseek-llm", "He|'|LL| say| camelCase| |1|2|3|4|5|,| |\tx|;/|\n| |中文|a"),
    ],
)
def test_where_words_are_cut(pre, words):
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in PRE_TOKENIZERS[pre].splits]
    found = pre_tokenizers.Sequence(splits).pre_tokenize_str(words.replace("|", ""))
    assert [word for word, _ in found] == words.split("|")


@pytest.mark.parametrize(("pre", "ids"), [("llama-bpe", [256]), ("dbrx", [64, 65])])
def test_a_word_that_is_a_token_may_need_no_merges(pre, ids):
    assert tokenizer_of(bytes_and({"ab": NORMAL}, pre)).encode("ab") == ids


@pytest.mark.parametrize(("adds_prefix", "user_defined"), [(True, []), (False, ["▁▁", "▁▁▁", "\n\n", "<b>"])])
def test_pieces_are_those_of_sentencepiece(adds_prefix, user_defined):
    model, metadata = trained_pieces(adds_prefix, user_defined)
    ours = tokenizer_of(metadata)
    for text in texts(400, "<b>"):
        text = text.lstrip(" ") if adds_prefix else text  # transformers adds no space before one
        assert ours.encode(text) == model.encode(text, add_bos=True), text
        assert ours.decode(ours.encode(text), skip_special_tokens=True) == text


@pytest.mark.parametrize(("kind", "original"), [("llama", LlamaTokenizer), ("gemma4", GemmaTokenizer)])
def test_spaces_and_control_tokens_among_pieces_are_as_in_transformers(kind, original):
    _, metadata = trained_pieces(adds_prefix=kind == "llama")
    model = json.loads(tokenizer_of(metadata).backend_tokenizer.to_str())["model"]
    merges, roles = [tuple(pair) for pair in model["merges"]], {"bos_token": "<s>", "eos_token": "</s>"}
    theirs = original(vocab=model["vocab"], merges=merges, add_bos_token=True, **roles)
    metadata |= {"tokenizer.ggml.model": kind, "tokenizer.ggml.merges": [" ".join(pair) for pair in merges]}
    assert_same(tokenizer_of(metadata), theirs, texts(300, "<s>", "</s>"))


def test_phi3_drops_the_whitespace_after_a_tag_and_starts_a_word():
    model, metadata = trained_pieces(adds_prefix=True)
    for key, more in {
        "tokens": ["<|user|>", "<|placeholder1|>"],
        "token_type": [CONTROL] * 2,
        "scores": [0, 0],
    }.items():
        metadata[f"tokenizer.ggml.{key}"] += more
    assert tokenizer_of(metadata).encode("<|user|>\nthe") == [1, len(model), *model.encode("the")]


@pytest.mark.parametrize(
    ("settings", "ids"),
    [
        ({}, [64]),
        ({"add_bos_token": True, "add_eos_token": True}, [256, 64, 257]),
        ({"pre": "llama-bpe"}, [256, 64]),
        ({"pre": "llama-bpe", "add_bos_token": False}, [64]),
    ],
)
def test_the_tokens_around_a_text(settings, ids):
    metadata = bytes_and({"<s>": CONTROL, "</s>": CONTROL}, bos_token_id=256, eos_token_id=257, **settings)
    assert tokenizer_of(metadata).encode("a") == ids


def test_bos_is_added_though_it_is_marked_as_ordinary():
    assert tokenizer_of(bytes_and({"<s>": NORMAL}, bos_token_id=256, add_bos_token=True)).encode("a") == [256, 64]


def test_gemma4_gets_bos_though_its_file_says_not():
    metadata = metadata_of("gemma4", {"<bos>": CONTROL, "a": NORMAL}, bos_token_id=0, add_bos_token=False)
    assert tokenizer_of(metadata).encode("a") == [0, 1]


@pytest.mark.parametrize(
    ("start", "adds_bos", "ids"),
    [("", True, [256, 64]), ("{{- bos_token }}", True, [256, 64]), ("<s>", True, [256, 64]), ("", False, [64])],
)
def test_a_chat_has_one_bos_if_the_file_asks_for_it(start, adds_bos, ids):
    metadata = bytes_and({"<s>": CONTROL}, bos_token_id=256, add_bos_token=adds_bos)
    tokenizer = tokenizer_of(metadata | {"tokenizer.chat_template": start + "{{ messages[0].content }}"})
    assert tokenizer.apply_chat_template([{"role": "user", "content": "a"}])["input_ids"] == ids


@pytest.mark.parametrize("kind", [NORMAL, USER_DEFINED])
@pytest.mark.parametrize("tags", [("<|im_start|>", "<|im_end|>"), ("<start_of_turn>", "<end_of_turn>")])
def test_the_tags_of_a_chat_are_special_however_they_are_marked(tags, kind):
    metadata = bytes_and(dict.fromkeys(tags, kind))
    tokenizer = tokenizer_of(metadata)
    assert tokenizer.encode("a".join(tags)) == [256, 64, 257]
    assert tokenizer.decode([256, 64, 257], skip_special_tokens=True) == "a"
    assert end_tokens_of(metadata, tokenizer) == {257}


def test_gemma_in_a_file_that_marks_no_added_piece_and_says_nothing_of_a_prefix():
    model, metadata = trained_pieces(False, ["▁▁", "▁▁▁", "\n\n", "<b>"])
    del metadata["tokenizer.ggml.add_space_prefix"]
    types = [NORMAL if kind == USER_DEFINED else kind for kind in metadata["tokenizer.ggml.token_type"]]
    unmarked = {"tokenizer.ggml.tokens": model.id_to_piece(list(range(len(model)))), "tokenizer.ggml.token_type": types}
    ours = tokenizer_of(metadata | unmarked | {"general.architecture": "gemma3"})
    for text in ["the <b>The</b>", "the   re\n\ning", " the"]:
        assert ours.encode(text) == model.encode(text, add_bos=True), text


@pytest.mark.parametrize(
    ("architecture", "tag", "pre"), [("llama", "<|start_header_id|>", "llama-bpe"), ("qwen2", "<|im_end|>", "qwen2")]
)
def test_files_that_are_older_than_the_pre_tokenizers_key(architecture, tag, pre):
    metadata = bytes_and({tag: CONTROL}) | {"general.architecture": architecture}
    del metadata["tokenizer.ggml.pre"]
    assert scheme_of(metadata) == PRE_TOKENIZERS[pre]


def test_an_ordinary_token_that_pads_stays_ordinary():
    assert tokenizer_of(bytes_and(padding_token_id=64, unknown_token_id=2**32 - 1)).added_tokens_decoder == {}


@pytest.mark.parametrize(
    ("added", "settings", "ends"),
    [
        (["<a>", "<b>", "<c>", "<d>"], {"eos_token_id": 256, "eot_token_id": 257, "eom_token_id": 258}, "<a> <b> <c>"),
        (["<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|a|>"], {}, "<|end_of_text|> <|eot_id|> <|eom_id|>"),
        (["<|end|>", "<|call|>", "<|return|>"], {}, "<|call|> <|return|>"),
        (["<|end|>", "</s>"], {}, "<|end|> </s>"),
    ],
)
def test_end_tokens(added, settings, ends):
    metadata = bytes_and(dict.fromkeys(added, CONTROL), **settings)
    tokenizer = tokenizer_of(metadata)
    assert tokenizer.convert_ids_to_tokens(sorted(end_tokens_of(metadata, tokenizer))) == ends.split()


@pytest.mark.parametrize("kind", [NORMAL, USER_DEFINED])
def test_a_tag_of_html_ends_nothing(kind):
    metadata = bytes_and({"</s>": kind})
    assert not end_tokens_of(metadata, tokenizer_of(metadata))


def test_named_chat_templates():
    tokenizer = tokenizer_of(bytes_and() | {"tokenizer.chat_template": "a", "tokenizer.chat_template.tool_use": "b"})
    assert (tokenizer.get_chat_template(), tokenizer.get_chat_template(tools=[{}])) == ("a", "b")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pre": "marmot"}, "pre-tokenizer 'marmot'.*llama-bpe"),
        ({"pre": "default"}, "names no pre-tokenizer"),
        ({"model": "t5"}, "of the kind 't5'"),
        ({"model": "llama"}, "no tokenizer.ggml.scores"),
        ({"tokens": ["a"] * 256}, "the token 'a' twice"),
    ],
)
def test_what_cannot_be_rebuilt_is_refused(changes, message):
    with pytest.raises(Refusal, match=message):
        tokenizer_of(bytes_and() | {f"tokenizer.ggml.{key}": value for key, value in changes.items()})
