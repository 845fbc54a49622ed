"""Reads plain text: each line that is not blank is a row, in a column `text`."""

from pipeline.errors import Refusal
from pipeline.inputs.data_file import DataFile
from pipeline.inputs.parsing.grid import GridReader
from pipeline.inputs.parsing.header import Grid
from pipeline.inputs.parsing.text_file import START_CHARACTERS, TOO_LONG, read_lines, read_start


class PlainTextReader(GridReader):
    def read_grid(self, file: DataFile) -> Grid:
        start = read_start(file, self.options.encoding)
        tabs = [line.strip().count("\t") for line in start.splitlines()[:20] if line.strip()]
        if not self.options.format and len(tabs) > 1 and min(tabs) > 0:  # as Excel saves "Unicode Text"
            raise Refusal(
                f"The lines of {file.shown_path} have tabs, as a table's do. "
                "Set dataset.format=tsv for a table, or dataset.format=text for a row for each line."
            )
        lines = read_lines(file, self.options.encoding, start)
        rows = ((number, [line or ""], None if line else TOO_LONG) for number, line in lines)
        return Grid(["text"] if start.strip() or len(start) == START_CHARACTERS else [], rows)
