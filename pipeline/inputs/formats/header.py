"""Finds the header among a table's first rows. A doubt is a refusal, since a wrong guess loses or invents a row."""

import re
from collections.abc import Iterator
from itertools import chain, islice, pairwise
from statistics import median_low
from typing import NamedTuple

from pipeline.errors import Refusal
from pipeline.inputs.files import DataFile
from pipeline.inputs.formats.headerless import is_identifier, recurs, resembles
from pipeline.inputs.names import tidy
from pipeline.inputs.reader import is_unicode

Row = tuple[int, list[str], str | None]  # its number as an editor shows it, its cells and its fault

SAMPLE_ROWS = 100
_FIGURE = re.compile(r"\s*[-+$€£]?\d[\d.,:/ TZ+-]{0,40}(%|[eE][-+]?\d+)?\s*")  # a number, a date or a time
# Common as a column's name, and rare as a whole cell or a title.
_USUAL_NAME = re.compile(
    r"(\w+[ _])?id|name|text|title|body|content|prompt|question|answer|review|comment|message|description|"
    r"label|category|date|notes?|url|input|output|sentence|image|audio",
    re.IGNORECASE,
)
PREAMBLE_ROWS = 20
COMPARED_CHARACTERS = 500  # of a cell, to tell whether the header is like it


class Grid(NamedTuple):
    header: list[str]
    rows: Iterator[Row]
    note: str | None = None  # if the header may be a row of data


def split_header(file: DataFile, rows: Iterator[Row], header_row: int | None) -> Grid:
    """`rows` has no blank ones, and begins at `header_row` if there is one."""
    sample = list(islice(rows, SAMPLE_ROWS))
    shown = [row for row in sample if _filled(row)]
    if header_row == 0:
        return Grid([""] * max((len(cells) for _, cells, _ in sample), default=0), chain(sample, rows))
    if header_row and sample and (not shown or shown[0][0] != header_row):
        raise Refusal(f"dataset.header_row={header_row}, but that row of {file.shown_path} is blank.")
    if not shown:
        return Grid([], iter(()))
    header = shown[0] if header_row else _detect(file, shown)
    _, cells, fault = header
    if fault:
        raise Refusal(f"The header of {file.shown_path} {fault}. If it is a title, set dataset.header_row.")
    if not all(is_unicode(cell) and "\0" not in cell for cell in cells):
        raise Refusal(f"The header of {file.shown_path} does not decode as text. Set dataset.encoding.")
    below, note = sample[sample.index(header) + 1 :], None
    if not header_row and _looks_like_data(header, below):
        note = (
            f"Note: row {header[0]} of {file.shown_path} ({_shown(header)}) is taken as the header, but looks like "
            "the rows below it. If there is no header, set dataset.header_row=0."
        )
    return Grid(cells, chain(below, rows), note)


def _looks_like_data(header: Row, below: list[Row]) -> bool:
    names = [tidy(cell[:COMPARED_CHARACTERS]) for cell in header[1]]
    data = (cells for _, cells, _ in below if cells != header[1])  # joined files repeat their header
    rows = [[cell[:COMPARED_CHARACTERS].strip() for cell in cells] for cells in data]
    columns = [
        (name, [cells[index] for cells in rows if index < len(cells) and cells[index]])
        for index, name in enumerate(names)
        if name
    ]
    if any(recurs(name, cells) for name, cells in columns):
        return True
    words = (word for name in names if len(name.split()) <= 3 for word in name.split())
    if any(map(_USUAL_NAME.fullmatch, words)) or _heads_figures(header, below):
        return False
    if any(is_identifier(name, cells) for name, cells in columns):
        return False
    return any(resembles(name, cells, len(columns) == 1) for name, cells in columns)


def _detect(file: DataFile, rows: list[Row]) -> Row:
    body = rows[len(rows) // 2 :]
    width, usual = median_low(len(cells) for _, cells, _ in body), median_low(map(_filled, body))
    reach = max(index + 1 for _, cells, _ in rows for index, cell in enumerate(cells) if cell.strip())

    def is_title(row: Row) -> bool:
        """A row is not short for lacking the separators that end the others."""
        return len(row[1]) < min(width, reach) or (_filled(row) == 1 < usual and not _lacks_only_an_index(row, usual))

    start = next(index for index, row in enumerate(rows) if not is_title(row))
    if start and _filled(rows[0]) > 1 and not _is_names(rows[start]):
        start = 0  # a header above rows with too many cells
    titles, (header, *below) = rows[:start], rows[start:]
    if titles and not (_is_names(header) and _is_set_apart(titles, header, below)):
        raise _doubt(file, titles[0], header)
    if rival := _rival(header, below, width, usual) or _rival_after_a_preamble(header, below):
        raise _doubt(file, header, rival)
    numbered = header[1] in ([str(index) for index in range(width)], ["", *map(str, range(width - 1))])  # by pandas
    if not numbered and any(_FIGURE.fullmatch(cell) for cell in _above_figures(header, below)):
        raise Refusal(
            f"Row {header[0]} of {file.shown_path} ({_shown(header)}) looks like the rows below it. "
            f"Set dataset.header_row=0 if there is no header, or dataset.header_row={header[0]} if this is it."
        )
    return header


def _is_set_apart(titles: list[Row], header: Row, below: list[Row]) -> bool:
    """Else the first title may be the header, of rows with stray separators."""
    if _heads_figures(header, below) or all(cells[0].startswith("#") for _, cells, _ in titles):
        return True
    if _follows_a_gap(titles[-1], header, below):
        return _usual_names(header) >= max(_usual_names(title) for title in titles) or not _is_names(titles[-1])
    is_padded = all(len(cells) == len(header[1]) > 2 for _, cells, _ in titles)  # by a spreadsheet
    return is_padded and (_usual_names(header) > _usual_names(titles[0]) or _is_caption(titles[0]))


def _rival(header: Row, below: list[Row], width: int, usual: int) -> Row | None:
    """A later row that would make as good a header."""
    fitting = [row for row in below if len(row[1]) <= width]
    if not fitting:
        return None
    fullest = max(fitting, key=_filled)
    rest = below[below.index(fullest) + 1 :]
    if _filled(fullest) > _filled(header) and not _lacks_only_an_index(header, _filled(fullest)):
        is_likely = fullest is below[0] or _filled(header) < usual or _heads_figures(fullest, rest)
        return fullest if is_likely and _is_names(fullest) else None
    second, *rest = below
    if _is_names(second) and (_follows_a_gap(header, second, rest) or header[1][0].startswith("# ")):
        is_phrase = _filled(header) == 1 and " " in "".join(header[1]).strip()
        return second if is_phrase or _heads_figures(second, rest) else None
    return None


def _rival_after_a_preamble(header: Row, below: list[Row]) -> Row | None:
    """Details such as `Project,Apollo` may be as wide as the table that follows them after a blank row."""
    gaps = [at for at in range(1, len(below)) if _lines_between(below[at - 1], below[at]) > 0]
    for at in gaps:
        above, row, rest = below[:at], below[at], below[at + 1 :]
        if at > PREAMBLE_ROWS or not rest or not _is_names(row) or row[1] == header[1]:
            continue
        if _usual_names(row) >= max(1, _usual_names(header)):
            return row
        is_unproven = not _usual_names(header) and not _heads_figures(header, above)
        if is_unproven and (_heads_figures(row, rest) or (len(gaps) == 1 and _filled(row) > 1 and len(rest) > at)):
            return row
    return None


def _lines_between(above: Row, row: Row) -> int:
    return row[0] - above[0] - 1 - sum(len(re.findall("\r\n?|\n", cell)) for cell in above[1])


def _usual_names(row: Row) -> int:
    return sum(1 for cell in row[1] if _USUAL_NAME.fullmatch(tidy(cell)))


def _is_caption(row: Row) -> bool:
    """More than a column's name would say. A survey's question may name a column."""
    text = " ".join(row[1]).strip()
    return (len(text.split()) > 2 or bool(re.search(r" \d|: ", text))) and not text.endswith("?")


def _filled(row: Row) -> int:
    return sum(1 for cell in row[1] if cell.strip())


def _lacks_only_an_index(row: Row, width: int) -> bool:
    """As pandas and R write a header."""
    return not row[1][0] and _filled(row) == width - 1 and all(row[1][1:width])


def _is_names(row: Row) -> bool:
    names = [tidy(cell) for cell in row[1] if cell.strip()]
    return len(set(names)) == len(names) and not any(len(name) > 80 or _FIGURE.fullmatch(name) for name in names)


def _follows_a_gap(above: Row, row: Row, below: list[Row]) -> bool:
    """In a file that is not double-spaced throughout."""
    numbers = [number for number, _, _ in (row, *below)]
    return row[0] - above[0] > 1 and (not below or any(second - first == 1 for first, second in pairwise(numbers)))


def _heads_figures(row: Row, below: list[Row]) -> bool:
    return any(map(str.strip, _above_figures(row, below)))


def _above_figures(row: Row, below: list[Row]) -> Iterator[str]:
    """The cells of `row` that have only numbers or dates under them."""
    for index, cell in enumerate(row[1]):
        column = [cells[index] for _, cells, _ in below if index < len(cells) and cells[index].strip()]
        if column and all(map(_FIGURE.fullmatch, column)):
            yield cell


def _shown(row: Row) -> str:
    return ", ".join(repr(cell[:24]) for cell in row[1][:4])


def _doubt(file: DataFile, first: Row, second: Row) -> Refusal:
    return Refusal(
        f"The header of {file.shown_path} may be row {first[0]} ({_shown(first)}) or row {second[0]} "
        f"({_shown(second)}). Set dataset.header_row={first[0]} or dataset.header_row={second[0]}."
    )
