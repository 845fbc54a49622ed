"""Notices that a checkpoint's file has changed since it was first read."""

from collections.abc import Iterable
from pathlib import Path

from pipeline.errors import Refusal


class FileVersions:
    def __init__(self, files: Iterable[Path]) -> None:
        self._versions = {file: _version(file) for file in files}

    def have_changed(self) -> bool:
        return any(_version(file) != version for file, version in self._versions.items())

    def check(self, files: Iterable[Path]) -> None:
        """Refuse files that have changed. Call it after reading, to be sure that the first version was read."""
        for file in files:
            if _version(file) != self._versions[file]:
                raise Refusal(
                    f"The model's files in {file.parent} have changed since they were first read, {file.name} among "
                    "them. Start again once nothing is writing there."
                )


def _version(file: Path) -> tuple[int, int, int] | None:
    """A file's size and times. `cp -p` and `rsync` can keep its modification time, but not its change time."""
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
