"""Per-token positions that every backend derives from a step."""

from array import array
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from pipeline.core.step import Step

Selection = slice | NDArray[np.int64]


def selection(only: Sequence[int] | None) -> Selection:
    """The index that picks these tokens from an array with a row for each, or picks them all."""
    return slice(None) if only is None else np.array(only, np.int64)


def positions_by_axis(step: Step) -> NDArray[np.int32]:
    """Multimodal RoPE positions, as [tokens, 3]."""
    positions = np.array(step.positions, np.int32)[:, None].repeat(3, 1)
    for at, axes in step.mrope_positions:
        positions[at : at + len(axes)] = axes
    return positions


def positions_in(lengths: Sequence[int]) -> NDArray[np.int32]:
    """Each token's position within its text."""
    return np.concatenate([np.arange(length, dtype=np.int32) for length in lengths])


def in_long_context(step: Step) -> NDArray[np.bool_]:
    """Whether each token takes the long frequencies of long RoPE."""
    is_long = np.zeros(len(step.positions), np.bool_)
    for at, count in step.long_context:
        is_long[at : at + count] = True
    return is_long


def last_keys(step: Step) -> NDArray[np.int32]:
    """The last position that each token attends to: its own, unless it is in a span of bidirectional attention."""
    last = np.array(step.positions, np.int32)
    for at, count in step.bidirectional:
        last[at : at + count] = last[at + count - 1]
    return last


def in_window_pages(step: Step) -> Step:
    """The step as sliding-window layers see it. A page that they no longer have is never read, and becomes page 0."""
    table, size = np.array(step.window_pages, np.int32).clip(0), step.page_size

    def slots(main: "array[int]") -> "array[int]":
        pages, offsets = np.divmod(np.asarray(main), size)
        return array("i", np.where(pages < 0, main, table[pages] * size + offsets).tobytes())  # padding stays so

    pages = array("i", table.take(step.pages).tobytes())
    return replace(
        step, pages=pages, slots=slots(step.slots), copy_from=slots(step.copy_from), copy_to=slots(step.copy_to)
    )
