import numpy as np
from numpy.typing import NDArray

from pipeline.step import Step


def positions_by_axis(step: Step) -> NDArray[np.int32]:
    """[tokens, 3]"""
    positions = np.array(step.positions, np.int32)[:, None].repeat(3, 1)
    for at, axes in step.axes:
        positions[at : at + len(axes)] = axes
    return positions
