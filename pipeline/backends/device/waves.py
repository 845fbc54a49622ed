"""Plans a step's recurrent spans for a device, as padded blocks of spans that can run at once.

A span waits only for the one whose state it continues, and takes that state from its result and not from the pool.
The pool is written at the end of a round of spans. So a slot that is reused within a step delays nothing.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.backends.device.arrays import Array
from pipeline.core.step import NO_STATE, RecurrentSpan

CHUNK = 64  # tokens whose effects on each other are one matrix product
BLOCK_TOKENS = 2048  # the most in a block, padding included. A longer span is cut
LENGTHS = (1, 16, CHUNK, 4 * CHUNK, 16 * CHUNK, BLOCK_TOKENS)  # spans share a block if they fit the same of these
ZEROS, POOL = -2, -1  # where a state comes from, if not from a block

Upload = Callable[[NDArray[Any]], Array]


class Block(NamedTuple):
    """Spans that run at once. Each is padded with its own last token, so it never holds another row's numbers."""

    tokens: Array  # [spans, length], as indexes into the step. A length above CHUNK is a multiple of it
    is_real: Array  # of the same shape, and false for padding
    lengths: Array
    # The first states, in runs: `ZEROS`, `POOL` or the number of an earlier block in the round, and the rows of that.
    sources: list[tuple[int, Array]]
    # The rows of the last states that go to the pool, or None for all of them, and their slots.
    stores: tuple[Array | None, Array] | None


class Waves(NamedTuple):
    rounds: list[list[Block]]
    order: Array  # where each token of the step is among the padded tokens of all blocks


@dataclass(eq=False)
class _Piece:
    """A span, or a part of a long one."""

    first: int
    length: int
    source: int
    parent: "_Piece | None"  # whose last state it starts from, in place of the source slot's
    wave: int
    target: int = NO_STATE
    place: tuple[int, int] = (0, 0)  # its block and its row there

    @property
    def origin(self) -> tuple[int, int]:
        if self.parent:
            return self.parent.place
        return (ZEROS, 0) if self.source == NO_STATE else (POOL, self.source)


def plan_waves(spans: Sequence[RecurrentSpan], round_spans: int, upload: Upload) -> Waves:
    """A round holds the states of up to `round_spans` spans outside the pool."""
    rounds, order, padded = list[list[Block]](), np.empty(spans[-1].end, np.int64), 0
    for start in range(0, len(spans), round_spans):
        rounds.append([])
        for number, pieces in enumerate(_batches(_pieces(spans[start : start + round_spans]))):
            pieces.sort(key=lambda piece: piece.origin)
            longest = max(piece.length for piece in pieces)
            length = longest if longest <= CHUNK else -(-longest // CHUNK) * CHUNK
            for row, piece in enumerate(pieces):
                piece.place = number, row
                order[piece.first : piece.first + piece.length] = range(padded, padded + piece.length)
                padded += length
            rounds[-1].append(_block(pieces, length, upload))
    return Waves(rounds, upload(order))


def _pieces(spans: Sequence[RecurrentSpan]) -> list[_Piece]:
    pieces, last_writers = list[_Piece](), dict[int, _Piece]()
    for span in spans:
        parent = last_writers.get(span.source)
        for first in range(span.first, span.end, BLOCK_TOKENS):
            wave = parent.wave + 1 if parent else 0
            parent = _Piece(first, min(BLOCK_TOKENS, span.end - first), span.source, parent, wave)
            pieces.append(parent)
        if span.target != NO_STATE:
            last_writers[span.target] = pieces[-1]
    for slot, piece in last_writers.items():
        piece.target = slot
    return pieces


def _batches(pieces: list[_Piece]) -> Iterator[list[_Piece]]:
    """The pieces of each block, wave by wave."""

    def kind(piece: _Piece) -> tuple[int, int]:
        return piece.wave, next(length for length in LENGTHS if piece.length <= length)

    for (_, length), group in groupby(sorted(pieces, key=kind), kind):
        alike, most = list(group), BLOCK_TOKENS // length
        yield from (alike[start : start + most] for start in range(0, len(alike), most))


def _block(pieces: list[_Piece], length: int, upload: Upload) -> Block:
    firsts, lengths, targets = np.array([(piece.first, piece.length, piece.target) for piece in pieces]).T.copy()
    offsets, runs = np.arange(length), groupby((piece.origin for piece in pieces), lambda origin: origin[0])
    kept = np.flatnonzero(targets != NO_STATE)
    return Block(
        tokens=upload(firsts[:, None] + np.minimum(offsets, lengths[:, None] - 1)),
        is_real=upload(offsets < lengths[:, None]),
        lengths=upload(lengths),
        sources=[(origin, upload(np.array([row for _, row in run]))) for origin, run in runs],
        stores=(upload(kept) if len(kept) < len(pieces) else None, upload(targets[kept])) if len(kept) else None,
    )
