"""Counts how a dataset differs from the table that it updates. The counts never decide which rows are computed."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.results.row_hashes import Hashes, RowHashes


class Changes(NamedTuple):
    """Each row of the dataset is kept, new, changed or retried. `removed` counts rows of the earlier table."""

    kept: int
    new: int = 0
    changed: int = 0
    retried: int = 0
    removed: int = 0

    def __str__(self) -> str:
        always = ("kept", "new", "changed")
        return ", ".join(f"{count:,} {name}" for name, count in self._asdict().items() if count or name in always)


def count_changes(old: RowHashes, new: RowHashes, is_known: NDArray[np.bool_], kept: int) -> Changes:
    """Compare the old table's finished rows with the new ones. `is_known` marks those that are kept or retried."""
    if old.keys is not None and new.keys is not None and (stays := is_in(old.keys, new.keys)).any():
        changed, removed = int(is_in(new.keys[~is_known], old.keys).sum()), int((~stays).sum())
    else:
        changed, removed = _by_place(old.content, new.content, is_known)
    known = int(np.count_nonzero(is_known))
    return Changes(kept, len(is_known) - known - changed, changed, known - kept, removed)


def _by_place(old: Hashes, new: Hashes, is_known: NDArray[np.bool_]) -> tuple[int, int]:
    """Count the changed and the removed rows without keys, as a diff would.

    A new row counts as changed if a removed row came after the same unchanged row.
    """
    old, new = _made_distinct(old), _made_distinct(new)
    is_gone = ~is_in(old, new)
    gaps = _neighbours(old, ~is_gone, is_gone), _neighbours(new, is_in(new, old), ~is_known)
    (before, gone), (after, come) = (np.unique(neighbours, return_counts=True) for neighbours in gaps)
    changed = int(np.minimum(gone[is_in(before, after)], come[is_in(after, before)]).sum())
    return changed, int(np.count_nonzero(is_gone)) - changed


def _neighbours(hashes: Hashes, is_unchanged: NDArray[np.bool_], is_asked: NDArray[np.bool_]) -> Hashes:
    """For each row asked about, the hash of the last unchanged row before it, or 0."""
    unchanged = np.concatenate([np.zeros(1, np.uint64), hashes[is_unchanged]])
    return unchanged[np.searchsorted(np.flatnonzero(is_unchanged), np.flatnonzero(is_asked))]


def _made_distinct(hashes: Hashes) -> Hashes:
    """Adds to each hash a multiple of how often it has come before, so that repeated rows pair off one by one."""
    order = np.argsort(hashes, kind="stable")
    ordered, result = hashes[order], hashes.copy()
    repeats = np.flatnonzero(ordered[1:] == ordered[:-1]) + 1
    earlier = repeats - np.searchsorted(ordered, ordered[repeats])
    result[order[repeats]] += earlier.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return result


def is_in(hashes: Hashes, others: Hashes) -> NDArray[np.bool_]:
    """Like `np.isin`, in a fraction of its memory."""
    if not len(others):
        return np.zeros(len(hashes), bool)
    ordered = np.sort(others)
    return np.asarray(ordered.take(np.searchsorted(ordered, hashes), mode="clip") == hashes)
