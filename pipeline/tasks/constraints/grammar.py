"""Compiles JSON schemas and regexes with llguidance, into masks on the next token."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark

from pipeline.errors import RowError
from pipeline.models.loading.checkpoint import Checkpoint
from pipeline.prompts.tokenizing.vocabulary import Vocabulary
from pipeline.tasks.constraints.json_grammar import Whitespace, json_value
from pipeline.tasks.constraints.matcher import JumpForward, MaskFiller, Matcher, cause_of
from pipeline.tasks.constraints.schema.arrow_type import JSON, Shape, parse, shape_of
from pipeline.tasks.constraints.schema.close_objects import closed_schema
from pipeline.tasks.constraints.schema.diagnostics import Diagnostics
from pipeline.tasks.constraints.schema.loading import Unenforceable, parse_schema
from pipeline.tasks.constraints.schema.normalize import Normalizer
from pipeline.tasks.constraints.schema.references import link
from pipeline.tasks.constraints.schema.relax import relax
from pipeline.tasks.constraints.schema.validation import Draft

_LIMITS = LLParserLimits(verbose_errors=False)
_SPECIAL = b"\xff"  # llguidance's prefix for a token that is never text


@dataclass(frozen=True, eq=False)
class Grammar:
    """A compiled schema or regex. Calling it makes a `Matcher`."""

    start: LLMatcher
    filler: MaskFiller
    end_token: int
    jump_forward: JumpForward | None  # with None, every token that llguidance offers is forced
    shape: Shape
    validate: Callable[[str], None] | None = None
    closed_schema: dict[str, Any] = field(default_factory=dict)  # what it was compiled from

    def __call__(self) -> Matcher:
        return Matcher(self.start.deep_copy(), self.filler, self.end_token, self.jump_forward)

    def after(self, prefill: list[int]) -> "Grammar":
        """The grammar for the rest of an answer that begins with these tokens. Raises `RowError`."""
        start = self.start.deep_copy()
        if start.try_consume_tokens(prefill) < len(prefill):
            raise RowError("the prefill is not the start of JSON that fits the schema, with its keys in their order")
        return replace(self, start=start)

    def parse(self, text: str, shape: Shape | None) -> Any:
        """Check a finished answer, and return its value in `shape`, if there is one. Raises `RowError`."""
        value = parse(text, shape) if shape else None
        if self.validate:
            self.validate(text)
        return value


class Compiler:
    """Compiles schemas and regexes for one tokenizer. Its methods raise `Unenforceable`.

    A `lead` is whitespace that may come before the answer, and is no part of it.
    """

    def __init__(self, checkpoint: Checkpoint, vocabulary: Vocabulary, threads: int | None = None) -> None:
        size, eos = checkpoint.architecture.vocabulary_size, checkpoint.tokenizer.eos_token_id
        ends = sorted((token for token in checkpoint.end_tokens if token < size), key=lambda t: (t != eos, t))
        if not ends:
            raise Unenforceable(f"needs an end-of-sequence token, and {checkpoint.name} names none")
        if not vocabulary.is_known_kind:
            raise Unenforceable(f"needs a byte-level or sentencepiece tokenizer, which {checkpoint.name} lacks")
        self._end_token, self._filler = ends[0], MaskFiller(size, threads)
        tokens = _Tokens(vocabulary, size, ends)
        self._tokenizer = LLTokenizer(tokens, eos_token=ends)  # type: ignore[arg-type]
        self._jump_forward = JumpForward(vocabulary, tokens.tokens)

    def schema(self, text: str, whitespace: Whitespace, lead: str, warn: Callable[[str], None]) -> Grammar:
        """Normalise a JSON schema, loosen it if llguidance rejects it, and compile it with a validator."""
        schema, diagnostics = parse_schema(text), Diagnostics()
        if not isinstance(schema, dict):
            raise Unenforceable('must be a JSON object, such as {"type": "string"}')
        draft = Draft(schema)
        link(schema)
        normalized = Normalizer(schema, draft, diagnostics).normalized()
        before = f"{json.dumps(lead)}? " if lead else ""

        def start_of(normalized: dict[str, Any]) -> tuple[LLMatcher, str | None]:
            return self._start(f"start: {before}value\nvalue: {json_value(closed_schema(normalized), whitespace)}")

        start, cause = start_of(normalized)
        if cause:
            relax(normalized, diagnostics, lambda part: start_of(part)[1])
            start, _ = start_of(normalized)
        closed = closed_schema(normalized)
        jump_forward = self._jump_forward if whitespace == "natural" else None  # compact keeps released tokens
        for warning in diagnostics.warnings():
            warn(warning)
        shape, validate = shape_of(closed), draft.validator(schema)
        return Grammar(start, self._filler, self._end_token, jump_forward, shape, validate, closed)

    def regex(self, pattern: str, lead: str) -> Grammar:
        if (len(pattern) - len(pattern.rstrip("\\"))) % 2:  # llguidance would drop it
            raise Unenforceable("cannot be enforced: it ends in a lone backslash")
        body, before = f"/{regex_to_lark(pattern, use_ascii='d')}/", json.dumps(lead)
        # The lead is dropped from the text, so a match that starts with it needs another before it.
        rule = f"{before} {body} | ({body} & ~({before} /(?s:.*)/))" if lead else body
        return self.lark(f"start: TEXT\nTEXT: {rule}")

    def lark(self, rules: str) -> Grammar:
        start, cause = self._start(rules)
        if cause:
            raise Unenforceable(f"cannot be enforced: {cause}")
        return Grammar(start, self._filler, self._end_token, self._jump_forward, JSON)

    def _start(self, lark: str) -> tuple[LLMatcher, str | None]:
        """A matcher at the start of the grammar, and why it cannot be used, if it cannot."""
        start = LLMatcher(self._tokenizer, LLMatcher.grammar_from_lark(lark), log_level=0, limits=_LIMITS)
        trial = start.deep_copy()  # some errors show only at the first tokens
        trial.consume_tokens(trial.compute_ff_tokens())
        trial.compute_bitmask()
        # A oneOf is generated as an anyOf, and the validator sees to it that only one branch fits.
        warnings = [warning for warning in trial.get_grammar_warnings() if not warning.startswith("oneOf")]
        problems = [*filter(None, [trial.get_error()]), *warnings]
        return start, cause_of(problems[0]) if problems else None


class _Tokens:
    """The vocabulary, in the form that llguidance takes.

    llguidance's own loader forces special tokens where a schema spells them, and normalises forced text.
    """

    is_tokenizer_wrapper = True
    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, size: int, ends: list[int]) -> None:
        self._vocabulary = vocabulary
        self.eos_token_id = ends[0]
        self.special_token_ids: list[int] = []
        hidden = vocabulary.special_tokens.union(ends)
        self.tokens = [
            piece if (piece := vocabulary.piece(token)) and token not in hidden else _SPECIAL + b"<%d>" % token
            for token in range(size)
        ]

    def __call__(self, text: str) -> list[int]:
        return self._vocabulary.encode(text)
