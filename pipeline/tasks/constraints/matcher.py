"""A sample's position in a grammar: the tokens that are forced there, and the mask of those that are allowed."""

import re
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from functools import cached_property, lru_cache

import numpy as np
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import fill_next_token_bitmask_par

from pipeline.core import machine
from pipeline.core.masks import MaskRows, mask_words
from pipeline.errors import RowError
from pipeline.prompts.tokenizing.prompt_encoder import common_prefix_length
from pipeline.prompts.tokenizing.vocabulary import Vocabulary

MAX_THREADS = 32  # llguidance's own limit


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
        pieces, order = self._pieces, self._order
        for end in range(1, len(forced) + 1):
            start = forced[:end]
            for index in range(bisect_left(order, start, key=pieces.__getitem__), len(order)):
                piece = pieces[order[index]]
                if piece != start and not piece.startswith(forced):
                    break
                yield order[index]

    @cached_property
    def _order(self) -> list[int]:
        """The tokens, sorted by their bytes."""
        return sorted(range(len(self._pieces)), key=self._pieces.__getitem__)


class MaskFiller:
    """The threads that compute the masks of one tokenizer's grammars."""

    def __init__(self, vocabulary_size: int, threads: int | None) -> None:
        self.words = mask_words(vocabulary_size)
        self._threads = min(threads or machine.usable_cores(), MAX_THREADS)

    @cached_property
    def executor(self) -> LLExecutor:
        return LLExecutor(self._threads)


class Matcher:
    """The constraint of one sample. It is also the `LazyMask` of its next token."""

    def __init__(
        self, matcher: LLMatcher, filler: MaskFiller, end_token: int, jump_forward: JumpForward | None
    ) -> None:
        self._matcher, self._filler = matcher, filler
        self._end_token = end_token
        self._jump_forward = jump_forward
        self._is_holding_back = False  # whether `forced` kept back tokens that llguidance would force

    def allowed(self) -> "Matcher":
        return self

    def __bytes__(self) -> bytes:
        rows = np.empty((1, self._filler.words), np.int32)
        self.fill({0: self}, rows)
        self.check()
        return rows.tobytes()

    def fill(self, masks: Mapping[int, "Matcher"], rows: MaskRows) -> None:
        matchers = [(mask._matcher, row) for row, mask in masks.items()]
        fill_next_token_bitmask_par(self._filler.executor, matchers, rows)
        for row, mask in masks.items():
            if mask._is_holding_back:
                mask._widen(rows[row].data.cast("B"))

    def _widen(self, mask: memoryview) -> None:
        """llguidance allows only the token that it would force. Allow every one that fits."""
        assert self._jump_forward
        for token in self._jump_forward.candidates(self._matcher.compute_ff_bytes()):
            mask[token // 8] |= self._matcher.validate_tokens([token]) << token % 8

    def forced(self) -> list[int]:
        tokens, self._is_holding_back = self._matcher.compute_ff_tokens(), False
        if tokens and self._jump_forward:
            text = self._matcher.compute_ff_bytes()
            if (count := self._jump_forward.settled(text, tuple(tokens))) < len(tokens):
                tokens, self._is_holding_back = tokens[:count], True
        if tokens:
            self._matcher.consume_tokens(tokens)
        self.check()
        return [*tokens, self._end_token] if self._matcher.is_stopped() else tokens

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self.check()

    def check(self) -> None:
        if self._matcher.is_error():
            raise RowError(f"the schema or regex cannot be followed: {cause_of(self._matcher.get_error())}")


def cause_of(error: str) -> str:
    """llguidance's message, without its excerpt of a grammar that the user never wrote."""
    if "NoExtensionBias" in error:
        return "no text can satisfy it"
    message = re.split(r"\n +(?:\d+ \||while processing)", error)[0]
    message = message.rpartition("\nerror: ")[2].replace("<non-verbose/>", "")
    message = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", message)
    return f"{' '.join(message.split()):.300}"
