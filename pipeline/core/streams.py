"""Keeps a command's standard output and standard error from crashing it, or from printing terminal escapes."""

import argparse
import io
import sys
from typing import Any, NoReturn, TextIO

from pipeline.quoting import escaped


class ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(escaped(message))


def survive_write_errors() -> None:
    """Ignore failed writes to both streams. A full disk, or a pipe closed by `head`, must not end a job."""
    sys.stdout, sys.stderr = _lossy(sys.stdout, warns=True), _lossy(sys.stderr, warns=False)


def _lossy(stream: TextIO, warns: bool) -> TextIO:
    if stream is None:  # the command was started with it closed
        return stream
    file = io.BufferedWriter(_LossyFile(stream.fileno(), warns))
    return io.TextIOWrapper(file, stream.encoding, errors="backslashreplace", line_buffering=True)


class _LossyFile(io.FileIO):
    """A file that drops what it cannot write. With `warns`, it reports the first loss on standard error."""

    def __init__(self, descriptor: int, warns: bool) -> None:
        super().__init__(descriptor, "w", closefd=False)
        self._should_warn = warns

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if self._should_warn and not isinstance(error, BrokenPipeError):
                self._should_warn = False
                print(f"Warning: some of the standard output is lost: {error.strerror}.", file=sys.stderr)
            return len(data)
