"""Fails the rows that attend to a key or value that was not finite, and no others."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.backends.device.queries import Queries
from pipeline.core.step import Step


class NonFiniteSlots:
    """The slots whose keys or values were not finite.

    They hold zeros instead, because a NaN spreads through a mask to other rows. A row that reads one must still fail.
    """

    def __init__(self) -> None:
        self._slots: set[int] = set()

    def failed_outputs(self, step: Step, finite: NDArray[Any]) -> set[int]:
        """Which of `step.output_indexes` must fail. Call it for every step in order, with a flag for each token."""
        if not self._slots and finite.all():
            return set()
        self._slots.difference_update(step.slots, step.copy_to, step.load_slots)
        self._slots.update(np.array(step.slots)[~finite].tolist())
        copies = zip(step.copy_from, step.copy_to, strict=True)
        self._slots.update([target for source, target in copies if source in self._slots])

        queries, slots = Queries.of(step), np.array(list(self._slots), np.int64)
        # Such a slot may stay in the cache for long, so look slot by slot only at the rows that hold its page.
        holding = np.flatnonzero(np.isin(queries.pages, slots // step.page_size))
        outputs = queries.only(np.array(step.output_indexes, np.int64))
        ends = outputs.tables + outputs.positions // step.page_size + 1
        suspects = np.flatnonzero(np.searchsorted(holding, ends) > np.searchsorted(holding, outputs.tables))
        lengths = outputs.positions[suspects] + 1
        is_non_finite = np.isin(queries.slots(outputs.tables[suspects], 0, lengths), slots)
        return set(np.repeat(suspects, lengths)[is_non_finite].tolist())
