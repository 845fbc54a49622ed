"""Reasoning models: where a prompt has left the thought, and the constraints that steer a sample out of it."""

import re
from collections.abc import Callable, Sequence
from enum import Enum
from functools import cache
from itertools import takewhile

from pipeline.engine.constraints import Constraint
from pipeline.models.loading.checkpoint import Checkpoint
from pipeline.prompts.thought_formats import ThoughtFormat
from pipeline.prompts.tokenizing.prompt_encoder import shared_length
from pipeline.tasks.decoding.output_bytes import Markup


class Block(Enum):
    """What a prompt has done with the block of thought."""

    UNOPENED = 0
    OPEN = 1
    CLOSED = 2


class Thoughts:
    """A thought format in one model's tokens. Works on bytes, so a tag may be one token or several."""

    def __init__(self, format: ThoughtFormat, checkpoint: Checkpoint, markup: Markup) -> None:
        self.format, self.vocabulary = format, markup.vocabulary
        self.size = checkpoint.architecture.vocabulary_size
        self.encode = cache(markup.encode)
        self.mask = cache(self._mask)
        self.closing, self.to_answer = format.closing.encode(), format.to_answer.encode()
        self._end_tokens = checkpoint.end_tokens
        self._tags = {tag for tag in markup.split(format.opening + format.closing) if isinstance(tag, int)}
        # The tokens with which a thought and a direct answer both begin.
        opening = self.encode(format.opening)
        self.shared = opening[: shared_length(opening, self.encode(format.header))]
        self.pattern = re.compile(format.pattern.encode(), re.DOTALL)
        self.headers = re.compile(format.headers.encode(), re.DOTALL)

    def block_after(self, prompt: Sequence[int]) -> Block:
        """Only the last turn counts: a tag in an earlier one is a past thought, or a cell's text."""
        backwards, format = map(int, reversed(prompt)), self.format
        turn = list(takewhile(lambda token: token in self._tags or not self.vocabulary.is_marker(token), backwards))
        text = self.vocabulary.spell(turn[::-1])
        if format.header:  # then every message ends with the closing tag
            text = text.rpartition(self.closing)[2]
        opened = text.rfind(format.opening.rstrip().encode())
        closed = text.rfind(format.header.encode() or self.closing)
        if opened != closed:
            return Block.OPEN if opened > closed else Block.CLOSED
        # A raw prompt may stop anywhere, and a header belongs only after the role.
        return Block.CLOSED if format.header and not text.rstrip().endswith(b"assistant") else Block.UNOPENED

    def opens(self, tokens: list[int]) -> bool:
        """Whether a constrained sample chose to think. Other tokens that spell the tag are the answer's."""
        telling = len(self.shared) + 1
        return tokens[:telling] == self.encode(self.format.opening)[:telling]

    def forced_closing(self, tail: bytes, then: str) -> list[int]:
        """What ends a thought that has `tail` as its last bytes."""
        after = "" if tail.endswith(self.format.after.encode()) else self.format.after
        return self.encode(after + self.format.closing + then).copy()

    def _mask(self, begun: bytes) -> bytes:
        """Inside a thought that ends with this much of the closing tag: no end of turn, and no start of an answer."""
        mask = bytearray([1]) * self.size
        for token in range(self.size):
            after = (begun + self.vocabulary.piece(token)).partition(self.closing)[2]
            if token in self._end_tokens or not self.to_answer.startswith(after):
                mask[token] = 0
        return bytes(mask)


class _Thinker:
    """Follows one sample through its thought, which may have `budget` tokens."""

    def __init__(self, thoughts: Thoughts, block: Block, budget: int | None) -> None:
        self._thoughts = thoughts
        self._block = block
        self._left = budget
        self._tail = b""  # of the thought, where a closing tag may have begun

    def _think(self, token: int) -> bytes | None:
        """What follows the closing tag, if this token completes it."""
        closing = self._thoughts.closing
        self._tail = self._tail[-len(closing) :] + self._thoughts.vocabulary.piece(token)
        self._left = self._left and self._left - 1
        _, closed, after = self._tail.partition(closing)
        if closed:
            self._block = Block.CLOSED
        return after if closed else None

    def _cut_short(self, then: str) -> list[int]:
        """The tokens that close the thought, if its budget is spent."""
        if self._block is not Block.OPEN or self._left != 0:
            return []
        self._block = Block.CLOSED
        return self._thoughts.forced_closing(self._tail, then)


class ThoughtBudget(_Thinker):
    """A constraint that closes a sample's thought at its budget, and otherwise leaves it free."""

    def __init__(self, thoughts: Thoughts, block: Block, budget: int, may_call_tools: bool) -> None:
        super().__init__(thoughts, block, budget)
        self._then = thoughts.format.gap if may_call_tools else thoughts.format.to_answer  # a call has its own header

    def allowed(self) -> bytes:
        return b""

    def forced(self) -> list[int]:
        return self._cut_short(self._then)

    def accept(self, token: int) -> None:
        if self._block is Block.OPEN:
            self._think(token)
        elif self._block is Block.UNOPENED:
            opening = self._thoughts.format.opening.encode()
            self._tail = (self._tail + self._thoughts.vocabulary.piece(token)).lstrip()
            if self._tail.startswith(opening):
                self._block = Block.OPEN
            elif not opening.startswith(self._tail):
                self._block = Block.CLOSED


class AfterThought(_Thinker):
    """A constraint that lets one sample think, and then hands it to the answer's."""

    def __init__(self, thoughts: Thoughts, block: Block, budget: int | None, answer: Callable[[], Constraint]) -> None:
        super().__init__(thoughts, block, budget)
        self._answer = answer()
        self._opening, self._header = (
            thoughts.encode(text)[len(thoughts.shared) :] for text in (thoughts.format.opening, thoughts.format.header)
        )
        self._due = thoughts.shared.copy() if block is Block.UNOPENED else []
        if block is Block.UNOPENED and budget == 0 and self._header:
            self._block, self._due = Block.CLOSED, self._due + self._header

    def allowed(self) -> bytes:
        closing = self._thoughts.closing
        if self._block is Block.OPEN:
            begun = max(
                (closing[:size] for size in range(len(closing)) if self._tail.endswith(closing[:size])), key=len
            )
            return self._thoughts.mask(begun)
        if self._block is Block.CLOSED:
            return self._answer.allowed()
        mask = bytearray(self._thoughts.size if self._header else self._answer.allowed())
        for token in (self._opening[0], *self._header[:1]):
            mask[token] = 1
        return bytes(mask)

    def forced(self) -> list[int]:
        due, self._due = self._due + self._cut_short(self._thoughts.format.to_answer), []
        return due + self._answer.forced() if self._block is Block.CLOSED else due

    def accept(self, token: int) -> None:
        if self._block is Block.OPEN:
            if (after := self._think(token)) is not None:
                self._due = self._thoughts.encode(self._thoughts.to_answer[len(after) :].decode())
        elif self._block is Block.UNOPENED and token == self._opening[0]:
            self._block, self._due = Block.OPEN, self._opening[1:]
        elif self._block is Block.UNOPENED and self._header:
            self._block, self._due = Block.CLOSED, self._header[1:]
        else:
            self._block = Block.CLOSED
            self._answer.accept(token)
