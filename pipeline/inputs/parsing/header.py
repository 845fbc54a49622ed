"""Finds the header among the first rows of a CSV file or a sheet, skipping any titles above it.

When two rows may be the header it refuses the file, since a wrong guess would lose or invent a row.
"""

import re
from collections.abc import Callable, Iterator
from itertools import chain, islice, pairwise
from statistics import median, median_low
from typing import NamedTuple

from pipeline.errors import Refusal
from pipeline.inputs.column_names import strip_name
from pipeline.inputs.data_file import DataFile
from pipeline.inputs.reader import is_unicode

RawRow = tuple[int, list[str], str | None]  # a row's number, cells and error: `_Row` as a plain tuple, for speed

SAMPLE_ROWS = 100
_NUMERIC = re.compile(r"\s*[-+$€£]?\d[\d.,:/ TZ+-]{0,40}(%|[eE][-+]?\d+)?\s*")  # a number, a date or a time
# Common as a column's name, and rare as a whole cell or a title.
_COMMON_NAME = re.compile(
    r"(\w+[ _])?id|name|text|title|body|content|prompt|question|answer|review|comment|message|description|"
    r"label|category|date|notes?|url|input|output|sentence|image|audio",
    re.IGNORECASE,
)
PREAMBLE_ROWS = 20  # at most, above the header
COMPARED_CHARACTERS = 500  # of a cell, to tell whether the header is like it
_DIGITS = re.compile(r"\d+")
_WORD = re.compile(r"[\u3040-\u9fff]{1,2}|\S+")  # Chinese and Japanese have no spaces
_ADDRESS = re.compile(r"\w+://\S+|\S+@\S+|\S+\.[A-Za-z]\w{1,3}")  # a URL, an email address or a file's name


class Grid(NamedTuple):
    """A table of strings, split into its header and the rows below it."""

    header: list[str]
    rows: Iterator[RawRow]
    note: str | None = None  # a warning that the header may be a row of data


class _Row(NamedTuple):
    """One of the first rows, which are searched for the header."""

    number: int  # as an editor or a spreadsheet shows it
    cells: list[str]
    error: str | None

    @property
    def filled(self) -> int:
        return sum(1 for cell in self.cells if cell.strip())

    @property
    def common_names(self) -> int:
        return sum(1 for cell in self.cells if _COMMON_NAME.fullmatch(strip_name(cell)))

    def __str__(self) -> str:
        return f"({', '.join(repr(cell[:24]) for cell in self.cells[:4])})"


def split_header(file: DataFile, rows: Iterator[RawRow], header_row: int | None) -> Grid:
    """Find the header. `rows` has no blank rows, and begins at `header_row` if that is given. 0 means no header."""
    sample = [_Row(*row) for row in islice(rows, SAMPLE_ROWS)]
    filled_rows = [row for row in sample if row.filled]
    if header_row == 0:
        return Grid([""] * max((len(cells) for _, cells, _ in sample), default=0), chain(sample, rows))
    if header_row and sample and (not filled_rows or filled_rows[0].number != header_row):
        raise Refusal(f"dataset.header_row={header_row}, but that row of {file.shown_path} is blank.")
    if not filled_rows:
        return Grid([], iter(()))
    header = filled_rows[0] if header_row else _detect(file, filled_rows)
    if header.error:
        raise Refusal(f"The header of {file.shown_path} {header.error}. If it is a title, set dataset.header_row.")
    if not all(is_unicode(cell) and "\0" not in cell for cell in header.cells):
        raise Refusal(f"The header of {file.shown_path} does not decode as text. Set dataset.encoding.")
    below, note = sample[sample.index(header) + 1 :], None
    if not header_row and _looks_like_data(header, below):
        note = (
            f"Note: row {header.number} of {file.shown_path} {header} is taken as the header, but looks like "
            "the rows below it. If there is no header, set dataset.header_row=0."
        )
    return Grid(header.cells, chain(below, rows), note)


def _looks_like_data(header: _Row, below: list[_Row]) -> bool:
    names = [strip_name(cell[:COMPARED_CHARACTERS]) for cell in header.cells]
    data = (cells for _, cells, _ in below if cells != header.cells)  # joined files repeat their header
    rows = [[cell[:COMPARED_CHARACTERS].strip() for cell in cells] for cells in data]
    columns = [(name, _filled_cells(rows, index)) for index, name in enumerate(names) if name]
    # A label recurs below. Numbers do not count, since pandas names columns by them.
    if any(name in cells and not name.isdecimal() for name, cells in columns):
        return True
    words = (word for name in names if len(name.split()) <= 3 for word in name.split())
    if any(map(_COMMON_NAME.fullmatch, words)) or _heads_numeric_column(header, below):
        return False
    if any("_" in name and name.isidentifier() and "_" not in "".join(cells) for name, cells in columns):
        return False  # a name such as `order_date`
    return any(_resembles(name, cells, len(columns) == 1) for name, cells in columns)


def _resembles(cell: str, below: list[str], is_only_column: bool) -> bool:
    """Whether the cell is more like the non-empty cells below it than like a name for them."""
    if not below:
        return False

    def most(matches: Callable[[str], object]) -> bool:
        return 2 * sum(1 for other in below if matches(other)) > len(below)

    if _ADDRESS.fullmatch(cell) and most(_ADDRESS.fullmatch):
        return "@" in cell or not most(lambda other: "@" in other)
    if _DIGITS.search(cell) and most(lambda other: _DIGITS.sub("0", other) == _DIGITS.sub("0", cell)):
        return True
    words, usual_words = len(_WORD.findall(cell)), median(len(_WORD.findall(other)) for other in below)
    if cell.endswith(("?", "\uff1f")):  # a survey names its columns by its questions
        return most(lambda other: other.endswith(cell[-1]))
    if usual_words < 2:
        return False
    is_sentence = words >= 4 or cell.endswith(("!", "\uff01", "\u3002")) or (words > 1 and cell.endswith("."))
    return is_sentence or (is_only_column and words > 1 and 3 * words >= usual_words)


def _detect(file: DataFile, rows: list[_Row]) -> _Row:
    """The first row that is not a title. The later half of `rows` shows what a row of data looks like."""
    body = rows[len(rows) // 2 :]
    width, usual_filled = median_low(len(cells) for _, cells, _ in body), median_low(row.filled for row in body)
    used_width = max(index + 1 for _, cells, _ in rows for index, cell in enumerate(cells) if cell.strip())

    def is_title(row: _Row) -> bool:
        """Whether it is short or has one cell. Lacking the empty cells that end other rows does not make it short."""
        has_one_cell = row.filled == 1 and usual_filled > 1 and not _lacks_only_an_index(row, usual_filled)
        return has_one_cell or len(row.cells) < min(width, used_width)

    start = next(index for index, row in enumerate(rows) if not is_title(row))
    if start and rows[0].filled > 1 and not _could_be_names(rows[start]):
        start = 0  # a header above rows with too many cells
    titles, (header, *below) = rows[:start], rows[start:]
    if titles and not (_could_be_names(header) and _is_set_apart(titles, header, below)):
        raise _ambiguous(file, titles[0], header)
    if other := _other_candidate(header, below, width, usual_filled) or _candidate_after_preamble(header, below):
        raise _ambiguous(file, header, other)
    numbered = header.cells in ([str(index) for index in range(width)], ["", *map(str, range(width - 1))])  # by pandas
    if not numbered and any(_NUMERIC.fullmatch(cell) for cell in _above_numeric_columns(header, below)):
        raise Refusal(
            f"Row {header.number} of {file.shown_path} {header} looks like the rows below it. "
            f"Set dataset.header_row=0 if there is no header, or dataset.header_row={header.number} if this is it."
        )
    return header


def _is_set_apart(titles: list[_Row], header: _Row, below: list[_Row]) -> bool:
    """Whether the titles are clearly not the header. If not, the first may be, above rows with extra separators."""
    if _heads_numeric_column(header, below) or all(cells[0].startswith("#") for _, cells, _ in titles):
        return True
    if _follows_a_gap(titles[-1], header, below):
        return header.common_names >= max(title.common_names for title in titles) or not _could_be_names(titles[-1])
    is_padded = all(len(cells) == len(header.cells) > 2 for _, cells, _ in titles)  # by a spreadsheet
    return is_padded and (header.common_names > titles[0].common_names or _is_caption(titles[0]))


def _other_candidate(header: _Row, below: list[_Row], width: int, usual_filled: int) -> _Row | None:
    """A later row that would make as good a header."""
    fitting = [row for row in below if len(row.cells) <= width]
    if not fitting:
        return None
    fullest = max(fitting, key=lambda row: row.filled)
    rest = below[below.index(fullest) + 1 :]
    if fullest.filled > header.filled and not _lacks_only_an_index(header, fullest.filled):
        is_likely = fullest is below[0] or header.filled < usual_filled or _heads_numeric_column(fullest, rest)
        return fullest if is_likely and _could_be_names(fullest) else None
    second, *rest = below
    if _could_be_names(second) and (_follows_a_gap(header, second, rest) or header.cells[0].startswith("# ")):
        is_phrase = header.filled == 1 and " " in "".join(header.cells).strip()
        return second if is_phrase or _heads_numeric_column(second, rest) else None
    return None


def _candidate_after_preamble(header: _Row, below: list[_Row]) -> _Row | None:
    """A likelier header after a blank row. Details above it, such as `Project,Apollo`, may be as wide as the table."""
    gaps = [at for at in range(1, len(below)) if _lines_between(below[at - 1], below[at]) > 0]
    for at in gaps:
        above, row, rest = below[:at], below[at], below[at + 1 :]
        if at > PREAMBLE_ROWS or not rest or not _could_be_names(row) or row.cells == header.cells:
            continue
        if row.common_names >= max(1, header.common_names):
            return row
        is_unproven = not header.common_names and not _heads_numeric_column(header, above)
        if is_unproven and (_heads_numeric_column(row, rest) or (len(gaps) == 1 and row.filled > 1 and len(rest) > at)):
            return row
    return None


def _lines_between(above: _Row, row: _Row) -> int:
    return row.number - above.number - 1 - sum(len(re.findall("\r\n?|\n", cell)) for cell in above.cells)


def _is_caption(row: _Row) -> bool:
    """Whether the row says more than a column name would. A question does not count: surveys name columns so."""
    text = " ".join(row.cells).strip()
    return (len(text.split()) > 2 or bool(re.search(r" \d|: ", text))) and not text.endswith("?")


def _lacks_only_an_index(row: _Row, width: int) -> bool:
    """Whether only its first cell is empty, as in a header that pandas or R writes above an index."""
    return not row.cells[0] and row.filled == width - 1 and all(row.cells[1:width])


def _could_be_names(row: _Row) -> bool:
    names = [strip_name(cell) for cell in row.cells if cell.strip()]
    return len(set(names)) == len(names) and not any(len(name) > 80 or _NUMERIC.fullmatch(name) for name in names)


def _follows_a_gap(above: _Row, row: _Row, below: list[_Row]) -> bool:
    """Whether blank lines separate `row` from `above`, in a file that is not double-spaced throughout."""
    is_single_spaced = not below or any(second.number - first.number == 1 for first, second in pairwise([row, *below]))
    return row.number - above.number > 1 and is_single_spaced


def _heads_numeric_column(row: _Row, below: list[_Row]) -> bool:
    return any(map(str.strip, _above_numeric_columns(row, below)))


def _above_numeric_columns(row: _Row, below: list[_Row]) -> Iterator[str]:
    """The cells of `row` that have only numbers or dates under them."""
    for index, cell in enumerate(row.cells):
        column = _filled_cells([other.cells for other in below], index)
        if column and all(map(_NUMERIC.fullmatch, column)):
            yield cell


def _filled_cells(rows: list[list[str]], index: int) -> list[str]:
    return [cells[index] for cells in rows if index < len(cells) and cells[index].strip()]


def _ambiguous(file: DataFile, first: _Row, second: _Row) -> Refusal:
    return Refusal(
        f"The header of {file.shown_path} may be row {first.number} {first} or row {second.number} {second}. "
        f"Set dataset.header_row={first.number} or dataset.header_row={second.number}."
    )
