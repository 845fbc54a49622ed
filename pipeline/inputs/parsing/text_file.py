"""Reads a dataset's file as text. Bytes that do not decode become a lone surrogate, so they fail only their row."""

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO

from pipeline.inputs.data_file import DataFile
from pipeline.inputs.parsing.encoding import detect_encoding

START_CHARACTERS = 2**16
LONGEST_LINE = 128 * 2**20
TOO_LONG = f"is longer than {LONGEST_LINE:,} characters"

codecs.register_error("prefold.surrogate", lambda error: ("\udcff", error.end))


@contextmanager
def open_text(file: DataFile, encoding: str | None, newline: str) -> Iterator[IO[str]]:
    encoding = detect_encoding(file, encoding)
    with file.open() as stream:
        yield io.TextIOWrapper(stream, encoding, errors="prefold.surrogate", newline=newline)


def read_start(file: DataFile, encoding: str | None) -> str:
    with open_text(file, encoding, newline="") as text:
        return text.read(START_CHARACTERS)


def read_lines(file: DataFile, encoding: str | None, start: str) -> Iterator[tuple[int, str | None]]:
    """Yield the number and text of each line that is not blank, or None if too long. `start` is from `read_start`."""
    # A lone carriage return ends a line only in a file without line feeds.
    end = "\r" if "\r" in start[:-1] and "\n" not in start else "\n"
    with open_text(file, encoding, newline=end) as text:
        lines = iter(partial(text.readline, LONGEST_LINE + 1), "")
        for number, line in enumerate(lines, 1):
            if len(line) > LONGEST_LINE:
                yield number, None
                while not line.endswith(end):
                    line = next(lines, end)
            elif (
                line := line.rstrip("\r\n").lstrip("\ufeff")
            ) and not line.isspace():  # joined files have several BOMs
                yield number, line
