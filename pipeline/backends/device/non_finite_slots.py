from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.backends.device.queries import Queries
from pipeline.core.step import Step


class Quarantine:
    """The slots whose keys or values were not finite.

    They hold zeros instead, because a NaN spreads through a mask to other rows. A row that reads one must still fail.
    """

    def __init__(self) -> None:
        self._slots: set[int] = set()

    def spoilt_outputs(self, step: Step, finite: NDArray[Any]) -> set[int]:
        """Call for every step in order, with a flag for each token. Returns indexes into `step.output_indexes`."""
        if not self._slots and finite.all():
            return set()
        self._slots.difference_update(step.slots, step.copy_to, step.load_slots)
        self._slots.update(np.array(step.slots)[~finite].tolist())
        self._slots.update(
            [to for source, to in zip(step.copy_from, step.copy_to, strict=True) if source in self._slots]
        )

        queries, slots = Queries.of(step), np.array(list(self._slots), np.int64)
        # A spoilt slot may stay in the cache for long, so look slot by slot only at the rows that hold its page.
        holding = np.flatnonzero(np.isin(queries.pages, slots // step.page_size))
        outputs = queries.only(np.array(step.output_indexes, np.int64))
        ends = outputs.tables + outputs.positions // step.page_size + 1
        suspects = np.flatnonzero(np.searchsorted(holding, ends) > np.searchsorted(holding, outputs.tables))
        lengths = outputs.positions[suspects] + 1
        spoilt = np.isin(queries.slots(outputs.tables[suspects], 0, lengths), slots)
        return set(np.repeat(suspects, lengths)[spoilt].tolist())
