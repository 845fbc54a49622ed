"""Gathers a sweep or one run into summary.parquet, report.html and a table on the terminal."""

import io
import sys

import pyarrow.parquet as pq
from rich.table import Table
from rich.text import Text

from pipeline.core.streams import ArgumentParser, survive_write_errors
from pipeline.errors import PipelineError
from pipeline.quoting import escaped
from pipeline.report.page import overview, render_page
from pipeline.report.summary import gather, summary_table
from pipeline.report.terminal import excerpt, plain_console
from pipeline.results.folder import ResultFolder


def report(url: str) -> None:
    folder = ResultFolder(url)
    jobs = gather(folder)
    pq.write_table(summary_table(jobs), summary := io.BytesIO())
    folder.write("summary.parquet", summary.getvalue())
    folder.write("report.html", render_page(escaped(folder.url.rpartition("/")[2]), jobs).encode())

    header, rows = overview(jobs)
    table = Table(box=None, pad_edge=False)
    for index, name in enumerate(header):
        table.add_column(name, justify="left" if index < header.index("exit") else "right", overflow="fold")
    for row in rows:
        table.add_row(*(Text(excerpt(cell)) for cell in row))
    console = plain_console()
    if not console.is_terminal:
        console.width = 1000
    console.print(table, soft_wrap=False)
    console.print(f"\nSummary: {folder.url}/summary.parquet\nPage: {folder.url}/report.html")


if __name__ == "__main__":
    survive_write_errors()
    parser = ArgumentParser("python -m pipeline.report", description=__doc__)
    parser.add_argument("folder", help="the folder or URL of a sweep or a result")
    try:
        report(parser.parse_args().folder)
    except PipelineError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
