"""Shows warnings that many rows may cause, without flooding the terminal."""

import logging

MAX_WARNINGS = 20


class Notices:
    """Shows each distinct warning once, and only the first few, since every row may have its own."""

    def __init__(self, subject: str) -> None:
        self._subject = subject
        self._shown: set[str] = set()

    def warn(self, warning: str) -> None:
        if warning not in self._shown and len(self._shown) < MAX_WARNINGS:
            self._shown.add(warning)
            is_last = len(self._shown) == MAX_WARNINGS
            ending = f" Further warnings about {self._subject} are not shown." if is_last else ""
            logging.getLogger("prefold").warning(f"Warning: {warning}{ending}")
