"""Heuristics for a file without a header: does a supposed column name look like the cells below it?"""

import re
from collections.abc import Callable
from statistics import median

_WORD = re.compile(r"[\u3040-\u9fff]{1,2}|\S+")  # Chinese and Japanese have no spaces
_ADDRESS = re.compile(r"\w+://\S+|\S+@\S+|\S+\.[A-Za-z]\w{1,3}")  # a URL, an email address or a file's name


def recurs(cell: str, below: list[str]) -> bool:
    """Whether the cell appears again below, as a label would. Numbers do not count: pandas names columns by them."""
    return cell in below and not cell.isdecimal()


def is_identifier(cell: str, below: list[str]) -> bool:
    """Whether the cell is a name such as `order_date`, above cells that have no underscore."""
    return "_" in cell and cell.isidentifier() and not any("_" in other for other in below)


def resembles(cell: str, below: list[str], is_only_column: bool) -> bool:
    """Whether the cell is more like the non-empty cells below it than like a name for them."""
    if not below:
        return False

    def most(matches: Callable[[str], object]) -> bool:
        return 2 * sum(1 for other in below if matches(other)) > len(below)

    if _ADDRESS.fullmatch(cell) and most(_ADDRESS.fullmatch):
        return "@" in cell or not most(lambda other: "@" in other)
    if re.search(r"\d", cell) and most(lambda other: _without_numbers(other) == _without_numbers(cell)):
        return True
    words, usual_words = len(_WORD.findall(cell)), median(len(_WORD.findall(other)) for other in below)
    if cell.endswith(("?", "\uff1f")):  # a survey names its columns by its questions
        return most(lambda other: other.endswith(cell[-1]))
    if usual_words < 2:
        return False
    is_sentence = words >= 4 or cell.endswith(("!", "\uff01", "\u3002")) or (words > 1 and cell.endswith("."))
    return is_sentence or (is_only_column and words > 1 and 3 * words >= usual_words)


def _without_numbers(text: str) -> str:
    return re.sub(r"\d+", "0", text)
