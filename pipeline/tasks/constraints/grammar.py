"""Compiles JSON schemas and regexes with llguidance, into masks on the next token."""

import json
import re
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark

from pipeline.errors import RowError
from pipeline.models.loading.checkpoint import Checkpoint
from pipeline.prompts.tokenizing.prompt_encoder import common_prefix_length
from pipeline.prompts.tokenizing.vocabulary import Vocabulary
from pipeline.tasks.constraints.json_grammar import Whitespace, json_value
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


class JumpForward:
    """Jump-forward decoding: forces only the tokens that the model would have written, whatever it writes next.

    llguidance tokenises the forced text alone, and leaves the model those last tokens that a longer one could replace.
    But what follows can also change the tokens before them: "\\n\\n" is one token at the end of a text and two before a
    word, and BPE may spell `listing"` as `l`, `isting`, `"` but `listing":` as `list`, `ing":`.
    """

    def __init__(self, vocabulary: Vocabulary, pieces: list[bytes]) -> None:
        self._vocabulary = vocabulary
        self._pieces = pieces  # each token's bytes, as the grammar sees them
        self.settled = lru_cache(4096)(self._settled)

    def _settled(self, forced: bytes, tokens: tuple[int, ...]) -> int:
        """How many of `tokens`, which spell the start of `forced`, no continuation can change."""
        spelled = len(self._vocabulary.spell(list(tokens)))
        # A token that runs past the forced text starts somewhere in the rest, and BPE spells what is before it alone.
        texts = [forced[:end] for end in range(spelled + 1, len(forced) + 1)]
        if forced[-1:].isspace():
            texts.append(forced + b"a")
        if not texts:
            return len(tokens)
        spellings = [self._vocabulary.encode(text.decode(errors="ignore")) for text in (forced, *texts)]
        shared = spellings[0][: common_prefix_length(*spellings)]
        safe, count = len(self._vocabulary.spell(shared)), len(tokens)
        while spelled > safe:
            count -= 1
            spelled -= len(self._pieces[tokens[count]])
        return count

    def candidates(self, forced: bytes) -> Iterator[int]:
        """The tokens that could come next: those that spell a prefix of `forced`, or all of it and more."""
        for end in range(1, len(forced) + 1):
            start = forced[:end]
            for index in range(bisect_left(self._sorted, (start,)), len(self._sorted)):
                piece, token = self._sorted[index]
                if piece != start and not piece.startswith(forced):
                    break
                yield token

    @cached_property
    def _sorted(self) -> list[tuple[bytes, int]]:
        return sorted((piece, token) for token, piece in enumerate(self._pieces))


class Matcher:
    """The constraint of one sample: its position in a grammar."""

    def __init__(self, matcher: LLMatcher, end_token: int, jump_forward: JumpForward | None) -> None:
        self._matcher = matcher
        self._end_token = end_token
        self._jump_forward = jump_forward
        self._is_holding_back = False  # whether `forced` kept back tokens that llguidance would force

    def allowed(self) -> bytes:
        mask = self._matcher.compute_logit_bias()
        self._check()
        if not (self._jump_forward and self._is_holding_back):
            return mask
        widened = bytearray(mask)  # llguidance allows only the token that it would force
        for token in self._jump_forward.candidates(self._matcher.compute_ff_bytes()):
            widened[token] = self._matcher.validate_tokens([token])
        return bytes(widened)

    def forced(self) -> list[int]:
        tokens = offered = self._matcher.compute_ff_tokens()
        if offered and self._jump_forward:
            tokens = offered[: self._jump_forward.settled(self._matcher.compute_ff_bytes(), tuple(offered))]
        self._is_holding_back = len(tokens) < len(offered)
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
    """A compiled schema or regex. Calling it makes a `Matcher`."""

    start: LLMatcher
    end_token: int
    jump_forward: JumpForward | None  # with None, every token that llguidance offers is forced
    shape: Shape
    validate: Callable[[str], None] | None = None
    closed_schema: dict[str, Any] = field(default_factory=dict)  # what it was compiled from

    def __call__(self) -> Matcher:
        return Matcher(self.start.deep_copy(), self.end_token, self.jump_forward)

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

    def __init__(self, checkpoint: Checkpoint, vocabulary: Vocabulary) -> None:
        size, eos = checkpoint.architecture.vocabulary_size, checkpoint.tokenizer.eos_token_id
        ends = sorted((token for token in checkpoint.end_tokens if token < size), key=lambda t: (t != eos, t))
        if not ends:
            raise Unenforceable(f"needs an end-of-sequence token, and {checkpoint.name} names none")
        if not vocabulary.is_known_kind:
            raise Unenforceable(f"needs a byte-level or sentencepiece tokenizer, which {checkpoint.name} lacks")
        self._end_token = ends[0]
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
        return Grammar(start, self._end_token, jump_forward, shape_of(closed), draft.validator(schema), closed)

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
        return Grammar(start, self._end_token, self._jump_forward, JSON)

    def _start(self, lark: str) -> tuple[LLMatcher, str | None]:
        """A matcher at the start of the grammar, and why it cannot be used, if it cannot."""
        start = LLMatcher(self._tokenizer, LLMatcher.grammar_from_lark(lark), log_level=0, limits=_LIMITS)
        trial = start.deep_copy()  # some faults show only at the first tokens
        trial.consume_tokens(trial.compute_ff_tokens())
        trial.compute_logit_bias()
        # A oneOf is generated as an anyOf, and the validator sees to it that only one branch fits.
        warnings = [warning for warning in trial.get_grammar_warnings() if not warning.startswith("oneOf")]
        problems = [*filter(None, [trial.get_error()]), *warnings]
        return start, _cause(problems[0]) if problems else None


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


def _cause(error: str) -> str:
    """llguidance's message, without its excerpt of a grammar that the user never wrote."""
    if "NoExtensionBias" in error:
        return "no text can satisfy it"
    message = re.split(r"\n +(?:\d+ \||while processing)", error)[0]
    message = message.rpartition("\nerror: ")[2].replace("<non-verbose/>", "")
    message = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", message)
    return f"{' '.join(message.split()):.300}"
