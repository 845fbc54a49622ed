"""Finds the files that a dataset's path means."""

import codecs
import glob
import io
import posixpath
import re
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
MEDIA_SUFFIX = re.compile(
    "avif|bmp|gif|heic|heif|j2k|jfif|jp2|jpe|jpeg|jpg|pbm|pdf|pgm|png|pnm|ppm|tif|tiff|webp|"
    "aac|ac3|aif|aifc|aiff|amr|ape|au|caf|flac|m4a|m4b|mka|mp2|mp3|oga|ogg|opus|sph|w64|wav|wma|wv|"
    "3g2|3gp|avi|flv|m2ts|m4v|mkv|mov|mp4|mpeg|mpg|mts|mxf|ogv|ts|webm|wmv|y4m",
    re.IGNORECASE,
)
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
    folder: str  # the dataset's own, on the same filesystem

    @property
    def relative_path(self) -> str:
        return self.path.removeprefix(self.folder).lstrip("/")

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
        folder, paths, tables = posixpath.dirname(path), [path], [path]
    elif filesystem.isdir(path):
        folder, paths = path, _outside_results(filesystem.find(path), path)
        if posixpath.join(path, "job.json") in paths:
            raise Refusal(f"dataset={options.path} is a result folder. Name the data.parquet or data.arrow in it.")
        visible = [each for each in paths if not _is_hidden(each.removeprefix(path), "._")]
        tables = [each for each in visible if _format_of(each)] or (visible if options.format else [])
        tables = [each for each in tables if _format_of(each) == options.format] or tables
    else:
        folder = posixpath.dirname(re.split(r"[*?[]", path)[0])
        found = filesystem.glob(path, detail=True) if glob.has_magic(path) else {}
        paths = tables = [each for each, info in found.items() if info["type"] == "file" or filesystem.isfile(each)]

    # Cameras begin names with an underscore, so only a dot hides media.
    shown = [each for each in paths if each == path or not _is_hidden(each.removeprefix(folder), ".")]
    media = list(filter(_is_media, shown))
    if options.format == "media" or (media and not options.format and not _has_table(tables, media, options.path)):
        files = [DataFile(filesystem, each, "media", {}, folder) for each in sorted(media or shown)]
    else:
        if tables and folder != path:  # not `commonpath`, which would mangle a URL
            folder = posixpath.dirname(posixpath.commonprefix(tables))
        files = [
            DataFile(filesystem, each, options.format or _format_of(each) or "", _partition(each, path), folder)
            for each in sorted(tables)
        ]
    if not files:
        raise Refusal(f"dataset={options.path}: there is no such file, preset or folder of tables or media.")
    for file in files:
        if not file.format:
            names = ", ".join([*dict.fromkeys(FORMATS.values()), "media"])
            raise Refusal(f"The name of {file.name} does not show its format. Set dataset.format to one of {names}.")
        if file.format != files[0].format:
            raise Refusal(
                f"dataset={options.path} mixes formats, as in {files[0].name} and {file.name}. "
                "Choose with a glob, or with dataset.format."
            )
    return files


def _outside_results(paths: list[str], folder: str) -> list[str]:
    """Less the result folders below `folder`, where earlier jobs on it may have written."""
    records = (each for each in paths if each.endswith("/job.json") and each != posixpath.join(folder, "job.json"))
    results = tuple(each.removesuffix("job.json") for each in records)
    return [each for each in paths if not each.startswith(results)]


def _has_table(paths: list[str], media: list[str], dataset: str) -> bool:
    """Whether tables beside media files are the dataset. A JSON file named after a media file only describes it."""

    def stem(path: str) -> tuple[str, str]:
        folder, _, name = path.rpartition("/")
        return folder, name.partition(".")[0]

    described = set(map(stem, media))
    tables = [each for each in paths if _format_of(each) and not (each.endswith(".json") and stem(each) in described)]
    if 0 < len(tables) <= len(media) and all(_format_of(each) == "json" for each in tables):
        raise Refusal(
            f"dataset={dataset} holds media files and {posixpath.basename(min(tables))}. Set dataset.format=media "
            "for a row for each media file, or dataset.format=json to read the rows from JSON."
        )
    return bool(tables)


def _is_media(path: str) -> bool:
    return bool(MEDIA_SUFFIX.fullmatch(path.rpartition(".")[2]))


def _format_of(path: str) -> str | None:
    if _is_media(path):  # quick, for folders of very many
        return None
    name = PurePosixPath(path.lower())
    return FORMATS.get((name.with_suffix("") if infer_compression(name.name) else name).suffix)


def _partition(path: str, folder: str) -> dict[str, str | None]:
    folders = path.removeprefix(folder).split("/")[:-1] if path.startswith(folder) else []
    pairs = (map(unquote, name.split("=", 1)) for name in folders if "=" in name)
    return {key: None if value == "__HIVE_DEFAULT_PARTITION__" else value for key, value in pairs}


def _is_hidden(relative_path: str, marks: str) -> bool:
    return any(f"/{mark}" in f"/{relative_path}" for mark in marks)
