"""Keeps the rows of a file that was changed in mid-run from reaching the result."""

from collections.abc import Iterable, Iterator

from fsspec.implementations.local import LocalFileSystem

from pipeline.errors import BrokenRun, PipelineError
from pipeline.inputs.files import READ_ERRORS, DataFile
from pipeline.inputs.reader import Chunk

# What the various stores call the facts that change when a file does.
STAMPS = ("size", "mtime", "ETag", "etag", "generation", "LastModified", "last_modified")
REMOTE_BYTES = 8 * 2**20  # of rows, for each request


class Stamps:
    def __init__(self, files: list[DataFile]) -> None:
        self._files = files
        self._stamps = {file.path: _stamp(file) for file in files}

    def vouched(self, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
        """Each chunk is held back until its file has been seen unchanged after the reading."""
        held: list[Chunk] = []
        size = 0
        self._check(self._files)
        try:
            for chunk in chunks:
                held.append(chunk)
                size += chunk.rows.nbytes
                if not chunk.file or isinstance(chunk.file.filesystem, LocalFileSystem) or size >= REMOTE_BYTES:
                    self._check({each.file.path: each.file for each in held if each.file}.values())
                    yield from held
                    held, size = [], 0
        except (PipelineError, *READ_ERRORS):
            self._check(self._files)  # the likelier cause, in a file that has been read once
            raise
        self._check(self._files)
        yield from held

    def _check(self, files: Iterable[DataFile]) -> None:
        for file in files:
            if _stamp(file) != self._stamps[file.path]:
                raise BrokenRun(
                    f"{file.shown_path} changed while the job was reading it. No changed row was answered. "
                    "To resume, put it back as it was. To start over on the new content, add output.overwrite=true."
                )


def _stamp(file: DataFile) -> list[object]:
    return list(map(file.filesystem.info(file.path).get, STAMPS))
