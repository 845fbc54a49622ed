"""Reads documents: a row for each file, with its `path` and its `text`."""

import errno
import io
import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import IO, NamedTuple

import pyarrow as pa
import xxhash

from pipeline.errors import RowError, first_line
from pipeline.inputs import compression
from pipeline.inputs.data_file import DataFile, escape_bad_bytes
from pipeline.inputs.documents.plain import plain_text
from pipeline.inputs.documents.spool import Spool
from pipeline.inputs.file_versions import changed
from pipeline.inputs.reader import Chunk, Reader, in_chunks, replace_surrogates

KINDS = {
    **dict.fromkeys([".txt", ".text", ".md", ".markdown", ".mdx", ".rst"], "text"),
    **dict.fromkeys([".html", ".htm", ".xhtml"], "HTML"),
    **dict.fromkeys([".docx", ".docm"], "docx"),
    ".pdf": "PDF",
}
MAX_BYTES = 256 * 2**20
HASHING_THREADS = 8  # an object store is slow to answer, not to send
SCHEMA = pa.schema({"path": pa.string(), "text": pa.string()})


def document_kind(path: str) -> str | None:
    name = path.lower()
    name = name.rpartition(".")[0] if name.endswith(compression.SUFFIXES) else name
    return KINDS.get(name[name.rfind(".") :])


class _Row(NamedTuple):
    path: str
    text: str | None
    error: str | None = None


class DocumentReader(Reader):
    """The scan needs only the names, and the fingerprint only the bytes. Each file is parsed once, for its row."""

    def scan(self, limit: int | None) -> tuple[pa.Schema, int]:
        self._digests: dict[str, int] = {}  # of each file, as it was first read
        self._parsed = Spool()
        self._has_noted_pages = False
        return SCHEMA, len(self.files[:limit])

    def read(self, schema: pa.Schema, rows: int) -> Iterator[Chunk]:
        for chunk in in_chunks(map(self._row, self.files[:rows]), lambda row: len(row.text or "")):
            cells = pa.array([(row.path, row.text) for row in chunk], pa.struct(list(schema)))
            yield Chunk(cells, [row.error for row in chunk])

    def fingerprint(self) -> str:
        """A hash of the names and the bytes of all the files, whatever the limit."""
        digest = xxhash.xxh3_128(b"documents")
        with ThreadPoolExecutor(HASHING_THREADS, "hash") as threads:
            for files in in_chunks(self.files, lambda _: 0):
                for file, value in zip(files, threads.map(_digest, files), strict=True):
                    self._check_unchanged(file, value)
                    digest.update(f"\0{file.relative_path}\0{value}".encode(errors="surrogateescape"))
        return digest.hexdigest()

    def _row(self, file: DataFile) -> _Row:
        if file.path in self._parsed:
            return _Row(*self._parsed[file.path])
        row = self._parsed[file.path] = self._new_row(file)
        return row

    def _new_row(self, file: DataFile) -> _Row:
        path = escape_bad_bytes(file.relative_path)
        try:
            text = self._text(file, self._content(file))
        except RowError as error:
            return _Row(path, None, replace_surrogates(f"{file.shown_path}: {error}"))
        return _Row(path, replace_surrogates(text))

    def _content(self, file: DataFile) -> bytes:
        try:
            data = b"".join(_blocks(file))
        except RowError:
            self._check_unchanged(file, 0)
            raise
        self._check_unchanged(file, xxhash.xxh3_64_intdigest(data))
        return data

    def _check_unchanged(self, file: DataFile, digest: int) -> None:
        if self._digests.setdefault(file.path, digest) != digest:
            raise changed(file)

    def _text(self, file: DataFile, data: bytes) -> str:
        if not data:
            raise RowError("the file is empty")
        kind = document_kind(file.path)
        try:
            if file.path.lower().endswith(compression.SUFFIXES):
                with compression.decompressed(lambda: io.BytesIO(data)) as stream:
                    data = b"".join(_limited(stream))
            if data.startswith(b"%PDF-"):  # a download may have the wrong suffix
                kind = "PDF"
            elif data.startswith(b"PK\3\4") and kind != "PDF":
                kind = "docx"
            text = self._parse(file, data, kind)
        except RowError:
            raise
        except RecursionError:
            raise RowError("its tables or lists are nested too deeply") from None
        except Exception as error:  # parsers let damage surface as any exception
            raise RowError(f"it is damaged, or is no {kind or 'text'} file ({first_line(error)})") from None
        if not text.strip():
            raise RowError("it has no text")
        return text

    def _parse(self, file: DataFile, data: bytes, kind: str | None) -> str:
        """The document's text. Each parser is imported here, so that other jobs do not wait for it."""
        if kind == "HTML":
            from pipeline.inputs.documents.web_page import web_page_text

            return web_page_text(data, self.options.encoding)
        if kind == "docx":
            from pipeline.inputs.documents.word import word_text

            return word_text(data)
        if kind == "PDF":
            from pipeline.inputs.documents.pdf import WAY_OUT, pdf_text

            text, unread = pdf_text(data)
            if unread and not self._has_noted_pages:
                self._has_noted_pages = True
                logging.getLogger("prefold").warning(
                    f"Warning: page {unread[0]} of {file.shown_path} has no text layer. Every such page, in any file, "
                    f"is marked in the column text with the words 'has no text layer'. {WAY_OUT}."
                )
            return text
        return plain_text(data, self.options.encoding)


def _digest(file: DataFile) -> int:
    """A hash of the file's bytes, or 0 if its row will fail because they cannot be read."""
    digest = xxhash.xxh3_64()
    try:
        for block in _blocks(file):
            digest.update(block)
    except RowError:
        return 0
    return digest.intdigest()


def _blocks(file: DataFile) -> Iterator[bytes]:
    """The file's bytes. An unreadable file fails its row, but an error of the store or network ends the job."""
    try:
        info = file.filesystem.info(file.path)
        if info["type"] != "file":  # a pipe might never end
            raise RowError("it is not a regular file")
        _check_size(info["size"] or 0)
        with file.filesystem.open(file.path, "rb") as stream:
            yield from _limited(stream)
    except FileNotFoundError:
        raise RowError("there is no such file") from None
    except PermissionError:
        raise RowError("it may not be read") from None
    except OSError as error:
        if error.errno == errno.ELOOP:
            raise RowError("it is a link that leads back to itself") from None
        raise


def _limited(stream: IO[bytes]) -> Iterator[bytes]:
    size = 0
    while block := stream.read(2**20):
        _check_size(size := size + len(block))
        yield block


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise RowError(f"it is larger than {MAX_BYTES >> 20} MiB, the limit for a document")
