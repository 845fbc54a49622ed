"""Pooling: how the hidden states of a text's tokens become one vector."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pipeline.core.step import PooledText


def pool(rows: ArrayLike, text: PooledText) -> NDArray[Any]:
    """There is a row for each of the text's `pooled_positions`. They are added in order, so the bits are fixed."""
    states = np.asarray(rows)
    with np.errstate(all="ignore"):  # a text that is not finite fails later, by itself
        match text.pooling:
            case "first" | "last" | "max":
                result = states.max(0)
            case "mean":
                result = states.sum(0) / len(states)
            case "mean_sqrt_length":
                result = states.sum(0) / len(states) ** 0.5
            case "weighted_mean":
                weights = np.array(text.pooled_positions, np.float32)[:, None] + 1
                result = (states * weights).sum(0) / weights.sum()
    return np.asarray(result)
