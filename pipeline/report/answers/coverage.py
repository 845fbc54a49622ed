"""What a threshold on confidence would keep: the share of the answers, and their accuracy."""

from typing import NamedTuple

import numpy as np

from pipeline.report.answers.reader import Sample

# In the columns' own type, so that a filter on the table keeps the same rows.
THRESHOLDS = np.array([*np.arange(1000) / 1000, 0.9999, 0.99999], np.float32)
LISTED_COVERAGES = (1, 0.9, 0.75, 0.5, 0.25, 0.1)


class Cut(NamedTuple):
    """The answers whose confidence is at least `threshold`."""

    threshold: float
    kept: int
    coverage: float
    judged: int
    right: int


class Coverage:
    def __init__(self) -> None:
        self._counts = np.zeros((3, len(THRESHOLDS)), np.int64)  # kept, judged and right, by the highest threshold met
        self._total = 0

    def add(self, samples: list[Sample]) -> None:
        self._total += len(samples)
        sure = [sample for sample in samples if has_confidence(sample)]
        places = np.searchsorted(THRESHOLDS, np.array([sample.confidence for sample in sure], np.float32), "right") - 1
        judged, right = [sample.correct is not None for sample in sure], [bool(sample.correct) for sample in sure]
        for counts, marks in zip(self._counts, ([True] * len(sure), judged, right), strict=True):
            counts += np.bincount(places[np.array(marks, bool)], minlength=len(counts))

    def curve(self) -> list[Cut]:
        """Every threshold that keeps other answers than the next, from the lowest."""
        kept, judged, right = self._counts[:, ::-1].cumsum(axis=1)[:, ::-1].tolist()
        return [
            Cut(round(float(THRESHOLDS[at]), 5), kept[at], kept[at] / self._total, judged[at], right[at])
            for at in np.flatnonzero(self._counts[0])
        ]

    def listed(self) -> list[Cut]:
        """A few cuts, from all the answers to a tenth of them."""
        curve = self.curve()
        nearest = (min(curve, key=lambda cut: abs(cut.coverage - share)) for share in LISTED_COVERAGES if curve)
        return list(dict.fromkeys(nearest))


def has_confidence(sample: Sample) -> bool:
    return sample.confidence is not None and sample.confidence >= 0 and not sample.error  # NaN is not >= 0
