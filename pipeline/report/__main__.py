"""Compares the answers and the speed of jobs and sweeps. It writes report.html and summary.parquet."""

import sys

from rich.table import Table
from rich.text import Text

from pipeline.core.streams import ArgumentParser, survive_write_errors
from pipeline.errors import PipelineError
from pipeline.report.build import build_report
from pipeline.report.page import overview
from pipeline.report.terminal import excerpt, plain_console

SHOWN_WARNINGS = 8


def report(*urls: str, output: str | None = None) -> None:
    built = build_report(urls, output)
    header, rows = overview(built.jobs)
    table = Table(box=None, pad_edge=False)
    for index, name in enumerate(header):
        table.add_column(name, justify="left" if index < header.index("exit") else "right", overflow="fold")
    for row in rows:
        table.add_row(*(Text(excerpt(cell)) for cell in row))
    console = plain_console()
    if not console.is_terminal:
        console.width = 1000
    for sentence in built.verdict:
        console.print(sentence)
    for warning in built.warnings[:SHOWN_WARNINGS]:
        console.print(f"Warning: {warning}", style="yellow")
    if len(built.warnings) > SHOWN_WARNINGS:
        console.print(f"The page has all {len(built.warnings)} warnings.")
    if built.verdict or built.warnings:
        console.print()
    console.print(table, soft_wrap=False)
    console.print(f"\nSummary: {built.path}/summary.parquet\nPage: {built.path}/report.html")


if __name__ == "__main__":
    survive_write_errors()
    parser = ArgumentParser("python -m pipeline.report", description=__doc__)
    parser.add_argument("folders", nargs="+", metavar="folder", help="the folder or URL of a sweep or a result")
    parser.add_argument("--output", help="the folder to write to; by default the one given, or a new one in outputs/")
    arguments = parser.parse_args()
    try:
        report(*arguments.folders, output=arguments.output)
    except PipelineError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
