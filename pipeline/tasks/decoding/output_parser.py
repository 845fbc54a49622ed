"""Splits a sample's tokens into its reasoning, its tool calls and its answer, and finds where the answer stops."""

from bisect import bisect_left
from dataclasses import dataclass
from typing import NamedTuple

from pipeline.prompts.tokenizing.detokenizer import Detokenizer
from pipeline.tasks.constraints.vocabulary import Vocabulary
from pipeline.tasks.decoding.output_bytes import OutputBytes, Span, without
from pipeline.tasks.decoding.reasoning import ReasoningState, ReasoningTokens
from pipeline.tasks.tool_calls.formats import CallFormat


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
    state: ReasoningState  # at the end of the prompt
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

    def count_thought(self, tokens: list[int]) -> int:
        """How many tokens come before the answer, or 0 if the sample did not reason."""
        if self.parts(tokens).reasoning is None:
            return 0

        def has_answer(last: int) -> bool:
            parts = self._parse(tokens[: last + 1])
            return parts.reasoning is not None and bool(parts.answer or parts.calls)

        return bisect_left(range(len(tokens)), True, key=has_answer)

    def reply(self, tokens: list[int]) -> list[int]:
        """The tokens up to the answer's stop string, as the history for a follow-up turn."""
        detokenizer = self.detokenizer
        tokens = detokenizer.without_end(tokens)
        answer = self._parse(tokens).answer
        if not (excess := len(answer) - len(detokenizer.cut(answer))):
            return tokens
        kept = detokenizer.decode(tokens)[:-excess]
        length = len(tokens)
        while not kept.startswith(head := detokenizer.decode(tokens[:length])):
            length -= 1
        return tokens[:length] + self.vocabulary.encode(kept[len(head) :])

    def _parse(self, tokens: list[int]) -> ParsedOutput:
        if self.is_constrained:
            return self._parse_constrained(tokens)
        parts = self._parse_unconstrained(tokens) if self.tags or self.call_format else None
        return parts or ParsedOutput(None, self.detokenizer.decode(tokens).removeprefix(self.lead))

    def _parse_constrained(self, tokens: list[int]) -> ParsedOutput:
        """Under a constraint the tags are in known places, and the answer is exactly the bytes that the grammar saw."""
        output, tags = OutputBytes(tokens, self.vocabulary), self.tags
        reasoning, start, in_reasoning = None, 0, False
        if tags and (
            self.state is ReasoningState.OPEN or (self.state is ReasoningState.UNOPENED and tags.opens(tokens))
        ):
            first = 0 if self.state is ReasoningState.OPEN else len(tags.format.opening.encode())
            last = output.data.find(tags.closing, first)
            in_reasoning, last = last < 0, len(output.data) if last < 0 else last
            reasoning = self._text(output, [(first, last)]).strip()
            start = last + len(tags.closing + tags.to_answer)
        elif tags and self.state is ReasoningState.UNOPENED:
            start = len(tags.format.header.encode())
        answer = output.data[start:].removeprefix(self.lead.encode())
        if (format := self.call_format) and answer:
            call = answer.decode(errors="replace").removeprefix(format.opening).removesuffix(format.closing)
            return ParsedOutput(reasoning, "", (call,), in_reasoning, True)
        return ParsedOutput(reasoning, answer.decode(errors="replace"), (), in_reasoning, bool(start))

    def _parse_unconstrained(self, tokens: list[int]) -> ParsedOutput | None:
        """Search the output for tags. None if it has none, and so is all answer."""
        tags, format = self.tags, self.call_format
        opened = tags.format.opening.encode() if tags and self.state is ReasoningState.OPEN else b""
        output = OutputBytes(tokens, self.vocabulary, opened)
        whole = rest = [(0, len(output.data))]
        found = output.find(tags.pattern, rest) if tags else []
        rest = without(rest, [match.span() for match in found])
        calls = output.find(format.pattern, rest) if format else []
        rest = without(rest, [match.span() for match in calls])
        if tags:
            rest = without(rest, [match.span() for match in output.find(tags.headers, rest)])
        if rest == whole or not output.data:
            return None
        reasoning = "\n\n".join(self._text(output, [match.span(1)]).strip() for match in found) if found else None
        answer = self._text(output, rest).lstrip()
        blocks = tuple(call[1].decode(errors="replace") for call in calls)
        return ParsedOutput(
            reasoning, answer.rstrip() if calls else answer, blocks, bool(found) and not found[-1][2], True
        )

    def _text(self, output: OutputBytes, spans: list[Span]) -> str:
        return output.text(spans, self.detokenizer.skip_special_tokens)
