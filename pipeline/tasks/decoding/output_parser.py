"""Which of a sample's tokens are its thought, its tool calls and its answer, and where the answer stops."""

from bisect import bisect_left
from dataclasses import dataclass
from typing import NamedTuple

from pipeline.prompts.tokenizing.detokenizer import Detokenizer
from pipeline.tasks.constraints.vocabulary import Vocabulary
from pipeline.tasks.decoding.output_bytes import Span, Spelling, without
from pipeline.tasks.decoding.reasoning import Block, Thoughts
from pipeline.tasks.tool_calls.formats import CallFormat


class Parts(NamedTuple):
    thought: str | None
    answer: str
    calls: tuple[str, ...] = ()  # the text of each block of tool calls
    is_thinking: bool = False  # the thought was never closed
    has_markup: bool = False  # tokens were spent on something other than the answer


@dataclass(frozen=True, eq=False)
class Reading:
    detokenizer: Detokenizer
    vocabulary: Vocabulary
    thoughts: Thoughts | None  # None if the sample cannot think
    block: Block
    is_constrained: bool
    lead: str = ""  # whitespace that may come before the answer, and is no part of it
    call_format: CallFormat | None = None

    def parts(self, tokens: list[int]) -> Parts:
        parts = self._uncut(self.detokenizer.without_end(tokens))
        return parts._replace(answer=self.detokenizer.cut(parts.answer))

    def reached_stop(self, tokens: list[int]) -> bool:
        """For a sample that may think. The cheap tests come first, as this runs after every token."""
        if tokens[-1] in self.detokenizer.end_tokens:
            return not self._uncut(tokens[:-1]).is_thinking
        if not self.detokenizer.reached_stop(tokens):
            return False
        answer = self._uncut(tokens).answer
        return self.detokenizer.cut(answer) != answer

    def count_thought(self, tokens: list[int]) -> int:
        """The tokens before the answer, if the sample thought."""
        if self.parts(tokens).thought is None:
            return 0

        def has_answer(last: int) -> bool:
            parts = self._uncut(tokens[: last + 1])
            return parts.thought is not None and bool(parts.answer or parts.calls)

        return bisect_left(range(len(tokens)), True, key=has_answer)

    def reply(self, tokens: list[int]) -> list[int]:
        """The tokens up to where the answer stops."""
        detokenizer = self.detokenizer
        tokens = detokenizer.without_end(tokens)
        answer = self._uncut(tokens).answer
        if not (excess := len(answer) - len(detokenizer.cut(answer))):
            return tokens
        kept = detokenizer.decode(tokens)[:-excess]
        length = len(tokens)
        while not kept.startswith(head := detokenizer.decode(tokens[:length])):
            length -= 1
        return tokens[:length] + self.vocabulary.encode(kept[len(head) :])

    def _uncut(self, tokens: list[int]) -> Parts:
        if self.is_constrained:
            return self._constrained(tokens)
        parts = self._free(tokens) if self.thoughts or self.call_format else None
        return parts or Parts(None, self.detokenizer.decode(tokens).removeprefix(self.lead))

    def _constrained(self, tokens: list[int]) -> Parts:
        """The layout was forced, and the answer is the very bytes that the grammar saw."""
        spelling, thoughts = Spelling(tokens, self.vocabulary), self.thoughts
        thought, start, is_thinking = None, 0, False
        if thoughts and (self.block is Block.OPEN or (self.block is Block.UNOPENED and thoughts.opens(tokens))):
            first = 0 if self.block is Block.OPEN else len(thoughts.format.opening.encode())
            last = spelling.data.find(thoughts.closing, first)
            is_thinking, last = last < 0, len(spelling.data) if last < 0 else last
            thought = self._text(spelling, [(first, last)]).strip()
            start = last + len(thoughts.closing + thoughts.to_answer)
        elif thoughts and self.block is Block.UNOPENED:
            start = len(thoughts.format.header.encode())
        answer = spelling.data[start:].removeprefix(self.lead.encode())
        if (format := self.call_format) and answer:
            call = answer.decode(errors="replace").removeprefix(format.opening).removesuffix(format.closing)
            return Parts(thought, "", (call,), is_thinking, True)
        return Parts(thought, answer.decode(errors="replace"), (), is_thinking, bool(start))

    def _free(self, tokens: list[int]) -> Parts | None:
        """None if the sample is all answer."""
        thoughts, format = self.thoughts, self.call_format
        ending = thoughts.format.opening.encode() if thoughts and self.block is Block.OPEN else b""
        spelling = Spelling(tokens, self.vocabulary, ending)
        whole = rest = [(0, len(spelling.data))]
        found = spelling.find(thoughts.pattern, rest) if thoughts else []
        rest = without(rest, [match.span() for match in found])
        calls = spelling.find(format.pattern, rest) if format else []
        rest = without(rest, [match.span() for match in calls])
        if thoughts:
            rest = without(rest, [match.span() for match in spelling.find(thoughts.headers, rest)])
        if rest == whole or not spelling.data:
            return None
        thought = "\n\n".join(self._text(spelling, [match.span(1)]).strip() for match in found) if found else None
        answer = self._text(spelling, rest).lstrip()
        blocks = tuple(call[1].decode(errors="replace") for call in calls)
        return Parts(thought, answer.rstrip() if calls else answer, blocks, bool(found) and not found[-1][2], True)

    def _text(self, spelling: Spelling, spans: list[Span]) -> str:
        return spelling.text(spans, self.detokenizer.skips_control_tokens)
