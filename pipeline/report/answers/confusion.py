"""The confusion matrix, and each label's precision, recall and F1."""

from collections import Counter
from typing import NamedTuple

from pipeline.report.answers.tally import NO_ANSWER, Tally

MAX_LABELS = 200
OTHER = "(other)"


class LabelFigures(NamedTuple):
    name: str
    support: int  # the times that it is the right answer
    given: int
    hits: int

    @property
    def precision(self) -> float | None:
        return self.hits / self.given if self.given else None

    @property
    def recall(self) -> float | None:
        return self.hits / self.support if self.support else None

    @property
    def f1(self) -> float | None:
        return 2 * self.hits / (self.support + self.given) if self.support or self.given else None


class Confusion:
    """`counts[right][given]`, with the labels in alphabetical order.

    After the labels' columns come `OTHER`, for answers that are no label, and one for no answer, if there are any.
    """

    def __init__(self, pairs: Counter[tuple[str, str]], gold: Tally) -> None:
        keys = sorted(key for key in gold.counts if key != NO_ANSWER)
        places = {key: place for place, key in enumerate(keys)}
        counts = [[0] * (len(keys) + 2) for _ in keys]
        for (right, given), count in pairs.items():
            if right != NO_ANSWER:
                counts[places[right]][places.get(given, len(keys) + (given == NO_ANSWER))] += count
        names, given_counts = (
            [*map(gold.name, keys), OTHER, gold.name(NO_ANSWER)],
            [*map(sum, zip(*counts, strict=True))],
        )
        shown = [place for place, count in enumerate(given_counts) if place < len(keys) or count]
        self.columns = [names[place] for place in shown]
        self.counts = [[row[place] for place in shown] for row in counts]
        self.labels = [LabelFigures(names[at], sum(row), given_counts[at], row[at]) for at, row in enumerate(counts)]

    def mistakes(self, limit: int) -> list[tuple[str, str, int]]:
        """The commonest: the right label, the one given, and how often."""
        cells = (
            (self.columns[right], self.columns[given], count)
            for right, row in enumerate(self.counts)
            for given, count in enumerate(row)
            if count and right != given
        )
        return sorted(cells, key=lambda cell: -cell[2])[:limit]
