"""Streams the items of a JSON array, or a sequence of JSON values, through the standard decoder.

ijson does not fit: it refuses NaN, alters lone surrogates, gives up at a damaged byte, and drops an item's own text.
"""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from pipeline.inputs.parsing import text_file

_SPACE = re.compile(r"[ \t\r\n\ufeff]*")
_LOOKAHEAD = 16  # a token this near the end of the buffer, such as a number, may continue in the next block
_decode = json.JSONDecoder().raw_decode


class JsonValues:
    """Yields each value with its source text. Broken JSON raises `ValueError`."""

    def __init__(self, text: IO[str]) -> None:
        self._text, self._buffer, self._at = text, "", 0

    def __iter__(self) -> Iterator[tuple[Any, str]]:
        while self._peek():
            if not self._take("["):
                yield self._value()
                continue
            while not self._take("]"):
                yield self._value()
                if not self._take(",") and self._peek() != "]":
                    raise ValueError("Expecting ',' or ']'")

    def _value(self) -> tuple[Any, str]:
        self._peek()
        while True:
            try:
                value, end = _decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or error.pos + _LOOKAHEAD > len(self._buffer)
                if not (is_cut and self._read_more()):
                    raise ValueError(error.msg) from None
                continue
            if end + _LOOKAHEAD < len(self._buffer) or not self._read_more():
                start, self._at = self._at, end
                return value, self._buffer[start:end]

    def _take(self, mark: str) -> bool:
        found = self._peek() == mark
        if found:
            self._at += 1
        return found

    def _peek(self) -> str:
        """Skip whitespace, and return the next character. It is empty at the end of the file."""
        while True:
            self._at = _SPACE.match(self._buffer, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def _read_more(self) -> bool:
        held = len(self._buffer) - self._at
        if held > text_file.LONGEST_LINE:
            raise ValueError(f"the next item {text_file.TOO_LONG}")
        if more := self._text.read(min(max(held, 2**16), text_file.LONGEST_LINE + 1 - held)):
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)
