"""Per-token positions that every backend derives from a step."""

from collections.abc import Sequence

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
