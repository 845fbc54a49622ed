"""Saves the rows that an update computes, which arrive in any order."""

import threading

import numpy as np
import pyarrow as pa

from pipeline.errors import BrokenRun
from pipeline.results.update.state import Update
from pipeline.results.writer import Flusher
from pipeline.tables.columns import ResultLayout
from pipeline.tables.reorder import DOUBLED, BatchBuffer, in_input_order


class UpdateWriter:
    """Every few seconds, the rows that have all their samples go to the update's store."""

    def __init__(self, update: Update, layout: ResultLayout) -> None:
        self.is_missing = update.is_missing.copy()
        self._update, self._layout = update, layout
        self._unsaved, self._adding = BatchBuffer(), threading.Lock()
        self._incomplete = layout.answer_schema.empty_table()
        self._flusher = Flusher(self._flush)

    def add(self, batch: pa.RecordBatch) -> None:
        self._flusher.check()
        with self._adding:
            self._unsaved.add(batch.select(self._layout.answer_schema.names))

    def close(self) -> None:
        self._flusher.close()

    def _flush(self) -> None:
        with self._adding:
            unsaved, self._unsaved = self._unsaved, BatchBuffer()
        if not unsaved.size:
            return
        table = pa.concat_tables([self._incomplete, unsaved.table().cast(self._layout.answer_schema)])
        table = in_input_order(table, self._layout.samples)
        rows, counts = np.unique(table["row_index"].to_numpy(), return_counts=True)
        if not self.is_missing[rows].all():
            raise BrokenRun(DOUBLED)
        is_whole = counts == self._layout.samples
        self._incomplete = table.filter(np.repeat(~is_whole, counts))
        self._update.add_answers(table.filter(np.repeat(is_whole, counts)))
        self.is_missing[rows[is_whole]] = False
