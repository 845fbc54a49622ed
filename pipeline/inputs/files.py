"""Finds a dataset's files from a path, folder or glob, and notes those left out. docs/datasets.md gives the rules."""

import glob
import posixpath
import re
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import unquote

from fsspec.utils import glob_translate

from pipeline.core.file_systems import open_location
from pipeline.core.options import DatasetOptions
from pipeline.errors import Refusal
from pipeline.inputs import compression
from pipeline.inputs.data_file import DataFile, escape_bad_bytes, shown_name
from pipeline.inputs.formats.documents import document_kind
from pipeline.inputs.formats.media_folder import is_media
from pipeline.inputs.formats.registry import FORMATS
from pipeline.inputs.reader import is_unicode
from pipeline.media.source import COLUMN_KINDS
from pipeline.results.folder import is_result, is_sweep

FORMAT_OF_SUFFIX = {f".{suffix}": name for name, format in FORMATS.items() for suffix in format.suffixes}
UNSUPPORTED_SPREADSHEETS = (".xlsb", ".fods", ".numbers")
DOCUMENTATION = re.compile(r"(readme|licen[cs]e|copying|notice|changelog)(\.\w+)?", re.IGNORECASE)
SYSTEM_FILES = ("thumbs.db", "desktop.ini")
RESULT_FILE = re.compile(r"(.*)/(?:(?:job|metrics|sweep)\.json|data\.jsonl|data\.(?:parquet|arrow)/part-[^/]*)")
MAX_NAMED = 10  # files in one note
# Columns that may hold paths: the media columns, and those of a Hugging Face listing, a chat and an OpenAI request.
_MAY_NAME_FILES = {*COLUMN_KINDS, "file_name", "messages", "body"}


def find_files(options: DatasetOptions) -> tuple[list[DataFile], list[str]]:
    """The files to read, all of one format, and the relative paths of files left out that may be data too."""
    if not options.path:
        raise Refusal("No dataset is named. Give dataset=FILE, a folder, a glob or a URL.")
    filesystem, location = open_location(options.path, "dataset")
    if filesystem.isfile(location):
        top, paths, tables = posixpath.dirname(location), [location], [location]
    elif filesystem.isdir(location):
        top, paths = location, _outside_results(filesystem, filesystem.find(location), location)
        visible = [path for path in paths if not _is_hidden(path.removeprefix(top), "._") and not _is_auxiliary(path)]
        tables = (
            [path for path in visible if options.format and _format_of(path) == options.format]
            or list(filter(_is_table, visible))
            or [path for path in visible if options.format or _format_of(path)]
        )
    else:
        top = _before_wildcards(location)
        found = filesystem.glob(location, detail=True) if glob.has_magic(location) else {}
        paths = [path for path, info in found.items() if info["type"] == "file" or filesystem.isfile(path)]
        paths = _outside_results(filesystem, paths, top) or paths
        tables = [path for path in paths if not _is_office_lock(path)]

    # Cameras begin names with an underscore, so only a dot hides media.
    unhidden = [path for path in paths if path == location or not _is_hidden(path.removeprefix(top), ".")]
    media = list(filter(is_media, unhidden))
    documents = [path for path in unhidden if document_kind(path) and not _is_office_lock(path)]
    if options.format == "documents" or (documents and not (options.format or media) and _fit_no_format(tables)):
        # Files of other names, such as source code, are read as text where there is nothing else.
        chosen = documents or [path for path in unhidden if _may_be_data(path.removeprefix(top), "documents")]
        files = [DataFile(filesystem, path, "documents", {}, top) for path in sorted(chosen)]
    elif options.format == "media" or (media and not options.format and not _has_table(tables, media, options.path)):
        files = [DataFile(filesystem, path, "media", {}, top) for path in sorted(media or unhidden)]
    else:
        # Not `commonpath`, which would mangle a URL.
        folder = top if top == location else posixpath.dirname(posixpath.commonprefix(tables))
        files = [
            DataFile(filesystem, path, options.format or _format_of(path) or "", _partition(path, top), folder)
            for path in sorted(tables)
        ]
    _check_one_format(files, options.path, location)
    unread = (path.removeprefix(top).lstrip("/") for path in sorted(set(unhidden) - {file.path for file in files}))
    return files, [path for path in unread if _may_be_data(path, files[0].format)]


def would_find(options: DatasetOptions, files: list[DataFile], result: str, names: list[str]) -> bool:
    """Whether `find_files`, which found `files`, would also find any of `names` in a result folder at `result`."""
    filesystem, path = open_location(options.path or "", "dataset")
    if filesystem.exists(path):
        return bool(path == result)
    top = _before_wildcards(path)
    is_left_out = result.startswith(posixpath.join(top, "")) and _outside_results(filesystem, [files[0].path], top)
    return not is_left_out and any(re.match(glob_translate(path), f"{result}/{name}") for name in names)


def file_notes(options: DatasetOptions, files: list[DataFile], left_out: list[str], columns: list[str]) -> list[str]:
    """Notes on the files that are left out, and on partition folders whose names are not UTF-8."""
    notes = []
    if options.media or not _MAY_NAME_FILES.isdisjoint(map(str.lower, columns)):
        left_out = [path for path in left_out if not is_media(path)]  # the table's cells may name them
    if left_out:
        names = ", ".join(f"'{shown_name(path)}'" for path in left_out[:MAX_NAMED])
        if len(left_out) > MAX_NAMED:
            names += f" and {len(left_out) - MAX_NAMED:,} more"
        read = "1 file" if len(files) == 1 else f"{len(files):,} files"
        notes.append(
            f"Note: the job reads {read} as {files[0].format}, and leaves out {len(left_out):,}: {names}. "
            "To choose the files yourself, give a glob, and dataset.format if their names do not show it."
        )
    if not options.format and files[0].format == "text":
        notes.append("Note: each line of a .txt file is a row. For a row for each file, set dataset.format=documents.")
    elif not options.format and files[0].format != "documents" and has_documents(left_out):
        notes[-1] += " For a row for each document, set dataset.format=documents."
    if undecoded := next(filter(_has_undecoded_partition, files), None):
        notes.append(
            f"Note: a folder's name in {undecoded.shown_path} is not UTF-8, so its column does not have the letters "
            "that were meant. Rename the folder in UTF-8."
        )
    return notes


def has_documents(paths: Iterable[str]) -> bool:
    """Whether any is a document, and not only a README or a .txt file, as often lie beside other data."""
    return any(document_kind(path) and _format_of(path) != "text" and not _is_auxiliary(path) for path in paths)


def _fit_no_format(paths: list[str]) -> bool:
    """Whether these hold no table, and are not all .txt files, which have a row for each line."""
    return not any(map(_is_table, paths)) and set(map(_format_of, paths)) != {"text"}


def _has_undecoded_partition(file: DataFile) -> bool:
    partitions = (name for name in file.path.split("/")[:-1] if "=" in name)
    return bool(file.partition) and not all(is_unicode(unquote(name, errors="surrogateescape")) for name in partitions)


def _check_one_format(files: list[DataFile], dataset: str, location: str) -> None:
    if not files:
        raise Refusal(f"dataset={dataset}: there is no such file, preset or folder of tables, documents or media.")
    for file in files:
        if not file.format and file.name.lower().endswith(UNSUPPORTED_SPREADSHEETS):
            advice = "" if file.path == location else " To leave it out, choose with a glob or with dataset.format."
            raise Refusal(
                f"{file.shown_path} is a kind of spreadsheet that cannot be read. Save it as .xlsx or CSV.{advice}"
            )
    for file in files:
        if not file.format:
            advice = f"Set dataset.format to one of {', '.join(FORMATS)}."
            raise Refusal(f"The name of {file.shown_path} does not show its format. {advice}")
        if file.format != files[0].format:
            raise Refusal(
                f"dataset={dataset} mixes formats, as in {files[0].shown_path} and {file.shown_path}. "
                "Choose with a glob, or with dataset.format."
            )


def _before_wildcards(pattern: str) -> str:
    return posixpath.dirname(re.split(r"[*?[]", pattern)[0])


def _outside_results(filesystem: Any, paths: list[str], folder: str) -> list[str]:
    """The paths that are not in a result folder below `folder`, where past jobs on it may have written."""
    inside = posixpath.join(folder, "")
    likely = {match[1] for match in map(RESULT_FILE.fullmatch, paths) if match and match[1].startswith(inside)}
    results = tuple(f"{path}/" for path in likely if is_result(filesystem, path) or is_sweep(filesystem, path))
    return [path for path in paths if not path.startswith(results)]


def _has_table(paths: list[str], media: list[str], dataset: str) -> bool:
    """Whether tables beside media files are the dataset. A JSON file named after a media file only describes it."""

    def stem(path: str) -> tuple[str, str]:
        folder, _, name = path.rpartition("/")
        return folder, name.partition(".")[0]

    described = set(map(stem, media))
    tables = [path for path in filter(_is_table, paths) if not (path.endswith(".json") and stem(path) in described)]
    if 0 < len(tables) <= len(media) and all(_format_of(path) == "json" for path in tables):
        raise Refusal(
            f"dataset={dataset} holds media files and {shown_name(posixpath.basename(min(tables)))}. "
            "Set dataset.format=media for a row for each media file, or dataset.format=json to read the rows from JSON."
            + (" For the text of each PDF, set dataset.format=documents." if has_documents(media) else "")
        )
    return bool(tables)


def _is_table(path: str) -> bool:
    return _format_of(path) not in (None, "text") or path.lower().endswith(UNSUPPORTED_SPREADSHEETS)


def _is_auxiliary(path: str) -> bool:
    """Whether it is a lock file, or documentation such as a README."""
    return _is_office_lock(path) or (bool(DOCUMENTATION.fullmatch(posixpath.basename(path))) and not _is_table(path))


def _may_be_data(relative_path: str, format: str) -> bool:
    """Whether a file left out deserves a note. A README or `_SUCCESS` does only if it has the format that is read."""
    if _is_office_lock(relative_path) or posixpath.basename(relative_path).lower() in SYSTEM_FILES:
        return False
    return _format_of(relative_path) == format or not (_is_auxiliary(relative_path) or _is_hidden(relative_path, "_"))


def _is_office_lock(path: str) -> bool:
    """Whether it is the lock file that Excel or Word keeps beside an open file."""
    return posixpath.basename(path).startswith("~$")


def _format_of(path: str) -> str | None:
    if is_media(path):  # a fast path, for folders of very many media files
        return None
    name = PurePosixPath(path.lower())
    return FORMAT_OF_SUFFIX.get((name.with_suffix("") if name.suffix in compression.SUFFIXES else name).suffix)


def _partition(path: str, folder: str) -> dict[str, str | None]:
    folders = path.removeprefix(folder).split("/")[:-1] if path.startswith(folder) else []
    pairs = (map(unquote, escape_bad_bytes(name).split("=", 1)) for name in folders if "=" in name)
    return {key: None if value == "__HIVE_DEFAULT_PARTITION__" else value for key, value in pairs}


def _is_hidden(relative_path: str, prefixes: str) -> bool:
    return any(f"/{prefix}" in f"/{relative_path}" for prefix in prefixes)
