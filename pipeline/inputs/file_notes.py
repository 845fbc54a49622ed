"""Warnings about a dataset's files, for problems that the result would not show."""

from urllib.parse import unquote

from pipeline.core.options import DatasetOptions
from pipeline.inputs.data_file import DataFile, shown_name
from pipeline.inputs.formats.media_folder import is_media
from pipeline.inputs.reader import is_unicode
from pipeline.media.source import COLUMN_KINDS

MOST_NAMED = 10
# Columns that may hold paths: the media columns, and those of a Hugging Face listing, a chat and an OpenAI request.
_MAY_NAME_FILES = {*COLUMN_KINDS, "file_name", "messages", "body"}


def file_notes(options: DatasetOptions, files: list[DataFile], left_out: list[str], columns: list[str]) -> list[str]:
    """Notes on the files that are left out, and on partition folders whose names are not UTF-8."""
    notes = []
    if options.media or not _MAY_NAME_FILES.isdisjoint(map(str.lower, columns)):
        left_out = [path for path in left_out if not is_media(path)]  # the table's cells may name them
    if left_out:
        names = ", ".join(f"'{shown_name(path)}'" for path in left_out[:MOST_NAMED])
        if len(left_out) > MOST_NAMED:
            names += f" and {len(left_out) - MOST_NAMED:,} more"
        read = "1 file" if len(files) == 1 else f"{len(files):,} files"
        notes.append(
            f"Note: the job reads {read} as {files[0].format}, and leaves out {len(left_out):,}: {names}. "
            "To choose the files yourself, give a glob, and dataset.format if their names do not show it."
        )
    if undecoded := next(filter(_has_undecoded_partition, files), None):
        notes.append(
            f"Note: a folder's name in {undecoded.shown_path} is not UTF-8, so its column does not have the letters "
            "that were meant. Rename the folder in UTF-8."
        )
    return notes


def _has_undecoded_partition(file: DataFile) -> bool:
    partitions = (name for name in file.path.split("/")[:-1] if "=" in name)
    return bool(file.partition) and not all(is_unicode(unquote(name, errors="surrogateescape")) for name in partitions)
