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
from typing import IO, Any, NamedTuple
from urllib.parse import unquote
from zipfile import BadZipFile

import pyarrow as pa
from fsspec.utils import glob_translate
from zstandard import ZstdError

from pipeline.core.file_systems import open_location
from pipeline.core.options import DatasetOptions
from pipeline.errors import Refusal, first_line
from pipeline.inputs import compression
from pipeline.results.folder import is_result, is_sweep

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
OTHER_SPREADSHEETS = (".xls", ".xlsb", ".ods", ".fods", ".numbers")
NOTES = re.compile(r"(readme|licen[cs]e|copying|notice|changelog)(\.\w+)?", re.IGNORECASE)
SYSTEM_FILES = ("thumbs.db", "desktop.ini")
RESULT_FILE = re.compile(r"(.*)/(?:(?:job|metrics|sweep)\.json|data\.jsonl|data\.(?:parquet|arrow)/part-[^/]*)")
READ_ERRORS = (OSError, EOFError, ValueError, KeyError, zlib.error, LZMAError, BadZipFile, ZstdError, pa.ArrowException)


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
    def shown_path(self) -> str:
        """For messages and the error column."""
        return shown_name(self.relative_path)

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
            raise OSError(f"{self.shown_path}: {first_line(error)}") from error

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


class Found(NamedTuple):
    files: list[DataFile]
    left_out: list[str]  # the relative paths of others in the folder or glob that may be data too


def shown_name(name: str) -> str:
    """With escapes for control characters, and for bytes that are not UTF-8."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in _escaping_bytes(name))


def find_files(options: DatasetOptions) -> Found:
    if not options.path:
        raise Refusal("No dataset is named. Give dataset=FILE, a folder, a glob or a URL.")
    filesystem, path = open_location(options.path, "dataset")
    if filesystem.isfile(path):
        folder, paths, tables = posixpath.dirname(path), [path], [path]
    elif filesystem.isdir(path):
        folder, paths = path, _outside_results(filesystem, filesystem.find(path), path)
        visible = [each for each in paths if not _is_hidden(each.removeprefix(path), "._") and not _is_aside(each)]
        tables = (
            [each for each in visible if options.format and _format_of(each) == options.format]
            or list(filter(_is_table, visible))
            or [each for each in visible if options.format or _format_of(each)]
        )
    else:
        folder = _before_wildcards(path)
        found = filesystem.glob(path, detail=True) if glob.has_magic(path) else {}
        paths = [each for each, info in found.items() if info["type"] == "file" or filesystem.isfile(each)]
        paths = _outside_results(filesystem, paths, folder) or paths
        tables = [each for each in paths if not _is_excel_lock(each)]

    top = folder
    # Cameras begin names with an underscore, so only a dot hides media.
    shown = [each for each in paths if each == path or not _is_hidden(each.removeprefix(folder), ".")]
    media = list(filter(is_media, shown))
    if options.format == "media" or (media and not options.format and not _has_table(tables, media, options.path)):
        files = [DataFile(filesystem, each, "media", {}, folder) for each in sorted(media or shown)]
    else:
        if tables and folder != path:  # not `commonpath`, which would mangle a URL
            folder = posixpath.dirname(posixpath.commonprefix(tables))
        files = [
            DataFile(filesystem, each, options.format or _format_of(each) or "", _partition(each, top), folder)
            for each in sorted(tables)
        ]
    if not files:
        raise Refusal(f"dataset={options.path}: there is no such file, preset or folder of tables or media.")
    for file in files:
        if not file.format and file.name.lower().endswith(OTHER_SPREADSHEETS):
            raise Refusal(
                f"{file.shown_path} is a kind of spreadsheet that cannot be read. Save it as .xlsx or CSV."
                + " To leave it out, choose with a glob or with dataset.format." * (file.path != path)
            )
    for file in files:
        if not file.format:
            names = ", ".join([*dict.fromkeys(FORMATS.values()), "media"])
            raise Refusal(
                f"The name of {file.shown_path} does not show its format. Set dataset.format to one of {names}."
            )
        if file.format != files[0].format:
            raise Refusal(
                f"dataset={options.path} mixes formats, as in {files[0].shown_path} and {file.shown_path}. "
                "Choose with a glob, or with dataset.format."
            )
    unread = sorted(set(shown).difference(file.path for file in files))
    left_out = (other.removeprefix(top).lstrip("/") for other in unread)
    return Found(files, [other for other in left_out if _may_be_data(other, files[0].format)])


def would_find(options: DatasetOptions, files: list[DataFile], result: str, names: list[str]) -> bool:
    """Whether `find_files`, which found `files`, would also find any of `names` in a result folder at `result`."""
    filesystem, path = open_location(options.path or "", "dataset")
    if filesystem.exists(path):
        return bool(path == result)
    top = _before_wildcards(path)
    is_left_out = _is_below(result, top) and _outside_results(filesystem, [files[0].path], top)
    return not is_left_out and any(re.match(glob_translate(path), f"{result}/{name}") for name in names)


def _before_wildcards(pattern: str) -> str:
    return posixpath.dirname(re.split(r"[*?[]", pattern)[0])


def _is_below(path: str, folder: str) -> bool:
    return path.startswith(posixpath.join(folder, ""))


def _outside_results(filesystem: Any, paths: list[str], folder: str) -> list[str]:
    """Less the result folders below `folder`, where earlier jobs on it may have written."""
    likely = {match[1] for match in map(RESULT_FILE.fullmatch, paths) if match and _is_below(match[1], folder)}
    results = tuple(f"{each}/" for each in likely if is_result(filesystem, each) or is_sweep(filesystem, each))
    return [each for each in paths if not each.startswith(results)]


def _has_table(paths: list[str], media: list[str], dataset: str) -> bool:
    """Whether tables beside media files are the dataset. A JSON file named after a media file only describes it."""

    def stem(path: str) -> tuple[str, str]:
        folder, _, name = path.rpartition("/")
        return folder, name.partition(".")[0]

    described = set(map(stem, media))
    tables = [each for each in filter(_is_table, paths) if not (each.endswith(".json") and stem(each) in described)]
    if 0 < len(tables) <= len(media) and all(_format_of(each) == "json" for each in tables):
        raise Refusal(
            f"dataset={dataset} holds media files and {shown_name(posixpath.basename(min(tables)))}. "
            "Set dataset.format=media for a row for each media file, or dataset.format=json to read the rows from JSON."
        )
    return bool(tables)


def _is_table(path: str) -> bool:
    return _format_of(path) not in (None, "text") or path.lower().endswith(OTHER_SPREADSHEETS)


def _is_aside(path: str) -> bool:
    return _is_excel_lock(path) or (bool(NOTES.fullmatch(posixpath.basename(path))) and not _is_table(path))


def _may_be_data(relative_path: str, format: str) -> bool:
    """A README, or a marker such as `_SUCCESS`, is not data unless it has the format of the files that are."""
    if _is_excel_lock(relative_path) or posixpath.basename(relative_path).lower() in SYSTEM_FILES:
        return False
    return _format_of(relative_path) == format or not (_is_aside(relative_path) or _is_hidden(relative_path, "_"))


def _is_excel_lock(path: str) -> bool:
    """Excel keeps one beside an open workbook."""
    return posixpath.basename(path).startswith("~$")


def is_media(path: str) -> bool:
    return bool(MEDIA_SUFFIX.fullmatch(path.rpartition(".")[2]))


def _format_of(path: str) -> str | None:
    if is_media(path):  # quick, for folders of very many
        return None
    name = PurePosixPath(path.lower())
    return FORMATS.get((name.with_suffix("") if name.suffix in compression.SUFFIXES else name).suffix)


def _partition(path: str, folder: str) -> dict[str, str | None]:
    folders = path.removeprefix(folder).split("/")[:-1] if path.startswith(folder) else []
    pairs = (map(unquote, _escaping_bytes(name).split("=", 1)) for name in folders if "=" in name)
    return {key: None if value == "__HIVE_DEFAULT_PARTITION__" else value for key, value in pairs}


def _escaping_bytes(name: str) -> str:
    """Python keeps a name's bytes that are not UTF-8 as lone surrogates, which Arrow cannot hold."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def _is_hidden(relative_path: str, marks: str) -> bool:
    return any(f"/{mark}" in f"/{relative_path}" for mark in marks)
