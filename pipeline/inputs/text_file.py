"""A file as text. Bytes that do not decode become a lone surrogate, so that they spoil one row and not the file."""

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO

from pipeline.inputs.encoding import detect_encoding
from pipeline.inputs.files import DataFile

OPENING = 2**16
LONGEST_LINE = 128 * 2**20
TOO_LONG = f"is longer than {LONGEST_LINE:,} characters"

codecs.register_error("prefold.spoil", lambda error: ("\udcff", error.end))


@contextmanager
def open_text(file: DataFile, encoding: str | None, newline: str) -> Iterator[IO[str]]:
    encoding = detect_encoding(file, encoding)
    with file.open() as stream:
        yield io.TextIOWrapper(stream, encoding, errors="prefold.spoil", newline=newline)


def opening(file: DataFile, encoding: str | None) -> str:
    with open_text(file, encoding, newline="") as text:
        return text.read(OPENING)


def read_lines(file: DataFile, encoding: str | None, start: str) -> Iterator[tuple[int, str | None]]:
    """The numbered lines that are not blank, without their ends. One that is too long is None."""
    # Among line feeds, a lone carriage return is part of its line.
    end = "\r" if "\r" in start[:-1] and "\n" not in start else "\n"
    with open_text(file, encoding, newline=end) as text:
        lines = iter(partial(text.readline, LONGEST_LINE + 1), "")
        for number, line in enumerate(lines, 1):
            if len(line) > LONGEST_LINE:
                yield number, None
                while not line.endswith(end):
                    line = next(lines, end)
            elif (line := line.rstrip("\r\n").lstrip("\ufeff")) and not line.isspace():  # joined files keep their marks
                yield number, line
