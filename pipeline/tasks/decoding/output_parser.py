"""Splits a sample's tokens into its reasoning, its tool calls and its answer, and finds where the answer stops."""

import re
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

from pipeline.prompts.tokenizing.detokenizer import Detokenizer
from pipeline.prompts.tokenizing.vocabulary import Vocabulary
from pipeline.tasks.decoding.reasoning import Phase, ReasoningTokens
from pipeline.tasks.tool_calls.formats import CallFormat

Span = tuple[int, int]  # a range of bytes


class ParsedOutput(NamedTuple):
    reasoning: str | None
    answer: str
    calls: tuple[str, ...] = ()  # the text of each block of tool calls
    in_reasoning: bool = False  # the reasoning was never closed
    has_markup: bool = False  # tokens were spent on something other than the answer


@dataclass(frozen=True, eq=False)
class OutputParser:
    """Parses the samples of rows that share an `OutputSpec`. Stop strings apply to the answer alone."""

    detokenizer: Detokenizer
    vocabulary: Vocabulary
    tags: ReasoningTokens | None  # None if the sample cannot reason
    phase: Phase  # at the end of the prompt
    is_constrained: bool
    lead: str = ""  # whitespace that may come before the answer, and is no part of it
    call_format: CallFormat | None = None

    def parts(self, tokens: list[int]) -> ParsedOutput:
        parts = self._parse(self.detokenizer.without_end(tokens))
        return parts._replace(answer=self.detokenizer.cut(parts.answer))

    def reached_stop(self, tokens: list[int]) -> bool:
        """The stop test for a sample that may reason. It runs after every token, so the cheap checks come first."""
        if tokens[-1] in self.detokenizer.end_tokens:
            return not self._parse(tokens[:-1]).in_reasoning
        if not self.detokenizer.reached_stop(tokens):
            return False
        answer = self._parse(tokens).answer
        return self.detokenizer.cut(answer) != answer

    def count_reasoning_tokens(self, tokens: list[int]) -> int:
        """How many tokens come before the answer, or 0 if the sample did not reason."""
        if self.parts(tokens).reasoning is None:
            return 0

        def has_answer(last: int) -> bool:
            parts = self._parse(tokens[: last + 1])
            return parts.reasoning is not None and bool(parts.answer or parts.calls)

        return bisect_left(range(len(tokens)), True, key=has_answer)

    def reply(self, tokens: list[int]) -> list[int]:
        """The tokens up to the answer's stop string, as the history for a follow-up turn."""
        tokens = self.detokenizer.without_end(tokens)
        answer = self._parse(tokens).answer
        if not (excess := len(answer) - len(self.detokenizer.cut(answer))):
            return tokens
        kept = self.detokenizer.decode(tokens)[:-excess]
        length = len(tokens)
        while not kept.startswith(head := self.detokenizer.decode(tokens[:length])):
            length -= 1
        return tokens[:length] + self.vocabulary.encode(kept[len(head) :])

    def _parse(self, tokens: list[int]) -> ParsedOutput:
        if self.is_constrained:
            return self._parse_constrained(tokens)
        parts = self._parse_unconstrained(tokens) if self.tags or self.call_format else None
        return parts or ParsedOutput(None, self.detokenizer.decode(tokens).removeprefix(self.lead))

    def _parse_constrained(self, tokens: list[int]) -> ParsedOutput:
        """Under a constraint the tags are in known places, and the answer is exactly the bytes that the grammar saw."""
        output, tags = _OutputBytes(tokens, self.vocabulary, self.detokenizer.skips_special), self.tags
        reasoning, start, in_reasoning = None, 0, False
        if tags and (self.phase is Phase.REASONING or (self.phase is Phase.START and tags.opens(tokens))):
            first = 0 if self.phase is Phase.REASONING else len(tags.format.opening.encode())
            last = output.data.find(tags.closing, first)
            if last < 0:
                in_reasoning, last = True, len(output.data)
            reasoning = output.text([(first, last)]).strip()
            start = last + len(tags.closing + tags.to_answer)
        elif tags and self.phase is Phase.START:
            start = len(tags.format.header.encode())
        answer = output.data[start:].removeprefix(self.lead.encode())
        if (format := self.call_format) and answer:
            call = answer.decode(errors="replace").removeprefix(format.opening).removesuffix(format.closing)
            return ParsedOutput(reasoning, "", (call,), in_reasoning, True)
        return ParsedOutput(reasoning, answer.decode(errors="replace"), (), in_reasoning, bool(start))

    def _parse_unconstrained(self, tokens: list[int]) -> ParsedOutput | None:
        """Search the output for tags. None if it has none, and so is all answer."""
        tags, format = self.tags, self.call_format
        opened = tags.format.opening.encode() if tags and self.phase is Phase.REASONING else b""
        output = _OutputBytes(tokens, self.vocabulary, self.detokenizer.skips_special, opened)
        whole = rest = [(0, len(output.data))]
        found = output.find(tags.pattern, rest) if tags else []
        rest = _without(rest, [match.span() for match in found])
        calls = output.find(format.pattern, rest) if format else []
        rest = _without(rest, [match.span() for match in calls])
        if tags:
            rest = _without(rest, [match.span() for match in output.find(tags.headers, rest)])
        if rest == whole or not output.data:
            return None
        reasoning = "\n\n".join(output.text([match.span(1)]).strip() for match in found) if found else None
        answer = output.text(rest).lstrip()
        blocks = tuple(call[1].decode(errors="replace") for call in calls)
        is_unclosed = bool(found) and not found[-1][2]
        return ParsedOutput(reasoning, answer.rstrip() if calls else answer, blocks, is_unclosed, has_markup=True)


class _OutputBytes:
    """A sample's bytes, in which a tag is found whether it is one token or several. `prefix` is the prompt's end."""

    def __init__(self, tokens: list[int], vocabulary: Vocabulary, skips_special: bool, prefix: bytes = b"") -> None:
        pieces = list(map(vocabulary.piece, tokens))
        self.data = prefix + b"".join(pieces)
        spans = pairwise(accumulate(map(len, pieces), initial=len(prefix)))
        skipped = vocabulary.special_tokens if skips_special else ()
        self._skipped = [span for token, span in zip(tokens, spans, strict=True) if token in skipped]

    def text(self, spans: Iterable[Span]) -> str:
        return b"".join(self.data[start:end] for start, end in _without(spans, self._skipped)).decode(errors="replace")

    def find(self, pattern: re.Pattern[bytes], spans: Iterable[Span]) -> list[re.Match[bytes]]:
        return [match for start, end in spans for match in pattern.finditer(self.data, start, end)]


def _without(spans: Iterable[Span], holes: list[Span]) -> list[Span]:
    """What is left of `spans` once `holes` are removed. Both must be in order."""
    left = []
    for start, end in spans:
        for hole_start, hole_end in holes:
            if hole_start < end and hole_end > start:
                left.append((start, hole_start))
                start = hole_end
        left.append((start, end))
    return [(start, end) for start, end in left if start < end]
