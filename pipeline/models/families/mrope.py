"""Multimodal RoPE, in which each token has a position in time, in height and in width."""

from collections.abc import Iterable, Sequence

from pipeline.core.step import MRopePosition

Span = tuple[int, Sequence[MRopePosition]]  # its first token's index, and its tokens' positions if it began at zero


def interleaved_axes(sections: Sequence[int], pairs: int) -> tuple[int, ...]:
    """The axis of each RoPE pair: time, height and width in turn. Time replaces an axis that has had its share."""
    return tuple(pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(pairs))


def prompt_positions(length: int, spans: Iterable[Span]) -> list[MRopePosition]:
    """The positions of a prompt's tokens. Text and spans go on from the largest position before them."""
    positions: list[MRopePosition] = []
    start = 0
    for first, offsets in [*spans, (length, ())]:
        text = range(start, start + first - len(positions))
        positions += [(at, at, at) for at in text]
        positions += [(text.stop + time, text.stop + y, text.stop + x) for time, y, x in offsets]
        start = text.stop + max(map(max, offsets), default=-1) + 1
    return positions
