"""One update of a result folder: which rows it keeps, and where their answers are."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from pipeline.results.resume_state import ResumeState
from pipeline.results.row_hashes import RowHashes
from pipeline.results.update.changes import count_changes, is_in
from pipeline.results.update.store import AnswerStore, Index

FRAME_BYTES = 16 * 2**20
# The old answers are sorted a window at a time and cut into this many frames. So however the rows were shuffled, a part
# of the new table needs only a few frames of each window.
FRAMES_OF_A_WINDOW = 32
MIN_FRAME_BYTES = 256 * 2**10


class Update:
    """The old table stays as it is while the other rows' answers go to the store. Then the store takes the old answers
    too, and the new table is made from it. At every moment each answer is in one of the two, under its row's hash.
    """

    def __init__(self, table: ResumeState, old: RowHashes, new: RowHashes, store: AnswerStore, retry: bool) -> None:
        """`table` has the old table's answers, and `old` its hashes. With `retry`, failed rows are not kept."""
        self.store, self._table, self._old, self.hashes = store, table, old.content, new.content
        self._done = np.flatnonzero(table.is_resumed(np.arange(len(old.content))))
        done = RowHashes(old.content[self._done], None if old.keys is None else old.keys[self._done])
        indexes = self._table_index(), store.index()
        is_known, has_succeeded = map(np.logical_or, *(index.find(new.content) for index in indexes))
        answered = np.union1d(*(index.hashes[~index.failed] for index in indexes))
        del indexes
        gone = int(np.count_nonzero(~is_in(answered, new.content)))
        # If most answered rows are gone, this may be the wrong dataset, so the store is kept after the update.
        self.spare_rows = gone if 2 * gone > len(answered) else 0
        del answered
        self.is_missing = ~(has_succeeded if retry else is_known)  # for each row: it must go through the DAG
        self.rows_failed = int(np.count_nonzero(~self.is_missing & ~has_succeeded))  # among those kept
        self.rows_resumed = int(np.count_nonzero(~self.is_missing))
        self.changes = count_changes(done, new, is_known, self.rows_resumed)

    def add_answers(self, answers: pa.Table) -> None:
        """Store new answers. They are whole rows, each with its samples in order."""
        self.store.add(answers, self.hashes[answers["row_index"].to_numpy()], FRAME_BYTES)

    def copy_table(self, window_bytes: int) -> None:
        """Store the old answers, even of removed rows, which may come back before the update ends."""
        table = self._table_index()
        is_stored, has_succeeded = self.store.index().find(table.hashes)
        rows = np.sort(table.places[~is_stored | (~table.failed & ~has_succeeded)])
        del table
        by_hash = np.argsort(self.hashes)
        new_places = np.append(by_hash, 0)
        for answers in _gathered(self._table.all_answers(rows), window_bytes):
            hashes = self._old[answers["row_index"].to_numpy()]
            # A removed row gets the place of some other row, which does no harm.
            places = new_places[np.searchsorted(self.hashes, hashes, sorter=by_hash)]
            order = np.argsort(places, kind="stable")
            self.store.add(answers.take(order), hashes[order], max(window_bytes // FRAMES_OF_A_WINDOW, MIN_FRAME_BYTES))

    def _table_index(self) -> Index:
        return Index.of(self._old[self._done], ~self._table.has_answer(self._done), self._done)


def _gathered(tables: Iterator[pa.Table], size: int) -> Iterator[pa.Table]:
    held: list[pa.Table] = []
    for table in tables:
        if held and sum(other.nbytes for other in held) + table.nbytes > size:
            yield pa.concat_tables(held)
            held = []
        held.append(table)
    if held:
        yield pa.concat_tables(held)
