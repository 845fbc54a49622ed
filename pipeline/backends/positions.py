"""Per-token positions that every backend derives from a step."""

import numpy as np
from numpy.typing import NDArray

from pipeline.core.step import Step


def positions_by_axis(step: Step) -> NDArray[np.int32]:
    """Multimodal RoPE positions, as [tokens, 3]."""
    positions = np.array(step.positions, np.int32)[:, None].repeat(3, 1)
    for at, axes in step.mrope_positions:
        positions[at : at + len(axes)] = axes
    return positions


def last_keys(step: Step) -> NDArray[np.int32]:
    """The last position that each token attends to: its own, unless it is in a span of bidirectional attention."""
    last = np.array(step.positions, np.int32)
    for at, count in step.bidirectional:
        last[at : at + count] = last[at + count - 1]
    return last
