"""Plain text: a row for each line that is not blank."""

from pipeline.core.options import DatasetOptions
from pipeline.errors import Refusal
from pipeline.inputs.files import DataFile
from pipeline.inputs.formats.header import Grid
from pipeline.inputs.text_file import OPENING, TOO_LONG, opening, read_lines


def read_plain_text(file: DataFile, options: DatasetOptions) -> Grid:
    start = opening(file, options.encoding)
    tabs = [line.strip().count("\t") for line in start.splitlines()[:20] if line.strip()]
    if not options.format and len(tabs) > 1 and min(tabs) > 0:  # as Excel saves "Unicode Text"
        raise Refusal(
            f"The lines of {file.shown_path} have tabs, as a table's do. "
            "Set dataset.format=tsv for a table, or dataset.format=text for a row for each line."
        )
    lines = read_lines(file, options.encoding, start)
    rows = ((number, [line or ""], None if line else TOO_LONG) for number, line in lines)
    return Grid(["text"] if start.strip() or len(start) == OPENING else [], rows)
