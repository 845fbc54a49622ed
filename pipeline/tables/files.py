"""Finds the files that a dataset's path means."""

import codecs
import glob
import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import IO, Any
from urllib.parse import unquote

import fsspec
from fsspec.utils import infer_compression

from pipeline.errors import Refusal, first_line
from pipeline.options import DatasetOptions

FORMATS = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".json": "json",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".ipc": "arrow",
}
# UTF-32's little-endian mark begins with UTF-16's.
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


@dataclass(frozen=True)
class DataFile:
    filesystem: Any
    path: str
    format: str
    # What folders such as `year=2026` below the dataset's own say about every row here.
    partition: dict[str, str | None]

    @property
    def name(self) -> str:
        return PurePosixPath(self.path).name

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        with self.filesystem.open(self.path, "rb", compression="infer") as stream:
            yield stream

    @contextmanager
    def open_text(self, encoding: str | None, newline: str) -> Iterator[IO[str]]:
        """Bytes that do not decode become lone surrogates, so that they spoil one row and not the file."""
        with self.open() as stream:
            start = stream.read(4)
        marked = next((name for mark, name in BYTE_ORDER_MARKS.items() if start.startswith(mark)), None)
        with self.open() as stream:
            yield io.TextIOWrapper(stream, marked or encoding or "utf-8", errors="surrogateescape", newline=newline)


def open_location(url: str, option: str) -> tuple[Any, str]:
    """The filesystem and path of a local path or an fsspec URL."""
    try:
        filesystem, path = fsspec.core.url_to_fs(url) if "://" in url else fsspec.core.url_to_fs("file://")
        return filesystem, path if "://" in url else filesystem._strip_protocol(url)
    except (ValueError, ImportError, OSError) as error:
        raise Refusal(f"{option}={url}: {first_line(error)}") from None


def find_files(options: DatasetOptions) -> list[DataFile]:
    if not options.path:
        raise Refusal("No dataset is named. Give dataset=FILE, a folder, a glob or a URL.")
    filesystem, path = open_location(options.path, "dataset")
    if filesystem.isfile(path):
        paths = [path]
    elif filesystem.isdir(path):
        visible = [each for each in filesystem.find(path) if not _is_hidden(each.removeprefix(path))]
        results = tuple(each.removesuffix("job.json") for each in visible if each.endswith("/job.json"))
        if path.rstrip("/") + "/" in results:
            raise Refusal(f"dataset={options.path} is a result folder. Name the data.parquet or data.arrow in it.")
        visible = [each for each in visible if not each.startswith(results)]
        paths = [each for each in visible if _format_of(each)] or (visible if options.format else [])
        paths = [each for each in paths if _format_of(each) == options.format] or paths
    else:
        paths = list(filter(filesystem.isfile, filesystem.glob(path))) if glob.has_magic(path) else []
    if not paths:
        raise Refusal(f"dataset={options.path}: there is no such file, preset or folder of tables.")

    files = [
        DataFile(filesystem, each, options.format or _format_of(each) or "", _partition(each, path))
        for each in sorted(paths)
    ]
    for file in files:
        if not file.format:
            names = ", ".join(dict.fromkeys(FORMATS.values()))
            raise Refusal(f"The name of {file.name} does not show its format. Set dataset.format to one of {names}.")
        if file.format != files[0].format:
            raise Refusal(
                f"dataset={options.path} mixes formats, as in {files[0].name} and {file.name}. "
                "Choose with a glob, or with dataset.format."
            )
    return files


def _format_of(path: str) -> str | None:
    name = PurePosixPath(path.lower())
    return FORMATS.get((name.with_suffix("") if infer_compression(name.name) else name).suffix)


def _partition(path: str, folder: str) -> dict[str, str | None]:
    folders = path.removeprefix(folder).split("/")[:-1] if path.startswith(folder) else []
    pairs = (map(unquote, name.split("=", 1)) for name in folders if "=" in name)
    return {key: None if value == "__HIVE_DEFAULT_PARTITION__" else value for key, value in pairs}


def _is_hidden(relative_path: str) -> bool:
    return any(part.startswith((".", "_")) for part in relative_path.split("/"))
