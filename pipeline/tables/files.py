"""Finds the files that a dataset's path means."""

import glob
import posixpath
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from lzma import LZMAError
from pathlib import PurePosixPath
from typing import IO, Any
from urllib.parse import unquote
from zipfile import BadZipFile

import pyarrow as pa

from pipeline.errors import Refusal, first_line
from pipeline.options import DatasetOptions
from pipeline.storage import open_location
from pipeline.tables import compression

FORMATS = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".json": "json",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".ipc": "arrow",
    ".txt": "text",
    ".xlsx": "xlsx",
    ".xlsm": "xlsx",
}
MEDIA_SUFFIX = re.compile(
    "avif|bmp|gif|heic|heif|j2k|jfif|jp2|jpe|jpeg|jpg|pbm|pdf|pgm|png|pnm|ppm|tif|tiff|webp|"
    "aac|ac3|aif|aifc|aiff|amr|ape|au|caf|flac|m4a|m4b|mka|mp2|mp3|oga|ogg|opus|sph|w64|wav|wma|wv|"
    "3g2|3gp|avi|flv|m2ts|m4v|mkv|mov|mp4|mpeg|mpg|mts|mxf|ogv|ts|webm|wmv|y4m",
    re.IGNORECASE,
)
NOTES = re.compile(r"(readme|licen[cs]e|copying|notice|changelog)([-_.].*)?", re.IGNORECASE)
READ_ERRORS = (OSError, EOFError, ValueError, KeyError, zlib.error, LZMAError, BadZipFile, pa.ArrowException)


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
        """The content, decompressed. A failure to read it names the file."""
        opener = partial(self.filesystem.open, self.path, "rb")
        try:
            with opener() if self.format in ("media", "xlsx") else compression.decompressed(opener) as stream:
                yield stream
        except READ_ERRORS as error:
            raise OSError(f"{self.relative_path}: {first_line(error)}") from error

    @contextmanager
    def open_seekable(self) -> Iterator[IO[bytes]]:
        with self.open() as stream:
            if stream.seekable():
                yield stream
                return
            with tempfile.TemporaryFile() as copy:
                shutil.copyfileobj(stream, copy)
                copy.seek(0)
                yield copy


def find_files(options: DatasetOptions) -> list[DataFile]:
    if not options.path:
        raise Refusal("No dataset is named. Give dataset=FILE, a folder, a glob or a URL.")
    filesystem, path = open_location(options.path, "dataset")
    if filesystem.isfile(path):
        folder, paths, tables = posixpath.dirname(path), [path], [path]
    elif filesystem.isdir(path):
        folder, paths = path, _outside_results(filesystem.find(path), path)
        visible = [each for each in paths if not _is_hidden(each.removeprefix(path), "._") and not _is_aside(each)]
        tables = (
            [each for each in visible if options.format and _format_of(each) == options.format]
            or [each for each in visible if _format_of(each) not in (None, "text")]
            or [each for each in visible if options.format or _format_of(each)]
        )
    else:
        folder = posixpath.dirname(re.split(r"[*?[]", path)[0])
        found = filesystem.glob(path, detail=True) if glob.has_magic(path) else {}
        paths = [each for each, info in found.items() if info["type"] == "file" or filesystem.isfile(each)]
        tables = [each for each in paths if not _is_aside(each)] or paths

    # Cameras begin names with an underscore, so only a dot hides media.
    shown = [each for each in paths if each == path or not _is_hidden(each.removeprefix(folder), ".")]
    media = list(filter(_is_media, shown))
    if options.format == "media" or (media and not options.format and not _has_table(tables, media, options.path)):
        files = [DataFile(filesystem, each, "media", {}, folder) for each in sorted(media or shown)]
    else:
        top = folder
        if tables and folder != path:  # not `commonpath`, which would mangle a URL
            folder = posixpath.dirname(posixpath.commonprefix(tables))
        files = [
            DataFile(filesystem, each, options.format or _format_of(each) or "", _partition(each, top), folder)
            for each in sorted(tables)
        ]
    if not files:
        raise Refusal(f"dataset={options.path}: there is no such file, preset or folder of tables or media.")
    for file in files:
        if not file.format and file.name.lower().endswith((".xls", ".xlsb", ".ods", ".numbers")):
            raise Refusal(f"{file.name} is a kind of spreadsheet that cannot be read. Save it as .xlsx or CSV.")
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
    tables = [each for each in paths if _format_of(each) not in (None, "text")]
    tables = [each for each in tables if not (each.endswith(".json") and stem(each) in described)]
    if 0 < len(tables) <= len(media) and all(_format_of(each) == "json" for each in tables):
        raise Refusal(
            f"dataset={dataset} holds media files and {posixpath.basename(min(tables))}. Set dataset.format=media "
            "for a row for each media file, or dataset.format=json to read the rows from JSON."
        )
    return bool(tables)


def _is_aside(path: str) -> bool:
    """Notes on the data, or the lock that Excel keeps beside an open workbook."""
    name = posixpath.basename(path)
    return name.startswith("~$") or (bool(NOTES.fullmatch(name)) and _format_of(name) in (None, "text"))


def _is_media(path: str) -> bool:
    return bool(MEDIA_SUFFIX.fullmatch(path.rpartition(".")[2]))


def _format_of(path: str) -> str | None:
    if _is_media(path):  # quick, for folders of very many
        return None
    name = PurePosixPath(path.lower())
    return FORMATS.get((name.with_suffix("") if name.suffix in compression.SUFFIXES else name).suffix)


def _partition(path: str, folder: str) -> dict[str, str | None]:
    folders = path.removeprefix(folder).split("/")[:-1] if path.startswith(folder) else []
    pairs = (map(unquote, name.split("=", 1)) for name in folders if "=" in name)
    return {key: None if value == "__HIVE_DEFAULT_PARTITION__" else value for key, value in pairs}


def _is_hidden(relative_path: str, marks: str) -> bool:
    return any(f"/{mark}" in f"/{relative_path}" for mark in marks)
