"""Writes the structure of a web page or a Word file as text, in the manner of Markdown."""

import re
from collections.abc import Iterable
from typing import NamedTuple

MAX_SPAN = 64  # columns; merged cells are padded with empty ones up to this
STRUCK = "~~"  # around text that is crossed out, such as a former price
LONG_CELL = 1000  # characters
_ROMAN = dict(m=1000, cm=900, d=500, cd=400, c=100, xc=90, l=50, xl=40, x=10, ix=9, v=5, iv=4, i=1)  # noqa: C408


class Block(NamedTuple):
    """A paragraph, a heading, a table, or an item of a list."""

    text: str
    is_item: bool = False


def joined(blocks: Iterable[Block]) -> str:
    """The blocks as one text, with a blank line between any two that are not both items of a list."""
    pieces: list[str] = []
    follows_item = False
    for block in blocks:
        if block.text.strip():
            pieces += ["\n" if follows_item and block.is_item else "\n\n", block.text]
            follows_item = block.is_item
    return "".join(pieces[1:])


def heading(text: str, level: int) -> Block:
    return Block(f"{'#' * level} {' '.join(text.split())}" if text.strip() else "")


def table(rows: list[list[str]]) -> list[Block]:
    """A line for each row. A table that only lays a page out gives its cells as paragraphs."""
    rows = [row for row in rows if any(row)]
    cells = [cell for row in rows for cell in row]
    if all(len(row) == 1 for row in rows) or any(map(_is_part_of_a_page, cells)):
        return list(map(Block, cells))
    lines = (" | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in row) for row in rows)
    return [Block("\n".join(f"| {line} |" for line in lines))]


def numeral(number: int, style: str) -> str:
    """The number of a list's item, in a style as Word names it. One that is not known here gives digits."""
    if not 0 < number < 4000 or not style.endswith(("Letter", "Roman")):
        return f"{number:02}" if style == "decimalZero" else str(number)
    if style.endswith("Letter"):
        text = chr(ord("a") + (number - 1) % 26) * ((number + 25) // 26)
    else:
        text = ""
        for letters, value in _ROMAN.items():
            count, number = divmod(number, value)
            text += letters * count
    return text.upper() if style.startswith("upper") else text


def raised(text: str) -> str:
    """A superscript. One that is a number gets a caret, or 10 squared would read as 102."""
    return f"^{text}" if re.match(r"[-+\u2212]?\d", text) else text


def _is_part_of_a_page(cell: str) -> bool:
    return bool(re.search(r"^\| .* \|$", cell, re.MULTILINE)) or (len(cell) > LONG_CELL and "\n\n" in cell)
