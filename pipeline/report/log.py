"""Collects a run's warnings, and writes its entry for the log in the result folder."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime

from pipeline.errors import Interrupted, first_line
from pipeline.quoting import escaped

MAX_WARNINGS = 100


def _escape(record: logging.LogRecord) -> bool:
    """Escape a warning's control characters, since it may quote the name of a column or a file."""
    record.msg, record.args = escaped(record.getMessage()), None
    return True


logging.getLogger("prefold").addFilter(_escape)


@contextmanager
def collected_warnings() -> Iterator[list[str]]:
    """Yield a list that gets a timestamped line for each warning logged during the block."""
    lines: list[str] = []
    logger = logging.getLogger("prefold")

    def note(record: logging.LogRecord) -> bool:
        if len(lines) < MAX_WARNINGS:
            lines.append(_timestamped(record.getMessage()))
        return True

    logger.addFilter(note)  # a handler would keep the warnings from the terminal
    try:
        yield lines
    finally:
        logger.removeFilter(note)


@contextmanager
def logged(opening: str, warnings: list[str], keep: Callable[[str], None]) -> Iterator[None]:
    """When the block ends, pass `keep` the run's log entry: the opening line, the warnings and the outcome."""
    first, ending = _timestamped(opening), "Finished."
    try:
        yield
    except BaseException as error:
        is_signal = isinstance(error, Interrupted | KeyboardInterrupt)
        ending = "Interrupted." if is_signal else f"Error: {first_line(error)}"
        raise
    finally:
        keep("".join([first, *warnings, _timestamped(ending)]))


def _timestamped(line: str) -> str:
    return f"{datetime.now().astimezone().isoformat(timespec='seconds')} {line}\n"
