"""Reads CSV and TSV, and detects the delimiter and the quoting. Every cell is a string, exactly as typed."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from typing import IO, Any

from pipeline.core.options import DatasetOptions
from pipeline.errors import Refusal
from pipeline.inputs.data_file import DataFile
from pipeline.inputs.parsing import text_file
from pipeline.inputs.parsing.grid import GridReader
from pipeline.inputs.parsing.header import SAMPLE_ROWS, Grid, RawRow, split_header
from pipeline.inputs.reader import in_chunks

LONGEST_CELL = 64 * 2**20
csv.field_size_limit(max(csv.field_size_limit(), LONGEST_CELL))

DELIMITERS = ",;\t|"
# A quoted cell, before the delimiter is known.
_QUOTED = re.compile(r'(?<![^,;\t|\r\n])( ?)"(?:[^"]++|"")*+"?')
_QUOTED_TSV_CELL = re.compile(r'(?<![^\t])"(?:[^"]++|"")*+"(?![^\t\r\n])')


class DelimitedReader(GridReader):
    def read_grid(self, file: DataFile) -> Grid:
        return split_header(file, _rows(file, self.options), self.options.header_row)


def _rows(file: DataFile, options: DatasetOptions) -> Iterator[RawRow]:
    with text_file.open_text(file, options.encoding, newline="") as text:
        lines = _lines(file, text)
        first = next(lines, "").lstrip("\ufeff")
        declared = re.fullmatch(r'"?sep=([^"\r\n])"?[,;\t]*\s*', first, re.IGNORECASE)  # Excel's `sep=;` line
        skipped = max((options.header_row or 1) - 1, bool(declared))
        lines = islice(chain([first], lines), skipped, None)
        start = next(in_chunks(lines, len), [])
        unquoted = "".join(start) if options.quoted is False else _QUOTED.sub(r'\1"', "".join(start))
        sample = [line for line in re.split("[\r\n]", unquoted) if line.strip()][:SAMPLE_ROWS]
        delimiter = options.delimiter or (declared[1] if declared else _delimiter(file, sample, options.header_row))
        is_spaced = options.header_row != 0 and _is_spaced(sample, delimiter)
        yield from _parse(file, chain(start, lines), skipped, delimiter, options.quoted, is_spaced)


def _lines(file: DataFile, text: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(partial(text.readline, text_file.LONGEST_LINE + 1), ""), 1):
        if len(line) > text_file.LONGEST_LINE:  # it may have opened a quote, so the next row's start is unknown
            raise Refusal(f"Line {number} of {file.shown_path} {text_file.TOO_LONG}.")
        yield line


def _delimiter(file: DataFile, sample: list[str], header_row: int | None) -> str:
    """The delimiter that gives the most rows the same number of cells, and then the most cells."""
    if file.format == "tsv":
        return "\t"
    scores = {}
    for candidate in DELIMITERS:
        for count, rows in Counter(line.count(candidate) for line in sample if candidate in line).most_common(1):
            if candidate in sample[0] or (not header_row and 2 * rows >= len(sample)):
                scores[candidate] = rows, count
    best = [candidate for candidate, score in scores.items() if score == max(scores.values())]
    if len(best) > 1:
        raise Refusal(f"{best[0]!r} and {best[1]!r} divide {file.shown_path} equally well. Set dataset.delimiter.")
    return best[0] if best else ","


def _is_spaced(sample: list[str], delimiter: str) -> bool:
    """Whether a space follows every separator, the header's too, and so belongs to it."""
    mark, header = re.escape(delimiter), next((line for line in sample if delimiter in line), "")
    is_tight = any(re.search(f'{mark}[^ "{mark}]', line) for line in sample)
    return delimiter not in " \t" and f"{delimiter} " in header and not is_tight


def _parse(
    file: DataFile, lines: Iterator[str], skipped: int, delimiter: str, quoted: bool | None, is_spaced: bool
) -> Iterator[RawRow]:
    """Yield the rows. A line of only delimiters and spaces is skipped, and a malformed one gets an error."""
    record: list[str] = []  # the lines of the current row
    # Many programs write TSV with no quoting at all, so there a quote may be text.
    maybe_unquoted = delimiter == "\t" and quoted is None
    quote_lines: dict[str, int] = {}
    blank = f"{delimiter} \t\r\n\x1a"  # the last is how DOS ends a file

    def recording() -> Iterator[str]:
        for line in lines:
            record.append(line)
            yield line

    quoting: Any = csv.QUOTE_NONE if quoted is False else csv.QUOTE_MINIMAL
    reader = csv.reader(recording(), delimiter=delimiter, strict=True, quoting=quoting, skipinitialspace=is_spaced)
    while True:
        number, problem = skipped + reader.line_num + 1, None
        record.clear()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if len(record) > 1:  # going on would merge rows without a trace
                raise Refusal(
                    f"A quote opened on line {number} of {file.shown_path} is not closed properly ({error}), "
                    "so the rows after it cannot be told apart. If quotes are plain text, set dataset.quoted=false."
                ) from None
            cells = record[0].rstrip("\r\n").split(delimiter)
            if "field limit" in str(error):
                cells, problem = [cell[:100] for cell in cells], f"has a cell of over {LONGEST_CELL:,} characters"
            elif not maybe_unquoted:
                problem = f"is not valid CSV: {error}"
        if maybe_unquoted and len(record) > 1 and all(line.count("\t") == len(cells) - 1 for line in record):
            raise Refusal(
                f"Lines {number} to {number + len(record) - 1} of {file.shown_path} are one row with a quoted cell, "
                "or a row each. Set dataset.quoted=true for the first, or dataset.quoted=false for the second."
            )
        if maybe_unquoted and '"' in record[0]:
            _check_quotes_agree(file, number, "".join(record), quote_lines)
        if record[0].lstrip(blank):
            yield number, cells, problem


def _check_quotes_agree(file: DataFile, number: int, record: str, lines: dict[str, int]) -> None:
    """Refuse a TSV file that has both quoted cells and bare quotes. `lines` keeps the first line with each use."""
    rest, quoted_cells = _QUOTED_TSV_CELL.subn("", record)
    if quoted_cells:
        lines.setdefault("around", number)
    if '"' in rest:
        lines.setdefault("bare", number)
    if len(lines) > 1:
        raise Refusal(
            f"{file.shown_path} has quotes around a cell on line {lines['around']}, and as text on line "
            f"{lines['bare']}. Set dataset.quoted=false to keep them all, or dataset.quoted=true to drop the former."
        )
