"""Which of a row's choices its right answer means. Datasets give the choice's text, its position or its letter."""

from collections import Counter
from collections.abc import Iterable
from itertools import combinations
from string import ascii_uppercase

from pipeline.errors import Refusal
from pipeline.tasks.choices import Choices
from pipeline.tasks.evaluation import label
from pipeline.tasks.row_choices import RowChoices

# The values of `evaluate.gold_as`, with the preferred first.
READINGS = {
    "text": "the choice's text",
    "index": "a position from 0",
    "number": "a position from 1",
    "letter": "the choice's letter",
}


def right_choice(gold: object, choices: Choices, reading: str) -> str | None:
    """The choice that a gold answer names under this value of `evaluate.gold_as`, or None if it names none."""
    if (wanted := label(gold)) is None:
        return None
    if reading in ("index", "number"):
        at = int(wanted) - (reading == "number") if wanted.isdecimal() and len(wanted) < 10 else -1
        return choices[at] if 0 <= at < len(choices) else None
    if reading == "letter":
        letters = choices.letters if isinstance(choices, RowChoices) else ascii_uppercase
        return next((choice for letter, choice in zip(letters, choices, strict=False) if label(letter) == wanted), None)
    exact = (choice for choice in choices if choice.strip() == str(gold).strip())  # two may differ only in case
    return next(exact, None) or next((choice for choice in choices if label(choice) == wanted), None)


def is_right_choice(answer: object, right: str | None, gold: object, failed: bool) -> bool | None:
    """Like `is_correct`, but the text must be equal, since two choices may be as close as 1.0 and 1.00."""
    return False if failed else None if label(gold) is None else right is not None and answer == right


def infer_reading(rows: Iterable[tuple[object, Choices]], column: str) -> tuple[str, str | None]:
    """The value of `evaluate.gold_as` that fits the most rows, and a note on it.

    One row is not enough to tell, since its choices may themselves be numbers.
    """
    fits, disagreements = Counter[str](), dict[tuple[str, str], object]()
    for gold, choices in rows:
        meant = {reading: choice for reading in READINGS if (choice := right_choice(gold, choices, reading))}
        fits.update(meant.keys())
        for one, other in combinations(meant, 2):
            if meant[one] != meant[other]:
                disagreements.setdefault((one, other), gold)
    best, *tied = (reading for reading in READINGS if fits[reading] == max(fits.values(), default=0))
    if "letter" in tied and best == "index":  # the rows' own labels are numbers, which says where they start
        best, tied = "letter", []
    rival = next((reading for reading in tied if (best, reading) in disagreements), None)
    if rival and best == "text":
        raise Refusal(
            f"{column!r} has values such as {disagreements[best, rival]!r:.40}, which could be {READINGS[best]} or "
            f"{READINGS[rival]}. Say which, with evaluate.gold_as={best} or evaluate.gold_as={rival}."
        )
    doubt = f" It has no 0. If it is {READINGS[rival]}, set evaluate.gold_as={rival}." if rival else ""
    return best, None if best == "text" else f"{column!r} is read as {READINGS[best]}.{doubt}"
