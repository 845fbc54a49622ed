"""The sampling metadata and masks of a step. Masks are computed late, while the device computes the logits."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.core.masks import mask_words
from pipeline.core.step import LazyMask, SamplingMetadata, Step

# Allocates int32 on the host, in this shape. NumPy must be able to view it, as it can a pinned tensor.
NewMasks = Callable[[tuple[int, int]], Any]
new_numpy_masks: NewMasks = partial(np.empty, dtype=np.int32)


class Draws(NamedTuple):
    """An entry for each row of logits. `masks` replaces `SamplingMetadata.allowed`, and is None if no row has one."""

    rows: list[SamplingMetadata]
    uniforms: NDArray[np.float64]
    masks: Any = None

    def part(self, start: int, count: int) -> "Draws":
        rows = slice(start, start + count)
        return Draws(self.rows[rows], self.uniforms[rows], None if self.masks is None else self.masks[rows])

    def mask(self, row: int) -> bytes:
        """One row's mask, which is empty if it forbids nothing."""
        words = None if self.masks is None else np.asarray(self.masks[row])
        return b"" if words is None or (words == -1).all() else words.tobytes()


def are_alike(rows: list[SamplingMetadata]) -> bool:
    """True if they are all one object, as those of a plain job are, which is quick to see."""
    return bool(rows) and rows[0] is rows[-1] and rows.count(rows[0]) == len(rows)


def any_has(rows: list[SamplingMetadata], field: str) -> bool:
    return any(map(attrgetter(field), rows[:1] if are_alike(rows) else rows))


def all_have(rows: list[SamplingMetadata], field: str) -> bool:
    return all(map(attrgetter(field), rows[:1] if are_alike(rows) else rows))


def draws_of(step: Step, vocabulary_size: int, new_masks: NewMasks = new_numpy_masks) -> Draws:
    """Gather a step's `Draws`. Call it once, after launching the forward pass. It may wait for the previous step."""
    uniforms = np.array(step.uniforms) if step.uniforms else np.zeros(len(step.sampling))
    if any_has(step.sampling, "settle"):
        if step.catch_up:
            step.catch_up()
    elif not any_has(step.sampling, "allowed"):
        return Draws(step.sampling, uniforms)

    rows, lazy, known = step.sampling.copy(), dict[int, LazyMask](), dict[bytes, list[int]]()
    for index, row in enumerate(step.sampling):
        rows[index], mask = row.settle(row) if row.settle else (row, row.allowed)
        if isinstance(mask, bytes):
            known.setdefault(mask, []).append(index)
        else:
            lazy[index] = mask
    if not (lazy or any(known)):
        return Draws(rows, uniforms)

    masks = new_masks((len(rows), mask_words(vocabulary_size)))
    words = np.asarray(masks)
    for mask, indexes in known.items():
        words[indexes] = np.frombuffer(mask, np.int32) if mask else -1
    if lazy:
        next(iter(lazy.values())).fill(lazy, words)
    return Draws(rows, uniforms, masks)
