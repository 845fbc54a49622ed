"""Tells a text file's encoding from its bytes, where that is safe."""

import codecs
import re
from collections.abc import Iterable
from itertools import chain

from pipeline.errors import Refusal
from pipeline.inputs.files import DataFile

# UTF-32's little-endian mark begins with UTF-16's.
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
UNKNOWN = "unknown"
EVIDENCE_BYTES = 2**18
# Text in another code page, read as Windows-1252, makes words that fit no one of these.
WESTERN_WORD = re.compile(
    r"[a-zàâæçèéêëîïôùûüœ]*|[a-zäåæéöøüß]*|[a-záàâãçéêíóôõúü]*|[a-záàçéèíïñóòúü]*|[a-z]*ì",
    re.IGNORECASE,
)
# Windows-1250's letters fall on Western ones, but in places where no Western language has those.
EASTERN_SPELLING = re.compile(
    r"õ(?!e)|(?<![dm])(?<!cr)û\b|û[aeiou]|ã(?![oes]|\b)|[èæ][aiou]|\bè(?!re\b|s\b)[a-z]",
    re.IGNORECASE,
)
WESTERN_MARKS = re.compile(
    r"^[¡¿£¥§©«»„]+|[©®°²½¼¾µºª«»™]+$|[\xa0·€°±\xd7•…\u2018\u2019“”\u2013—]",
)


def detect_encoding(file: DataFile, chosen: str | None) -> str:
    with file.open() as stream:
        start = stream.read(4096)
        marked = next((name for mark, name in BYTE_ORDER_MARKS.items() if start.startswith(mark)), None)
        blocks = chain([start + stream.readline(2**16)], iter(lambda: stream.read(2**16) + stream.readline(2**16), b""))
        found = marked or chosen or (_wide(start) if b"\0" in start else "") or _narrow(_beyond_ascii(blocks))
    if found == UNKNOWN:
        raise Refusal(
            f"{file.relative_path} is not UTF-8, and its bytes do not show what it is. Set dataset.encoding, as in "
            "cp1252, cp1250, cp1251, gbk, shift_jis or utf-16-le. With utf-8, only the rows that do not decode fail."
        )
    return found


def _wide(start: bytes) -> str:
    """UTF-16 and UTF-32 have NULs around each ASCII character. A stray NUL in UTF-8 is text."""
    texts = {name: start.decode(name, "replace") for name in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")}
    for name, text in texts.items():
        if "\0" not in text and 3 * sum(map(str.isascii, text)) > len(text) > 1:
            return name
    has_wide_lines = any(text.count("\n") > max(1, 0.8 * start.count(b"\n")) for text in texts.values())
    return UNKNOWN if has_wide_lines else ""


def _beyond_ascii(blocks: Iterable[bytes]) -> list[bytes]:
    """The first lines that are not ASCII, however late they come."""
    lines: list[bytes] = []
    size = 0
    for line in (line for block in blocks if not block.isascii() for line in block.splitlines() if not line.isascii()):
        lines.append(line)
        if (size := size + len(line)) > EVIDENCE_BYTES:
            break
    return lines


def _narrow(lines: list[bytes]) -> str:
    data = b"\n".join(lines)
    text = data.decode(errors="ignore")
    bad, good = len(data) - len(text.encode()), len(text) - len(text.encode("ascii", "ignore"))
    if bad > max(1, 10 * good) and _is_western(data.decode("cp1252", "replace")):
        return "cp1252"
    spoiled = sum(line.decode(errors="ignore").encode() != line for line in lines)
    return "utf-8" if spoiled <= 1 or good >= bad else UNKNOWN


def _is_western(text: str) -> bool:
    def fits(piece: str) -> bool:
        words = WESTERN_MARKS.split(piece)
        return not re.search("[^\0-\x7f]{4}", piece) and all(
            WESTERN_WORD.fullmatch(word) and (len(word) < 2 or re.search("[A-Za-z]", word)) for word in words
        )

    pieces = [piece for piece in re.findall("[A-Za-z\x80-\uffff]+", text) if not piece.isascii()]
    eastern = sum(1 for piece in pieces if EASTERN_SPELLING.search(piece))
    return sum(map(fits, pieces)) >= 0.95 * len(pieces) and eastern <= 0.01 * len(pieces)
