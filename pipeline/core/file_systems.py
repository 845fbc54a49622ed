"""Opens local paths and fsspec URLs. Calls to a remote store are retried while it is unreachable."""

import io
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import IO, Any, TypeVar

import fsspec
from fsspec.implementations.local import LocalFileSystem
from tenacity import Retrying, retry_if_exception, stop_after_delay, wait_exponential

from pipeline.errors import Refusal, first_line

T = TypeVar("T")

PATIENCE_SECONDS = 300
STORE_REPLIES = (FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError, PermissionError)
PERMANENT_ERRORS = (*STORE_REPLIES, NotImplementedError, TypeError, ValueError)


def open_location(url: str, option: str, patience_seconds: float | None = None) -> tuple[Any, str]:
    """The filesystem and path of a local path or an fsspec URL."""
    if "://" not in url:
        local = LocalFileSystem()
        return local, local._strip_protocol(url)
    try:
        filesystem, path = fsspec.core.url_to_fs(url)
    except (ValueError, ImportError, OSError) as error:
        raise Refusal(f"{option}={url}: {first_line(error)}") from None
    is_local = isinstance(filesystem, LocalFileSystem)
    return (filesystem if is_local else RemoteFileSystem(filesystem, patience_seconds)), path


class RemoteFileSystem:
    """Wraps an fsspec file system so that calls are retried, and every failure is an `OSError`.

    A store that has never answered is not retried, since its URL may be a typo.
    """

    def __init__(self, filesystem: Any, patience_seconds: float | None = None) -> None:
        self._filesystem = filesystem
        self._patience_seconds = patience_seconds
        self._has_answered = False

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._filesystem, name)
        return partial(self.with_retries, attribute) if callable(attribute) and not name.startswith("_") else attribute

    # fsspec's own versions of these three return False when the store is unreachable.
    def exists(self, path: str) -> bool:
        return self._type(path) is not None

    def isfile(self, path: str) -> bool:
        return self._type(path) == "file"

    def isdir(self, path: str) -> bool:
        return self._type(path) == "directory"

    def open(self, path: str, mode: str = "rb") -> IO[bytes]:
        assert mode == "rb", "a write that may be repeated goes through pipe_file"
        return io.BufferedReader(_ReopeningFile(self, partial(self._filesystem.open, path, mode)), 2**16)

    def with_retries(self, call: Callable[..., T], *arguments: Any, **keywords: Any) -> T:
        def attempt() -> T:
            self._filesystem.invalidate_cache()  # another job may be writing
            return call(*arguments, **keywords)

        def is_transient(error: BaseException) -> bool:
            self._has_answered |= isinstance(error, STORE_REPLIES)
            return self._has_answered and isinstance(error, Exception) and not isinstance(error, PERMANENT_ERRORS)

        retrying = Retrying(
            retry=retry_if_exception(is_transient),
            wait=wait_exponential(0.1, max=5),
            stop=stop_after_delay(self._patience_seconds or PATIENCE_SECONDS),
            reraise=True,
        )
        try:
            result = retrying(attempt)
        except OSError:
            raise
        except Exception as error:  # each store's client has exceptions of its own
            raise OSError(first_line(error)) from error
        self._has_answered = True
        return result

    def _type(self, path: str) -> str | None:
        try:
            return str(self.with_retries(self._filesystem.info, path)["type"])
        except FileNotFoundError:
            return None


class _ReopeningFile(io.RawIOBase):
    """A remote file that is reopened after a failed read, and continues from the same position."""

    def __init__(self, filesystem: RemoteFileSystem, opener: Callable[[], Any]) -> None:
        self._filesystem, self._opener = filesystem, opener
        self._stream, self._position = filesystem.with_retries(opener), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END:
            offset += self._filesystem.with_retries(self._with_stream, lambda stream: stream.seek(0, io.SEEK_END))
        self._position = offset + (self._position if whence == io.SEEK_CUR else 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        def read(stream: Any) -> bytes:
            if stream.tell() != self._position:
                stream.seek(self._position)
            return bytes(stream.read(len(buffer)))

        data: bytes = self._filesystem.with_retries(self._with_stream, read)
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        with suppress(Exception):
            self._stream.close()
        super().close()

    def _with_stream(self, use: Callable[[Any], T]) -> T:
        stream, self._stream = self._stream or self._opener(), None  # so that a failure drops it
        result = use(stream)
        self._stream = stream
        return result
