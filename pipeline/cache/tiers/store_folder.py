"""The files of the storage tier, local or remote. Writes are atomic, and old files are pruned to bound the size."""

import os
import re
import shutil
import threading
import time
import uuid
from collections.abc import Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from fsspec.implementations.local import LocalFileSystem

from pipeline.cache.tiers.entry import VERSION
from pipeline.core.file_systems import open_location
from pipeline.errors import Refusal, first_line

LINK_DIGITS = 16  # the digits of its parent's hash in an entry's name
PATIENCE_SECONDS = 2  # computing a prefix again is better than waiting long for it
CALL_SECONDS, LISTING_SECONDS = 20, 300
REMOTE_SIZE = 100 * 2**30  # the default bound at a URL
SLACK = 0.1  # of the size: what a pruning frees, and what a job may write before it looks at the others' files
ABANDONED_SECONDS = 3600  # a temporary file this old was left by a job that died
_FILE_NAME = re.compile(rf"[0-9a-f]{{2}}/([0-9a-f]{{32}}-[0-9a-f]{{{LINK_DIGITS}}})\.kv(\.[0-9a-f]{{32}}\.tmp)?")


class File(NamedTuple):
    path: str
    name: str | None  # None for a temporary file
    size: int
    used_at: float


class _WithTimeouts:
    """A remote filesystem whose calls fail when it has gone silent. A daemon thread is left to wait for them."""

    def __init__(self, filesystem: Any) -> None:
        self._filesystem = filesystem

    def __getattr__(self, name: str) -> Any:
        return partial(self._call, name)

    def _call(self, name: str, *arguments: Any, **keywords: Any) -> Any:
        result: Future[Any] = Future()

        def work() -> None:
            try:
                result.set_result(getattr(self._filesystem, name)(*arguments, **keywords))
            except Exception as error:
                result.set_exception(error)

        threading.Thread(target=work, name="cache-call", daemon=True).start()
        seconds = LISTING_SECONDS if name == "find" else CALL_SECONDS
        if not wait([result], seconds).done:
            raise TimeoutError(f"no answer in {seconds} s")
        return result.result()


class StoreFolder:
    def __init__(self, url: str, size: int | None = None) -> None:
        self.url, self.size = url, size
        self.pruned = 0  # entries removed so far
        self.overflowed = False  # it has had to remove what was written or used since it was opened
        filesystem, root = open_location(url, "cache.storage", PATIENCE_SECONDS)
        self._path = f"{root.rstrip('/')}/kv-{VERSION}"
        self._is_local = isinstance(filesystem, LocalFileSystem)
        self._filesystem = filesystem if self._is_local else _WithTimeouts(filesystem)
        self._opened_at = time.time()
        self._used: int | None = None
        self._unlisted = 0  # bytes written since the last listing
        self._counting = threading.Lock()
        try:
            if self._filesystem.isfile(root):
                raise NotADirectoryError("it is a file")
        except OSError as error:
            raise Refusal(f"Cannot use cache.storage={url}: {first_line(error)}") from None

    def exists(self) -> bool:
        return bool(self._filesystem.exists(self._path))

    def read(self, name: str) -> bytes | None:
        """An entry's bytes, or None. On a local disk, reading also marks the file as recently used."""
        path = self._file(name)
        try:
            content = bytes(self._filesystem.cat_file(path))
        except FileNotFoundError:
            return None
        if self._is_local:
            with suppress(OSError):
                os.utime(path)
        return content

    def write(self, name: str, parts: Sequence[bytes | memoryview], replace: bool = False) -> list[str]:
        """Write an entry, and return the names pruned to make room. Without `replace`, raises `FileExistsError`."""
        path = self._file(name)
        if not replace and self._filesystem.exists(path):
            raise FileExistsError(path)
        removed = self._reserve(sum(map(len, parts)))
        if not self._is_local:
            with suppress(OSError):  # for the stores that have folders
                self._filesystem.mkdirs(path.rpartition("/")[0], exist_ok=True)
            self._filesystem.pipe_file(path, b"".join(parts), mode="overwrite" if replace else "create")
            return removed
        temporary = Path(f"{path}.{uuid.uuid4().hex}.tmp")
        temporary.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary.open("wb") as stream:  # not synced: the checksum catches what a power cut damages
                stream.writelines(parts)
            _publish(temporary, path, replace)
        finally:
            temporary.unlink(missing_ok=True)
        return removed

    def files(self) -> list[File]:
        found = []
        for path, info in self._listing().items():
            if match := _FILE_NAME.fullmatch(path.removeprefix(f"{self._path}/")):
                found.append(File(path, None if match[2] else match[1], info["size"], _seconds(info)))
        return found

    def prune(self, files: list[File], size: int) -> list[File]:
        """Remove what was used longest ago until at most `size` bytes are left. Returns what was removed."""
        excess, removed = sum(file.size for file in files) - size, []
        for file in _least_useful_first(files):
            if excess > 0 if file.name else file.used_at < time.time() - ABANDONED_SECONDS:
                with suppress(FileNotFoundError):  # another job was quicker
                    self._filesystem.rm_file(file.path)
                excess -= file.size
                removed.append(file)
        return removed

    def enforce_size(self) -> list[str]:
        """Prune to the size, which other jobs and concurrent writes may have passed. Returns the names removed."""
        with self._counting:
            return self._recount(0) if self.size else []

    def _reserve(self, size: int) -> list[str]:
        with self._counting:
            is_known = self.size and self._used is not None and self._unlisted < self.size * SLACK
            removed = [] if is_known and (self._used or 0) + size <= (self.size or 0) else self._recount(size)
            self._used, self._unlisted = (self._used or 0) + size, self._unlisted + size
            return removed

    def _recount(self, incoming: int) -> list[str]:
        """List the files, and prune until `incoming` more bytes fit. Returns the names removed."""
        files = self.files()
        used = sum(file.size for file in files)
        self.size = self.size or self._default_size(used)
        if incoming > self.size:
            raise OSError(f"an entry of {incoming:,} bytes is larger than cache.storage_size")
        removed = self.prune(files, used if used + incoming <= self.size else int(self.size * (1 - SLACK)) - incoming)
        self._used, self._unlisted = used - sum(file.size for file in removed), 0
        names = [file.name for file in removed if file.name]
        self.pruned += len(names)
        self.overflowed |= any(file.used_at >= self._opened_at for file in removed)
        return names

    def _default_size(self, used: int) -> int:
        if not self._is_local:
            return REMOTE_SIZE
        Path(self._path).mkdir(parents=True, exist_ok=True)
        return (shutil.disk_usage(self._path).free + used) // 2

    def _listing(self) -> dict[str, dict[str, Any]]:
        if not self._is_local:
            return dict(self._filesystem.find(self._path, detail=True)) if self.exists() else {}
        listing = {}
        for path in Path(self._path).glob("*/*"):
            with suppress(FileNotFoundError):  # fsspec would drop the whole folder for one file that has gone
                status = path.stat()
                listing[str(path)] = {"size": status.st_size, "mtime": status.st_mtime}
        return listing

    def _file(self, name: str) -> str:
        return f"{self._path}/{name[:2]}/{name}.kv"


def _publish(temporary: Path, path: str, replace: bool) -> None:
    """Give a finished file its name. A hard link, unlike a rename, fails if another job was first."""
    try:
        (os.replace if replace else os.link)(temporary, path)
    except FileExistsError:
        raise
    except OSError:  # the disk has no hard links
        temporary.replace(path)


def _least_useful_first(files: list[File]) -> list[File]:
    """The order of pruning. An entry is found through its parent, which so counts as used after its descendants."""
    by_link = {file.name[:LINK_DIGITS]: file for file in files if file.name}
    ranks = {file: (file.used_at, 0) for file in files}
    for file in sorted(by_link.values(), key=lambda entry: -entry.used_at):
        for _ in by_link:  # a bound, in case foreign names make a cycle
            parent, (used_at, height) = by_link.get(str(file.name)[-LINK_DIGITS:]), ranks[file]
            if not parent or ranks[parent] > ranks[file]:
                break
            ranks[parent], file = (used_at, height + 1), parent
    return sorted(files, key=ranks.__getitem__)


def _seconds(info: dict[str, Any]) -> float:
    """A file's modification time, for which each kind of store has its own name and type."""
    found = next((info[key] for key in ("mtime", "LastModified", "last_modified", "created") if info.get(key)), 0)
    return found.timestamp() if isinstance(found, datetime) else float(found) if isinstance(found, int | float) else 0
