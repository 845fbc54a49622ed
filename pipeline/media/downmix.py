"""Mixes audio channels down to one."""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

INVERTED = -0.5  # a correlation below this means the same signal with opposite polarity


class Downmix:
    """The mean of a recording's channels. An inverted channel would cancel its partner, so it is flipped first."""

    def __init__(self) -> None:
        self.has_flipped = False

    def mix(self, frames: Iterable[NDArray[np.floating]], rate: int) -> Iterator[NDArray[np.float32]]:
        """Yield mono samples from frames that have a row for each channel. Polarity is checked once a second."""
        flipped: set[int] = set()
        for channels in _one_second_blocks(frames, rate):
            channels[list(flipped)] *= -1
            for index in range(1, len(channels)):
                if _is_inverted(channels[index], channels[:index]):
                    channels[index] *= -1
                    flipped ^= {index}
                    self.has_flipped = True
            yield (sum(channels[1:], channels[0]) / len(channels)).astype(np.float32, copy=False)


def _one_second_blocks(frames: Iterable[NDArray[np.floating]], rate: int) -> Iterator[NDArray[np.floating]]:
    """Copies of the frames, joined until they last a second."""
    held, length = [], 0
    for frame in frames:
        held.append(frame)
        length += frame.shape[1]
        if length >= rate:
            yield np.concatenate(held, axis=1)
            held, length = [], 0
    if held:
        yield np.concatenate(held, axis=1)


def _is_inverted(channel: NDArray[np.floating], others: NDArray[np.floating]) -> bool:
    """Whether it is the opposite of the other channel that it most resembles."""
    channel, others = channel - channel.mean(), others - others.mean(axis=1, keepdims=True)
    correlations = np.nan_to_num((others * channel).mean(axis=1) / (others.std(axis=1) * channel.std()))
    return bool(correlations[np.abs(correlations).argmax()] < INVERTED)
