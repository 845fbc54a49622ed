"""An update's store of answers, keyed by the hash of their rows, so they stay valid however the dataset changes."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pipeline.results.folder import UPDATE_JOURNAL, ResultFolder
from pipeline.results.journal import Journal
from pipeline.results.row_hashes import Hashes
from pipeline.tables.columns import ResultLayout

HASH = "row.hash"


class Index(NamedTuple):
    """Where the best answer for each hash is. The hashes are sorted and distinct."""

    hashes: Hashes
    failed: NDArray[np.bool_]
    places: NDArray[np.int64]

    @classmethod
    def of(cls, hashes: Hashes, failed: NDArray[np.bool_], places: NDArray[np.int64]) -> "Index":
        """Among answers with one hash, a success is better than a failure, and then a later than an earlier."""
        order = np.lexsort((~failed, hashes))
        ordered, is_best = hashes[order], np.ones(len(order), bool)
        is_best[:-1] = ordered[1:] != ordered[:-1]
        order = order[is_best]
        return cls(hashes[order], failed[order], places[order])

    def find(self, hashes: Hashes) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """For each hash, whether it has an answer, and whether that is a success."""
        if not len(self.hashes):
            return np.zeros(len(hashes), bool), np.zeros(len(hashes), bool)
        at = np.searchsorted(self.hashes, hashes).clip(max=len(self.hashes) - 1)
        found = self.hashes[at] == hashes
        return found, found & ~self.failed[at]

    def places_of(self, hashes: Hashes) -> NDArray[np.int64]:
        """Each of the hashes must have an answer."""
        return self.places[np.searchsorted(self.hashes, hashes)]


class AnswerStore:
    """An append-only journal. A frame holds whole rows, each with its samples in order."""

    def __init__(
        self, folder: ResultFolder, layout: ResultLayout, needed: list[str], fingerprint: str, check: Callable[[], None]
    ) -> None:
        """An answer must have the `needed` columns. `check` raises if the folder may not be written."""
        self._needed, self._check = set(needed), check
        self._journal, self._layout = Journal(folder, fingerprint, UPDATE_JOURNAL), layout

    @property
    def end(self) -> int:
        """After `index`, one past the highest place that any of its rows had in its dataset."""
        return self._journal.end

    def index(self) -> Index:
        """The segment of each answer. Call it before the first `add`, which then overwrites no segment."""
        found = [(np.empty(0, np.uint64), np.empty(0, bool), np.empty(0, np.int64))]
        for number, frame in self._journal.recover_numbered():
            if self._is_usable(frame):
                hashes, failed, _ = _rows_of(frame)
                found.append((hashes, failed, np.full(len(hashes), number)))
        return Index.of(*map(np.concatenate, zip(*found, strict=True)))

    def add(self, answers: pa.Table, hashes: Hashes, frame_bytes: int) -> None:
        """Append answers to the store. `hashes` has the row's hash for each sample."""
        for frame in _whole_rows(answers.append_column(HASH, pa.array(hashes)), frame_bytes):
            self._check()
            self._journal.append(frame)

    def answers(self, hashes: Hashes, index: Index) -> pa.Table | None:
        """All the samples of these rows, in the order given. None if a segment has been damaged since `index`."""
        segments, tables = index.places_of(hashes), []
        for number in np.unique(segments).tolist():
            wanted = hashes[segments == number]
            for frame in filter(self._is_usable, self._journal.frames_of(number)):
                frame = frame.filter(np.isin(frame[HASH].to_numpy(), wanted))
                tables.append(self._layout.conformed(frame).append_column(HASH, frame[HASH]))
        if not tables:
            return None
        table = pa.concat_tables(tables)
        held, failed, starts = _rows_of(table)
        best = Index.of(held, failed, np.arange(len(held)))
        if not best.find(hashes)[0].all():
            return None
        rows = best.places_of(hashes)
        counts = np.diff(starts, append=len(table))[rows]
        samples = np.arange(counts.sum()) + np.repeat(starts[rows] - (np.cumsum(counts) - counts), counts)
        return table.drop_columns(HASH).take(samples)

    def _is_usable(self, frame: pa.Table) -> bool:
        """Whether a frame has the needed columns. An earlier update's dataset may have given it fewer."""
        return self._needed.issubset(frame.column_names)


def _starts(table: pa.Table) -> NDArray[np.int64]:
    return np.flatnonzero(table["sample_index"].to_numpy() == 0)


def _rows_of(table: pa.Table) -> tuple[Hashes, NDArray[np.bool_], NDArray[np.int64]]:
    """Each row's hash, whether any of its samples failed, and where they start."""
    starts = _starts(table)
    return table[HASH].to_numpy()[starts], np.logical_or.reduceat(table["error"].is_valid().to_numpy(), starts), starts


def _whole_rows(table: pa.Table, frame_bytes: int) -> Iterator[pa.Table]:
    starts = _starts(table)
    edges = starts[:: max(len(starts) * frame_bytes // max(table.nbytes, 1), 1)].tolist()
    return (table[start:end] for start, end in zip(edges, [*edges[1:], len(table)], strict=False))
