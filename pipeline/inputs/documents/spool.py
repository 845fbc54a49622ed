"""Keeps parsed documents on disk, since a job passes over its dataset several times and parsing is slow."""

import json
import tempfile
import threading
import weakref
import zlib
from typing import Any


class Spool:
    """JSON values by name, compressed in a temporary file that goes with this object."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._places: dict[str, tuple[int, int]] = {}  # each value's offset and size
        self._lock = threading.Lock()

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def __setitem__(self, name: str, value: object) -> None:
        packed = zlib.compress(json.dumps(value, ensure_ascii=False).encode(), 1)
        with self._lock:
            offset = self._file.seek(0, 2)
            try:
                self._file.write(packed)
                self._file.flush()
            except OSError as error:
                raise OSError(f"its text cannot be kept in {tempfile.gettempdir()}: {error}. Set TMPDIR.") from None
            self._places[name] = offset, len(packed)

    def __getitem__(self, name: str) -> Any:
        offset, size = self._places[name]
        with self._lock:
            self._file.seek(offset)
            packed = self._file.read(size)
        return json.loads(zlib.decompress(packed))
