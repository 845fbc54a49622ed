"""What the user should know about a dataset's files, since the result would not show it."""

from collections.abc import Iterator, Sequence
from urllib.parse import unquote

from pipeline.core.options import DatasetOptions
from pipeline.inputs.files import DataFile, is_media, shown_name
from pipeline.inputs.reader import is_unicode
from pipeline.media.source import COLUMN_KINDS

MOST_NAMED = 10
# Besides the media columns: a Hugging Face listing's, a conversation's and a request line's.
_MAY_NAME_FILES = {*COLUMN_KINDS, "file_name", "messages", "body"}


def left_out_notes(
    options: DatasetOptions, files: list[DataFile], left_out: list[str], columns: Sequence[str]
) -> Iterator[str]:
    """Media beside a table whose cells may name it is not left out."""
    if options.media or not _MAY_NAME_FILES.isdisjoint(map(str.lower, columns)):
        left_out = [path for path in left_out if not is_media(path)]
    if not left_out:
        return
    names = ", ".join(f"'{shown_name(path)}'" for path in left_out[:MOST_NAMED])
    if len(left_out) > MOST_NAMED:
        names += f" and {len(left_out) - MOST_NAMED:,} more"
    read = "1 file" if len(files) == 1 else f"{len(files):,} files"
    yield (
        f"Note: the job reads {read} as {files[0].format}, and leaves out {len(left_out):,}: {names}. "
        "To choose the files yourself, give a glob, and dataset.format if their names do not show it."
    )


def partition_notes(files: list[DataFile]) -> Iterator[str]:
    misspelled = next((file for file in files if _has_undecoded_partition(file)), None)
    if misspelled:
        yield (
            f"Note: a folder's name in {misspelled.shown_path} is not UTF-8, so its column does not have the letters "
            "that were meant. Rename the folder in UTF-8."
        )


def _has_undecoded_partition(file: DataFile) -> bool:
    partitions = (name for name in file.path.split("/")[:-1] if "=" in name)
    return bool(file.partition) and not all(is_unicode(unquote(name, errors="surrogateescape")) for name in partitions)
