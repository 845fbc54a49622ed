"""Schemas and regexes as constraints on tokens, through llguidance."""

import json
import re
from dataclasses import dataclass
from typing import Any, Literal

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark

from pipeline.answers.schema_check import plain_schema
from pipeline.answers.schema_closing import closed_schema
from pipeline.answers.schema_text import Unenforceable, parse_schema
from pipeline.answers.shape import JSON, Shape, parse, shape_of
from pipeline.answers.vocabulary import Vocabulary
from pipeline.errors import RowError
from pipeline.models.checkpoint import Checkpoint

Whitespace = Literal["natural", "compact"]

_LIMITS = LLParserLimits(verbose_errors=False)
_CONTROL = b"\xff"  # starts a token that is never text


class Matcher:
    """One sample's place in a grammar."""

    def __init__(self, matcher: LLMatcher, end_token: int) -> None:
        self._matcher = matcher
        self._end_token = end_token

    def allowed(self) -> bytes:
        mask = self._matcher.compute_logit_bias()
        self._check()
        return mask

    def forced(self) -> list[int]:
        tokens = self._matcher.compute_ff_tokens()
        if tokens:
            self._matcher.consume_tokens(tokens)
        self._check()
        return [*tokens, self._end_token] if self._matcher.is_stopped() else tokens

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise RowError(f"the schema or regex cannot be followed: {_cause(self._matcher.get_error())}")


@dataclass(frozen=True, eq=False)
class Grammar:
    start: LLMatcher
    end_token: int
    shape: Shape
    warnings: tuple[str, ...] = ()

    def __call__(self) -> Matcher:
        return Matcher(self.start.deep_copy(), self.end_token)

    def parse(self, text: str, shape: Shape | None) -> Any:
        """Check a finished answer, and return its value in `shape`, if there is one. Raises `RowError`."""
        return parse(text, shape) if shape else None


class Compiler:
    """Its methods raise `Unenforceable`."""

    def __init__(self, checkpoint: Checkpoint, vocabulary: Vocabulary) -> None:
        size, usual = checkpoint.architecture.vocabulary_size, checkpoint.tokenizer.eos_token_id
        ends = sorted((token for token in checkpoint.end_tokens if token < size), key=lambda t: (t != usual, t))
        if not ends:
            raise Unenforceable(f"needs an end-of-sequence token, and {checkpoint.name} names none")
        if not vocabulary.is_known_kind:
            raise Unenforceable(f"needs a byte-level or sentencepiece tokenizer, which {checkpoint.name} lacks")
        self._end_token = ends[0]
        self._allows_space = bool(vocabulary.leading_space)
        self._tokenizer = LLTokenizer(_Tokens(vocabulary, size, ends), eos_token=ends)  # type: ignore[arg-type]

    def schema(self, text: str, whitespace: Whitespace) -> Grammar:
        plain = plain_schema(parse_schema(text))
        if '"oneOf":' in json.dumps(plain):  # its branches must exclude each other as written, not only once closed
            _validate(_json_rule(plain))
        closed = closed_schema(plain)
        return self._compile(_json_rule(closed, '" "? ' * self._allows_space), shape_of(closed))

    def regex(self, pattern: str) -> Grammar:
        if (len(pattern) - len(pattern.rstrip("\\"))) % 2:  # llguidance would drop it
            raise Unenforceable("cannot be enforced: it ends in a lone backslash")
        body = f"/{regex_to_lark(pattern, use_ascii='d')}/"
        # A leading space is dropped from the text, so a match that starts with one needs another before it.
        rule = f'" " {body} | ({body} & ~/(?s: .*)/)' if self._allows_space else body
        return self._compile(f"start: TEXT\nTEXT: {rule}", JSON)

    def _compile(self, lark: str, shape: Shape) -> Grammar:
        start = LLMatcher(self._tokenizer, LLMatcher.grammar_from_lark(lark), log_level=0, limits=_LIMITS)
        trial = start.deep_copy()  # some faults show only at the first tokens
        trial.consume_tokens(trial.compute_ff_tokens())
        trial.compute_logit_bias()
        if problems := [*filter(None, [trial.get_error()]), *trial.get_grammar_warnings()]:
            raise Unenforceable(f"cannot be enforced: {_cause(problems[0])}")
        return Grammar(start, self._end_token, shape)


class _Tokens:
    """A tokenizer as llguidance takes it.

    Its own reading of tokenizer.json forces control tokens where a schema spells them, and normalises forced text.
    """

    is_tokenizer_wrapper = True
    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, size: int, ends: list[int]) -> None:
        self._vocabulary = vocabulary
        self.eos_token_id = ends[0]
        self.special_token_ids: list[int] = []
        hidden = vocabulary.control_tokens.union(ends)
        self.tokens = [
            piece if (piece := vocabulary.piece(token)) and token not in hidden else _CONTROL + b"<%d>" % token
            for token in range(size)
        ]

    def __call__(self, text: str) -> list[int]:
        return self._vocabulary.encode(text)


def _json_rule(schema: dict[str, Any], before: str = "") -> str:
    options: dict[str, Any] = {"whitespace_flexible": False}  # or a weak model pads for ever
    # With \u escapes a model can repeat a listed key with another type. Only control characters need them.
    if not re.search(r"\\(u00|x)[017]", json.dumps(schema)):
        options["json_allowed_escapes"] = 'nrbtf\\"'
    return f"start: {before}value\nvalue: %json {json.dumps(schema | {'x-guidance': options})}"


def _validate(lark: str) -> None:
    if error := LLMatcher.validate_grammar(LLMatcher.grammar_from_lark(lark), limits=_LIMITS):
        raise Unenforceable(f"cannot be enforced: {_cause(error)}")


def _cause(error: str) -> str:
    """llguidance's message, without its excerpt of a grammar that the user never wrote."""
    if "NoExtensionBias" in error:
        return "no text can satisfy it"
    if "coerce_one_of" in error:
        return "the branches of a oneOf may overlap. Use anyOf"
    message = re.split(r"\n +(?:\d+ \||while processing)", error)[0]
    message = message.rpartition("\nerror: ")[2].replace("<non-verbose/>", "")
    message = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", message)
    return f"{' '.join(message.split()):.300}"
