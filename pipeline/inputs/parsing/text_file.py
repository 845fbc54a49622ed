"""Reads a dataset's file as text. Bytes that do not decode become a lone surrogate, so they fail only their row.

UTF-8, UTF-16, UTF-32 and Windows-1252 are detected, and any other encoding is refused, not guessed. The usual detector
libraries misread short Windows-1252 files, and reject UTF-8 that has one damaged byte.
"""

import codecs
import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import IO

from pipeline.errors import Refusal
from pipeline.inputs.data_file import DataFile

START_CHARACTERS = 2**16
LONGEST_LINE = 128 * 2**20
TOO_LONG = f"is longer than {LONGEST_LINE:,} characters"
SAMPLE_BYTES = 2**18  # of lines that are not ASCII, to detect the encoding from
# One alphabet for each group of Western languages. Another code page, read as Windows-1252, makes words that mix them.
WESTERN_WORD = re.compile(
    r"[a-zàâæçèéêëîïôùûüœ]*|[a-zäåæéöøüß]*|[a-záàâãçéêíóôõúü]*|[a-záàçéèíïñóòúü]*|[a-z]*ì",
    re.IGNORECASE,
)
# Windows-1250 text decodes to Western letters too, but in combinations that no Western language has.
EASTERN_SPELLING = re.compile(
    r"õ(?!e)|(?<![dm])(?<!cr)û\b|û[aeiou]|ã(?![oes]|\b)|[èæ][aiou]|\bè(?!re\b|s\b)[a-z]",
    re.IGNORECASE,
)
WESTERN_MARKS = re.compile(r"^[¡¿£¥§©«»„]+|[©®°²½¼¾µºª«»™]+$|[\xa0·€°±\xd7•…\u2018\u2019“”\u2013—]")

codecs.register_error("prefold.surrogate", lambda error: ("\udcff", error.end))


@contextmanager
def open_text(file: DataFile, encoding: str | None, newline: str) -> Iterator[IO[str]]:
    encoding = _encoding_of(file, encoding)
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
                continue
            line = line.rstrip("\r\n").lstrip("\ufeff")  # joined files have several byte order marks
            if line and not line.isspace():
                yield number, line


def detect_encoding(stream: IO[bytes], chosen: str | None) -> str | None:
    """The encoding of the byte order mark, or else the one that the user has chosen, or else a safe guess."""
    start = stream.read(4096)
    if (marked := json.detect_encoding(start)) in ("utf-32", "utf-16", "utf-8-sig"):
        return marked
    return chosen or _guess(start, stream)


def _encoding_of(file: DataFile, chosen: str | None) -> str:
    with file.open() as stream:
        if found := detect_encoding(stream, chosen):
            return found
    raise Refusal(
        f"{file.relative_path} is not UTF-8, and its bytes do not show what it is. Set dataset.encoding, as in "
        "cp1252, cp1250, cp1251, gbk, shift_jis or utf-16-le. With utf-8, only the rows that do not decode fail."
    )


def _guess(start: bytes, rest: IO[bytes]) -> str | None:
    if b"\0" in start:  # UTF-16 and UTF-32 pad ASCII characters with NULs, but UTF-8 may have a few too
        texts = {name: start.decode(name, "replace") for name in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")}
        for name, text in texts.items():
            if "\0" not in text and 3 * sum(map(str.isascii, text)) > len(text) > 1:
                return name
        if any(text.count("\n") > max(1, 0.8 * start.count(b"\n")) for text in texts.values()):
            return None  # its line breaks are wide, but too little of it is ASCII to be sure
    lines = _first_non_ascii_lines(start, rest)
    data = b"\n".join(lines)
    text = data.decode(errors="ignore")
    bad_bytes, good_letters = len(data) - len(text.encode()), len(text) - len(text.encode("ascii", "ignore"))
    if bad_bytes > max(1, 10 * good_letters) and _is_western(data.decode("cp1252", "replace")):
        return "cp1252"
    bad_lines = sum(line.decode(errors="ignore").encode() != line for line in lines)
    return "utf-8" if bad_lines <= 1 or good_letters >= bad_bytes else None


def _first_non_ascii_lines(start: bytes, rest: IO[bytes]) -> list[bytes]:
    blocks = chain([start + rest.readline(2**16)], iter(lambda: rest.read(2**16) + rest.readline(2**16), b""))
    lines, size = [], 0
    for line in (line for block in blocks if not block.isascii() for line in block.splitlines() if not line.isascii()):
        lines.append(line)
        if (size := size + len(line)) > SAMPLE_BYTES:
            break
    return lines


def _is_western(text: str) -> bool:
    def fits(piece: str) -> bool:
        words = WESTERN_MARKS.split(piece)
        return not re.search("[^\0-\x7f]{4}", piece) and all(
            WESTERN_WORD.fullmatch(word) and (len(word) < 2 or re.search("[A-Za-z]", word)) for word in words
        )

    pieces = [piece for piece in re.findall("[A-Za-z\x80-\uffff]+", text) if not piece.isascii()]
    eastern = sum(1 for piece in pieces if EASTERN_SPELLING.search(piece))
    return sum(map(fits, pieces)) >= 0.95 * len(pieces) and eastern <= 0.01 * len(pieces)
