"""Lists, reads and downloads a model's files on the Hugging Face hub. `option` named the model, and is for messages."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any, Literal, NamedTuple

from huggingface_hub import HfApi, RepoFile, constants, get_cached_repo_tree, hf_hub_url, snapshot_download
from huggingface_hub.errors import CachedRepoTreeNotFoundError, HfHubHTTPError, RevisionNotFoundError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff  # type: ignore[attr-defined]

from pipeline.errors import Refusal, first_line

# The hub answers 401 for a repository that does not exist too, so that private names stay secret.
WITHHELD = (401, 403, 404)
BUFFER_BYTES = 2**22


class Listing(NamedTuple):
    commit: str
    sizes: dict[str, int]  # by each file's path in the repository
    is_whole: bool = True  # or else the hub did not answer, and these are the files that have been downloaded


def download(name: str, patterns: list[str], revision: str | None, option: str) -> Path:
    """Fetch the files that match, and return the snapshot's folder."""
    with _refusing(name, revision, option):
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))


def listed_files(name: str, snapshot: Path) -> list[str]:
    """All of a repository's files, as the hub listed them when a part of this snapshot was downloaded."""
    try:
        return [file.path for file in get_cached_repo_tree(name, revision=snapshot.name)]
    except CachedRepoTreeNotFoundError:
        return []


def list_files(name: str, revision: str | None, option: str) -> Listing:
    with _refusing(name, revision, option):
        try:
            commit = HfApi().resolve_revision(name, revision=revision).resolved
            tree = HfApi().list_repo_tree(name, recursive=True, revision=commit)
            return Listing(commit, {file.path: file.size for file in tree if isinstance(file, RepoFile)})
        except RevisionNotFoundError:
            raise
        except Exception:  # the hub client lets its HTTP library's errors through
            with suppress(OSError):
                folder = Path(snapshot_download(name, revision=revision, allow_patterns=[], local_files_only=True))
                files = filter(Path.is_file, folder.rglob("*"))
                sizes = {file.relative_to(folder).as_posix(): file.stat().st_size for file in files}
                return Listing(folder.name, sizes, is_whole=False)
            raise


class NoRanges(Exception):
    """The server sends only whole files, as some mirrors do."""


class RemoteFile(NamedTuple):
    """A file of which only the parts that are read are fetched."""

    repository: str
    commit: str
    path: str
    size: int
    option: str

    def __str__(self) -> str:
        return f"{self.repository}/{self.path}"

    def open(self, mode: Literal["rb"]) -> io.BufferedReader:
        return io.BufferedReader(_Ranges(self), BUFFER_BYTES)

    def read(self, start: int, stop: int) -> bytes:
        url = hf_hub_url(self.repository, self.path, revision=self.commit)
        headers = build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}"}
        with (
            _refusing(self.repository, self.commit, self.option),
            http_stream_backoff("GET", url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT) as reply,
        ):
            hf_raise_for_status(reply)
            if reply.status_code == HTTPStatus.PARTIAL_CONTENT:
                return reply.read()
        raise NoRanges


class _Ranges(io.RawIOBase):
    def __init__(self, file: RemoteFile) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        stop = min(self._position + len(buffer), self._file.size)
        content = self._file.read(self._position, stop) if self._position < stop else b""
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)


@contextmanager
def _refusing(name: str, revision: str | None, option: str) -> Iterator[None]:
    try:
        yield
    except RevisionNotFoundError:
        raise Refusal(f"{name} has no revision {revision!r} on the hub. Check model.revision.") from None
    except Exception as error:  # the hub client lets its HTTP library's errors through
        subject = f"{option}={name} is not a preset or a folder, and the hub did not supply it"
        if (status := _status(error)) in WITHHELD:
            raise Refusal(
                f"{subject} (HTTP {status}). Check the spelling. If the model is gated or private, accept its licence "
                f"at https://huggingface.co/{name}, and set HF_TOKEN to a token that may read it."
            ) from None
        raise Refusal(f"{subject}: {first_line(error)}") from None


def _status(error: BaseException | None) -> int | None:
    """The HTTP status behind an error. The client reports some only as the cause of a missing local file."""
    while error:
        if isinstance(error, HfHubHTTPError):
            return error.response.status_code
        error = error.__cause__
    return None
