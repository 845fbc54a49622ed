"""A run's warnings, and what it adds to the log in its result folder."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime

from pipeline.errors import Interrupted, first_line
from pipeline.quoting import escaped

MOST_WARNINGS = 100


def _escape(record: logging.LogRecord) -> bool:
    """A warning may name a column or a file."""
    record.msg, record.args = escaped(record.getMessage()), None
    return True


logging.getLogger("prefold").addFilter(_escape)


@contextmanager
def collected_warnings() -> Iterator[list[str]]:
    """A list that grows by a line of the log for each warning."""
    lines: list[str] = []
    logger = logging.getLogger("prefold")

    def note(record: logging.LogRecord) -> bool:
        if len(lines) < MOST_WARNINGS:
            lines.append(_stamped(record.getMessage()))
        return True

    logger.addFilter(note)  # a handler would keep the warnings from the terminal
    try:
        yield lines
    finally:
        logger.removeFilter(note)


@contextmanager
def logged(opening: str, warnings: list[str], keep: Callable[[str], None]) -> Iterator[None]:
    """Gives `keep` the lines when the run ends: how it began, its warnings, and how it ended."""
    first, ending = _stamped(opening), "Finished."
    try:
        yield
    except BaseException as error:
        is_signal = isinstance(error, Interrupted | KeyboardInterrupt)
        ending = "Interrupted." if is_signal else f"Error: {first_line(error)}"
        raise
    finally:
        keep("".join([first, *warnings, _stamped(ending)]))


def _stamped(line: str) -> str:
    return f"{datetime.now().astimezone().isoformat(timespec='seconds')} {line}\n"
