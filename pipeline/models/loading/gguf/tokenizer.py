"""Rebuilds a model's own tokenizer and chat templates from a GGUF file's metadata."""

from collections.abc import Mapping
from typing import Any

from gguf import Keys, TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerFast

from pipeline.errors import Refusal
from pipeline.models.families.gguf_tokenizers import Scheme, named_end_tokens, scheme_of

Metadata = Mapping[str, Any]
Merges = list[tuple[str, str]]
KEYS = Keys.Tokenizer
SPACE = "▁"  # as SentencePiece writes it
ADDED_TYPES = (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)
ROLES = {"bos_token": KEYS.BOS_ID, "eos_token": KEYS.EOS_ID, "unk_token": KEYS.UNK_ID, "pad_token": KEYS.PAD_ID}


class GgufTokenizer(PreTrainedTokenizerFast):
    def __init__(self, backend: Tokenizer, **settings: Any) -> None:
        self._tokenizer = backend  # given as `tokenizer_object`, it would be copied through JSON
        super().__init__(**settings)  # type: ignore[no-untyped-call]


def tokenizer_of(metadata: Metadata) -> GgufTokenizer:
    scheme = scheme_of(metadata)
    tokens, types = _tokens(metadata, scheme)
    ids = {token: id for id, token in enumerate(tokens)}
    if len(ids) < len(tokens):
        twice = next(token for id, token in enumerate(tokens) if ids[token] != id)
        raise Refusal(f"The GGUF file's vocabulary has the token {twice!r:.100} twice. Convert the model again.")
    named = {role: metadata[key] for role, key in ROLES.items() if metadata.get(key) in range(len(tokens))}
    added = {id for id, kind in enumerate(types) if kind in ADDED_TYPES and not _is_padding(tokens[id], id)}
    adds_bos = "bos_token" in named and bool(scheme.needs_bos or metadata.get(KEYS.ADD_BOS, scheme.adds_bos))
    adds_eos = "eos_token" in named and bool(metadata.get(KEYS.ADD_EOS))
    added |= {id for role, id in named.items() if role == "eos_token" or (role == "bos_token" and adds_bos)}
    # transformers would make any named token special, and some files name an ordinary one.
    roles = {role: tokens[id] for role, id in named.items() if id in added}

    if scheme.splits is None:
        backend = _sentencepiece(metadata, scheme, ids, types, roles.get("unk_token"))
    else:
        backend = _byte_level(metadata, scheme, ids)
    for_each = (
        (tokens[id], types[id] != TokenType.USER_DEFINED or tokens[id] in roles.values()) for id in sorted(added)
    )
    backend.add_tokens([_added_token(token, is_control, scheme) for token, is_control in for_each])
    templates = _chat_templates(metadata, roles["bos_token"] if adds_bos else None)
    return GgufTokenizer(backend, chat_template=templates, add_bos_token=adds_bos, add_eos_token=adds_eos, **roles)


def end_tokens_of(metadata: Metadata, tokenizer: GgufTokenizer) -> frozenset[int]:
    """A file names one of each kind at most, and a model may have more. So llama.cpp also knows them by their text."""
    named = {metadata[key] for key in (KEYS.EOS_ID, KEYS.EOT_ID, KEYS.EOM_ID) if key in metadata}
    return frozenset(named & set(range(len(tokenizer))) | named_end_tokens(tokenizer.added_tokens_decoder))


def _tokens(metadata: Metadata, scheme: Scheme) -> tuple[list[str], list[int]]:
    """The tokens as the original spells them, and their types, without those that only pad the vocabulary."""
    tokens = list(_required(metadata, KEYS.LIST))
    types = metadata.get(KEYS.TOKEN_TYPE) or [TokenType.NORMAL] * len(tokens)
    if len(types) != len(tokens):
        raise Refusal(f"The GGUF file has {len(tokens):,} tokens and {len(types):,} types of token.")
    while tokens and _is_padding(tokens[-1], len(tokens) - 1):
        tokens.pop()
    for id, token in enumerate(tokens):
        if not token:
            tokens[id] = f"[PAD{id}]"
        elif scheme.splits is None and " " in token and types[id] == TokenType.USER_DEFINED:
            tokens[id] = token.replace(" ", SPACE)
    return tokens, list(map(scheme.type_of, tokens, types))


def _is_padding(token: str, id: int) -> bool:
    return token == f"[PAD{id}]"


def _added_token(token: str, is_control: bool, scheme: Scheme) -> AddedToken:
    special = scheme.is_special(token, is_control)
    lstrip, rstrip = scheme.strips(token)
    normalized = not special and scheme.splits is None and SPACE in token  # so that it matches spaces
    return AddedToken(token, special=special, normalized=normalized, lstrip=lstrip, rstrip=rstrip)


def _byte_level(metadata: Metadata, scheme: Scheme, ids: dict[str, int]) -> Tokenizer:
    backend = Tokenizer(BPE(ids, _listed_merges(metadata), ignore_merges=scheme.ignores_merges))
    backend.normalizer = _normalizer(metadata, scheme, [])
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in scheme.splits or ()]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence([*splits, as_bytes]), decoders.ByteLevel()
    return backend


def _sentencepiece(
    metadata: Metadata, scheme: Scheme, ids: dict[str, int], types: list[int], unknown: str | None
) -> Tokenizer:
    merges = _listed_merges(metadata) if scheme.lists_merges else _merges_by_score(metadata, ids, types)
    backend = Tokenizer(BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    prefix = scheme.prefix if metadata.get(KEYS.ADD_PREFIX, True) else "never"
    prefix = metadata.get("tokenizer.ggml.metaspace.prepend_scheme", prefix)
    steps = [normalizers.Prepend(SPACE)] if prefix == "regardless" else []
    backend.normalizer = _normalizer(metadata, scheme, [*steps, normalizers.Replace(" ", SPACE)])
    if prefix in ("first", "always"):
        backend.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, prepend_scheme=prefix, split=False)
    unprefix = [] if prefix == "never" else [decoders.Strip(" ", left=1)]
    backend.decoder = decoders.Sequence(
        [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), *unprefix]
    )
    return backend


def _normalizer(metadata: Metadata, scheme: Scheme, last: list[Any]) -> Any:
    optional = [
        ("nfc", scheme.is_nfc, normalizers.NFC),
        ("lowercase", False, normalizers.Lowercase),
        ("strip_accents", False, normalizers.StripAccents),
    ]
    steps = [step() for name, default, step in optional if metadata.get(f"tokenizer.ggml.normalizer.{name}", default)]
    return normalizers.Sequence([*steps, *last]) if steps or last else None


def _listed_merges(metadata: Metadata) -> Merges:
    return [(left, right) for left, _, right in (merge.partition(" ") for merge in metadata.get(KEYS.MERGES, ()))]


def _merges_by_score(metadata: Metadata, ids: dict[str, int], types: list[int]) -> Merges:
    """SentencePiece joins the two neighbours that make the piece with the highest score."""
    scores = _required(metadata, KEYS.SCORES)
    pieces = [token for token, id in ids.items() if types[id] == TokenType.NORMAL and len(token) > 1]
    # A file made from tokenizer.json has one score for all. Ids are in order of score, but runs of spaces come last.
    pieces.sort(key=lambda piece: (-scores[ids[piece]], not piece.strip(SPACE)))
    halves = ((piece[:cut], piece[cut:]) for piece in pieces for cut in range(len(piece) - 1, 0, -1))
    return [(left, right) for left, right in halves if left in ids and right in ids]


def _chat_templates(metadata: Metadata, bos: str | None) -> str | dict[str, str] | None:
    """The one template, or all of them by name. `bos` is the token that starts every prompt, if one does."""
    templates = {}
    for key, text in metadata.items():
        if not (text and f"{key}.".startswith(f"{KEYS.CHAT_TEMPLATE}.")):
            continue
        if not isinstance(text, str):
            raise Refusal(f"The GGUF file's {key} is not text. Convert the model again.")
        # llama.cpp adds BOS to a chat too, so some exporters take it out of the template.
        lacks_bos = bos and bos not in text and "bos_token" not in text
        name = key.removeprefix(KEYS.CHAT_TEMPLATE).removeprefix(".") or "default"
        templates[name] = "{{ bos_token }}" + text if lacks_bos else text
    return templates if templates.keys() - {"default"} else templates.get("default")


def _required(metadata: Metadata, key: str) -> Any:
    if key not in metadata:
        raise Refusal(f"The GGUF file has no {key}, which its tokenizer needs. Convert the model again.")
    return metadata[key]
