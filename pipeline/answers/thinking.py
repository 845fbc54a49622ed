"""Reasoning models: the thought between <think> and </think> is free, and is no part of the answer."""

from collections.abc import Callable, Sequence
from enum import Enum
from functools import cache, cached_property
from itertools import takewhile

from pipeline.answers.vocabulary import Vocabulary
from pipeline.engine.steering import Constraint
from pipeline.models.checkpoint import Checkpoint

OPEN, CLOSE = b"<think>", b"</think>"
GAP = b"\n\n"  # what these models write before the answer


class Block(Enum):
    """What a prompt has done with the block of thought."""

    UNOPENED = 0
    OPEN = 1
    CLOSED = 2


def thinks(checkpoint: Checkpoint) -> bool:
    tokenizer, tags = checkpoint.tokenizer, (OPEN.decode(), CLOSE.decode())
    has_tokens = all(tokenizer.backend_tokenizer.token_to_id(tag) is not None for tag in tags)
    return has_tokens or any(tag in str(tokenizer.chat_template) for tag in tags)


class Thoughts:
    """Works on bytes, so that a tag may be a control token, an ordinary one or several."""

    def __init__(self, checkpoint: Checkpoint, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._size = checkpoint.architecture.vocabulary_size
        self._end_tokens = checkpoint.end_tokens
        opening, closing = (checkpoint.tokenizer.backend_tokenizer.token_to_id(tag.decode()) for tag in (OPEN, CLOSE))
        self._tags = {opening, closing}
        self._hidden = vocabulary.control_tokens - self._tags
        self._opening_token = opening
        self.mask = cache(self._mask)

    @cached_property
    def opening(self) -> list[int]:
        return self.vocabulary.encode(OPEN.decode()) if self._opening_token is None else [self._opening_token]

    def block_after(self, prompt: Sequence[int]) -> Block:
        """Only the last turn counts: a tag in an earlier one is a past thought, or a cell's text."""
        backwards = map(int, reversed(prompt))
        turn = list(takewhile(lambda token: token in self._tags or not self.vocabulary.is_marker(token), backwards))
        text = self.vocabulary.spell(turn[::-1])
        opened, closed = text.rfind(OPEN), text.rfind(CLOSE)
        return Block.OPEN if opened > closed else Block.CLOSED if closed > opened else Block.UNOPENED

    def split(self, tokens: list[int], block: Block, constrained: bool) -> tuple[bytes, bytes] | None:
        """The thought and the answer, or None if there is no thought."""
        text = b"".join(map(self.shown, tokens))
        # Under a constraint, other tokens that spell the tag are the answer's.
        opens = tokens[:1] == self.opening[:1] if constrained else text.lstrip().startswith(OPEN)
        if block is Block.CLOSED or (block is Block.UNOPENED and not opens):
            return None
        thought, _, answer = text.partition(CLOSE)
        return thought.lstrip().removeprefix(OPEN).strip(), answer[len(GAP) :] if constrained else answer.lstrip()

    def is_thinking(self, tokens: list[int], block: Block) -> bool:
        """Whether an unconstrained sample has a thought that it has yet to close."""
        return self.split(tokens, block, False) is not None and CLOSE not in b"".join(map(self.shown, tokens))

    def shown(self, token: int) -> bytes:
        return b"" if token in self._hidden else self.vocabulary.piece(token)

    def _mask(self, begun: bytes) -> bytes:
        """Inside a thought that ends with this much of the closing tag: no end of turn, and no start of an answer."""
        mask = bytearray([1]) * self._size
        for token in range(self._size):
            after = (begun + self.vocabulary.piece(token)).partition(CLOSE)[2]
            if token in self._end_tokens or not GAP.startswith(after):
                mask[token] = 0
        return bytes(mask)


class AfterThought:
    """A constraint that lets one sample think, and then hands it to the answer's."""

    def __init__(self, thoughts: Thoughts, block: Block, answer: Callable[[], Constraint]) -> None:
        self._thoughts = thoughts
        self._block = block
        self._answer = answer()
        self._tail = b""  # of the thought, where a closing tag may have begun
        self._due: list[int] = []

    def allowed(self) -> bytes:
        if self._block is Block.OPEN:
            begun = max((CLOSE[:size] for size in range(len(CLOSE)) if self._tail.endswith(CLOSE[:size])), key=len)
            return self._thoughts.mask(begun)
        mask = self._answer.allowed()
        if self._block is Block.UNOPENED:
            opening = self._thoughts.opening[0]
            return mask[:opening] + b"\1" + mask[opening + 1 :]
        return mask

    def forced(self) -> list[int]:
        due, self._due = self._due, []
        return due + self._answer.forced() if self._block is Block.CLOSED else due

    def accept(self, token: int) -> None:
        if self._block is Block.OPEN:
            self._tail = self._tail[-len(CLOSE) :] + self._thoughts.shown(token)
            _, closed, after = self._tail.partition(CLOSE)
            if closed:
                self._block, self._due = Block.CLOSED, self._thoughts.vocabulary.encode(GAP[len(after) :].decode())
        elif self._block is Block.UNOPENED and token == self._thoughts.opening[0]:
            self._block, self._due = Block.OPEN, self._thoughts.opening[1:]
        else:
            self._block = Block.CLOSED
            self._answer.accept(token)
