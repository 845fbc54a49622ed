"""What the parts of a check tell each other and the report."""

import json
from pathlib import Path
from typing import Any

Entry = dict[str, Any]


class Journal:
    """A line of JSON for each finding. Several processes add to it, and one that is killed loses nothing."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._file = folder, folder / "journal.jsonl"
        self._file.touch()

    def add(self, kind: str, **facts: object) -> None:
        with self._file.open("ab", buffering=0) as stream:
            stream.write(json.dumps({kind: facts}).encode() + b"\n")

    def entries(self, kind: str) -> list[Entry]:
        *lines, _unfinished = self._file.read_text().split("\n")
        return [entry[kind] for entry in map(json.loads, lines) if kind in entry]

    def last(self, kind: str) -> Entry:
        """Empty if there is none."""
        return next(reversed(self.entries(kind)), {})
