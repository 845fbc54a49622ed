"""The text of a file that is text already, such as Markdown."""

import io
from contextlib import suppress

from pipeline.errors import RowError
from pipeline.inputs.parsing.text_file import detect_encoding

MAX_BYTES = 32 * 2**20
NOT_TEXT = "it is not plain text. Save it as UTF-8 text, HTML, docx or PDF"


def plain_text(data: bytes, encoding: str | None) -> str:
    """The text, with `\\n` for every line ending. `encoding` is that of a file that is not UTF-8 and has no mark."""
    if len(data) > MAX_BYTES:
        raise RowError(f"it is larger than {MAX_BYTES >> 20} MiB, the limit for text and HTML")
    found = "utf-8-sig" if _is_surely_utf_8(data) else detect_encoding(io.BytesIO(data), encoding)
    try:
        text = data.decode(found or "utf-8").rstrip("\0\x1a").removeprefix("\ufeff")
    except UnicodeError:
        if b"\0" in data[:4096] and not encoding:
            raise RowError(NOT_TEXT) from None
        advice = "Save it as UTF-8, or set dataset.encoding, as in cp1252, cp1251, gbk or shift_jis"
        raise RowError(f"its bytes are not {found or 'utf-8'}. {advice}") from None
    if 20 * text.count("\0") > len(text) or text.startswith("{\\rtf"):  # a log may have a stray NUL
        raise RowError(NOT_TEXT)
    return text.replace("\0", "").replace("\r\n", "\n").replace("\r", "\n")


def _is_surely_utf_8(data: bytes) -> bool:
    """Whether it is valid UTF-8 and not all ASCII. That overrides a declared encoding, which is often out of date."""
    with suppress(UnicodeError):
        return b"\0" not in data and not data.decode().isascii()
    return False
