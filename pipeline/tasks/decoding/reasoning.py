"""Constrained decoding for reasoning models: a token budget for the reasoning, and a grammar that starts after it."""

import re
from collections.abc import Callable, Sequence
from enum import Enum
from functools import cache
from itertools import takewhile

from pipeline.core.masks import mask_words, packed, with_tokens
from pipeline.core.step import Mask
from pipeline.engine.constraints import Constraint
from pipeline.models.loading.checkpoint import Checkpoint
from pipeline.prompts.chat.reasoning_formats import ReasoningFormat
from pipeline.prompts.tokenizing.prompt_encoder import common_prefix_length
from pipeline.prompts.tokenizing.vocabulary import Vocabulary


class Phase(Enum):
    """Where a reply is, relative to its block of reasoning."""

    START = 0  # the block has not been opened, and may never be
    REASONING = 1
    ANSWER = 2


class ReasoningTokens:
    """A reasoning format in one model's tokens. It works on bytes, so a tag may be one token or several."""

    def __init__(self, format: ReasoningFormat, checkpoint: Checkpoint, vocabulary: Vocabulary) -> None:
        self.format, self.vocabulary = format, vocabulary
        self.vocabulary_size = checkpoint.architecture.vocabulary_size
        self.no_tokens = bytes(4 * mask_words(self.vocabulary_size))  # a mask
        self.encode = cache(vocabulary.encode_markup)
        self.mask = cache(self._mask)
        self.closing, self.to_answer = format.closing.encode(), format.to_answer.encode()
        self._end_tokens = checkpoint.end_tokens
        self._tag_parts = set(vocabulary.split_tags(format.opening + format.closing))
        # The tokens with which reasoning and a direct answer both begin.
        opening = self.encode(format.opening)
        self.common_start = opening[: common_prefix_length(opening, self.encode(format.header))]
        # Matches the reasoning in a reply. Its groups are the text, and the closing tag if there is one.
        start = format.channel or rf"\A\s*{re.escape(format.opening)}"
        self.pattern = re.compile(rf"{start}(.*?)({re.escape(format.closing)}|\Z)".encode(), re.DOTALL)
        self.headers = re.compile(format.headers.encode(), re.DOTALL)

    def phase_after(self, prompt: Sequence[int]) -> Phase:
        """The phase at the end of a prompt. Only its last turn counts, since earlier ones may hold past reasoning."""
        format, is_marker = self.format, self.vocabulary.is_marker
        turn = takewhile(lambda token: token in self._tag_parts or not is_marker(token), map(int, reversed(prompt)))
        text = self.vocabulary.spell(list(turn)[::-1])
        if format.header:  # then every message ends with the closing tag
            text = text.rpartition(self.closing)[2]
        opened = text.rfind(format.opening.rstrip().encode())
        closed = text.rfind(format.header.encode() or self.closing)
        if opened != closed:
            return Phase.REASONING if opened > closed else Phase.ANSWER
        # A raw prompt may stop anywhere, and a header belongs only after the role.
        return Phase.ANSWER if format.header and not text.rstrip().endswith(b"assistant") else Phase.START

    def opens(self, tokens: list[int]) -> bool:
        """Whether a constrained sample chose to reason. Other tokens that spell the tag belong to the answer."""
        length = len(self.common_start) + 1
        return tokens[:length] == self.encode(self.format.opening)[:length]

    def _mask(self, begun: bytes) -> bytes:
        """The mask inside reasoning that ends with `begun` of the closing tag: no end of turn, and no answer yet."""
        pieces = map(self.vocabulary.piece, range(self.vocabulary_size))
        past_tag = ((begun + piece).partition(self.closing)[2] for piece in pieces)
        ends = self._end_tokens
        return packed(token not in ends and self.to_answer.startswith(rest) for token, rest in enumerate(past_tag))


class _ReasoningTracker:
    """Follows one sample through its reasoning, which may have at most `budget` tokens."""

    def __init__(self, tags: ReasoningTokens, phase: Phase, budget: int | None) -> None:
        self._tags = tags
        self._phase = phase
        self._budget_left = budget
        self._tail = b""  # the last bytes of the reasoning, where a closing tag may have begun

    def _accept_reasoning(self, token: int) -> bytes | None:
        """Consume a token. If it completes the closing tag, return the bytes that follow the tag."""
        closing = self._tags.closing
        self._tail = self._tail[-len(closing) :] + self._tags.vocabulary.piece(token)
        self._budget_left = self._budget_left and self._budget_left - 1
        _, closed, after = self._tail.partition(closing)
        if closed:
            self._phase = Phase.ANSWER
        return after if closed else None

    def _close_if_spent(self, then: str) -> list[int]:
        """The tokens that close the reasoning if its budget is spent, followed by those of `then`."""
        if self._phase is not Phase.REASONING or self._budget_left != 0:
            return []
        self._phase = Phase.ANSWER
        format = self._tags.format
        after = "" if self._tail.endswith(format.after.encode()) else format.after
        return self._tags.encode(after + format.closing + then).copy()


class ReasoningBudget(_ReasoningTracker):
    """A constraint that closes a sample's reasoning at its budget, and otherwise allows every token."""

    def __init__(self, tags: ReasoningTokens, phase: Phase, budget: int, may_call_tools: bool) -> None:
        super().__init__(tags, phase, budget)
        self._then = tags.format.gap if may_call_tools else tags.format.to_answer  # a call has its own header

    def allowed(self) -> bytes:
        return b""

    def forced(self) -> list[int]:
        return self._close_if_spent(self._then)

    def accept(self, token: int) -> None:
        if self._phase is Phase.REASONING:
            self._accept_reasoning(token)
        elif self._phase is Phase.START:
            opening = self._tags.format.opening.encode()
            self._tail = (self._tail + self._tags.vocabulary.piece(token)).lstrip()
            if self._tail.startswith(opening):
                self._phase = Phase.REASONING
            elif not opening.startswith(self._tail):
                self._phase = Phase.ANSWER


class ReasonThenAnswer(_ReasoningTracker):
    """A constraint that lets a sample reason freely, and then hands it over to the answer's constraint."""

    def __init__(
        self, tags: ReasoningTokens, phase: Phase, budget: int | None, answer: Callable[[], Constraint]
    ) -> None:
        super().__init__(tags, phase, budget)
        self._answer = answer()
        self._opening = tags.encode(tags.format.opening)[len(tags.common_start) :]
        self._header = tags.encode(tags.format.header)[len(tags.common_start) :]
        self._pending = tags.common_start.copy() if phase is Phase.START else []
        if phase is Phase.START and budget == 0 and self._header:
            self._phase, self._pending = Phase.ANSWER, self._pending + self._header

    def allowed(self) -> Mask:
        closing = self._tags.closing
        if self._phase is Phase.REASONING:
            starts = (closing[:end] for end in range(len(closing)))
            begun = max(filter(self._tail.endswith, starts), key=len)
            return self._tags.mask(begun)
        if self._phase is Phase.ANSWER:
            return self._answer.allowed()
        answer = self._tags.no_tokens if self._header else bytes(self._answer.allowed())
        return with_tokens(answer, (self._opening[0], *self._header[:1]))

    def forced(self) -> list[int]:
        pending, self._pending = self._pending + self._close_if_spent(self._tags.format.to_answer), []
        return pending + self._answer.forced() if self._phase is Phase.ANSWER else pending

    def accept(self, token: int) -> None:
        if self._phase is Phase.REASONING:
            if (after := self._accept_reasoning(token)) is not None:
                self._pending = self._tags.encode(self._tags.to_answer[len(after) :].decode())
        elif self._phase is Phase.START and token == self._opening[0]:
            self._phase, self._pending = Phase.REASONING, self._opening[1:]
        elif self._phase is Phase.START and self._header:
            self._phase, self._pending = Phase.ANSWER, self._header[1:]
        else:
            self._phase = Phase.ANSWER
            self._answer.accept(token)
