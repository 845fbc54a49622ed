"""Detects a dataset file that changes while the job runs, before any changed row reaches the result."""

from collections.abc import Iterable, Iterator

from fsspec.implementations.local import LocalFileSystem

from pipeline.errors import BrokenRun, PipelineError
from pipeline.inputs.data_file import READ_ERRORS, DataFile
from pipeline.inputs.reader import Chunk

# The keys of fsspec's `info` that change when a file does. Each store has some of them.
VERSION_KEYS = ("size", "mtime", "ETag", "etag", "generation", "LastModified", "last_modified")
REMOTE_BYTES = 8 * 2**20  # of rows between checks of a remote file, since each check is a request


class FileVersions:
    """The size, modification time and ETag that each file had when the dataset was scanned."""

    def __init__(self, files: list[DataFile]) -> None:
        self._files = files
        self._versions = {file.path: _version(file) for file in files}

    def verified(self, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
        """Pass on each chunk only after checking that its file is still unchanged."""
        held: list[Chunk] = []
        size = 0
        self._check(self._files)
        try:
            for chunk in chunks:
                held.append(chunk)
                size += chunk.rows.nbytes
                if not chunk.file or isinstance(chunk.file.filesystem, LocalFileSystem) or size >= REMOTE_BYTES:
                    self._check({read.file.path: read.file for read in held if read.file}.values())
                    yield from held
                    held, size = [], 0
        except (PipelineError, *READ_ERRORS):
            self._check(self._files)  # the scan read these files, so a change is the likely cause
            raise
        self._check(self._files)
        yield from held

    def _check(self, files: Iterable[DataFile]) -> None:
        for file in files:
            if _version(file) != self._versions[file.path]:
                raise changed(file)


def changed(file: DataFile) -> BrokenRun:
    return BrokenRun(
        f"{file.shown_path} changed while the job was reading it. No changed row was answered. "
        "To resume, put it back as it was. To start over on the new content, add output.overwrite=true."
    )


def _version(file: DataFile) -> list[object]:
    return list(map(file.filesystem.info(file.path).get, VERSION_KEYS))
