"""How a result shows itself, as text and in a notebook: a short summary and its first rows."""

import html
import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import pyarrow as pa
from rich.cells import cell_len, set_cell_size
from rich.console import Console

from pipeline.quoting import printable
from pipeline.report.counts import counted
from pipeline.report.estimate import Estimate, show_estimate
from pipeline.report.terminal import accuracy_text
from pipeline.results.export.cells import flattened, rows_of

SHOWN_ROWS = 5
FIRST_COLUMNS, LAST_COLUMNS = 3, 6  # the answers come last
TEXT_WIDTH, HTML_WIDTH = 40, 160  # of a cell
# Added columns that say how the work went, by the ending of the name.
BOOKKEEPING = ("row_index", "sample_index", "finish_reason", "_tokens", "_logprobs")


class Display(NamedTuple):
    lines: list[str]
    rows: Sequence[Sequence[object]] = ()  # the header first

    def as_text(self) -> str:
        rows = [[_cell(value, TEXT_WIDTH) for value in row] for row in self.rows]
        widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(map(set_cell_size, row, widths)).rstrip() for row in rows]
        return "\n".join([*(printable(line, keep="") for line in self.lines), *table])

    def as_html(self) -> str:
        def line(tag: str, row: Sequence[object]) -> str:
            cells = (html.escape(_cell(value, HTML_WIDTH)) for value in row)
            return "<tr>" + "".join(f'<{tag} style="text-align: left">{cell}</{tag}>' for cell in cells) + "</tr>"

        summary = "<br>".join(html.escape(printable(text, keep="")) for text in self.lines)
        head, body = (
            "".join(line("th", row) for row in self.rows[:1]),
            "".join(line("td", row) for row in self.rows[1:]),
        )
        table = f"<table><thead>{head}</thead><tbody>{body}</tbody></table>" if self.rows else ""
        # The classes keep a notebook from reading the text between two dollar signs as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore"><p>{summary}</p>{table}</div>'


def summary_of(metrics: dict[str, Any]) -> str:
    if "rows_total" in metrics:
        return f"{metrics['rows']:,} of {metrics['rows_total']:,} rows so far."
    failed = f", of which {metrics['rows_failed']:,} failed" if metrics["rows_failed"] else ""
    summary = f"{counted(metrics['rows'])} in {metrics['run_seconds']:.1f} s{failed}."
    return summary if metrics.get("accuracy") is None else f"{summary} {accuracy_text(metrics)}."


def lines_without_table(metrics: dict[str, Any]) -> list[str]:
    if "estimate" not in metrics:
        return ["A dry run. Nothing was written."]
    console = Console(file=(text := io.StringIO()), markup=False, highlight=False, soft_wrap=True, force_jupyter=False)
    show_estimate(console, Estimate(**metrics["estimate"]))
    return text.getvalue().strip().splitlines()


def shown_rows(table: pa.Table, labels: Sequence[object], hidden: Sequence[str]) -> list[Sequence[object]]:
    """A header, and each row after its label, with the input's columns and the answers."""
    table = flattened(table)
    names, is_added = [], False  # the input's own columns all come before the first `row_index`
    for name in table.column_names:
        is_added |= name.endswith("row_index")
        is_unused = table[name].null_count == len(table)
        is_parsed = name.endswith("generated_text") and _has_parsed(table, name.removesuffix("generated_text"))
        is_bookkeeping = name.endswith(BOOKKEEPING) and "parsed." not in name
        if name not in hidden and not (is_added and (is_unused or is_parsed or is_bookkeeping)):
            names.append(name)
    cells = (row for batch in table.select(names).to_batches() for row in rows_of(batch))
    rows = [["", *names], *([label, *row] for label, row in zip(labels, cells, strict=False))]
    if len(names) > FIRST_COLUMNS + LAST_COLUMNS:
        rows = [[*row[: 1 + FIRST_COLUMNS], "…", *row[-LAST_COLUMNS:]] for row in rows]
    return [*rows]


def _has_parsed(table: pa.Table, prefix: str) -> bool:
    """Whether the fields of `parsed` say what the text does."""
    fields = [table[name] for name in table.column_names if name.startswith(f"{prefix}parsed")]
    return any(field.null_count == 0 for field in fields)


def _cell(value: object, width: int) -> str:
    if isinstance(value, dict) and value.keys() == {"bytes", "path"}:  # media
        value = value["path"] or value["bytes"]
    if isinstance(value, bytes):
        value = f"<{len(value):,} bytes>"
    if isinstance(value, float) and abs(value) < 1:
        value = f"{value:.3g}"
    text = printable(" ".join(str("" if value is None else value).split(maxsplit=width)[: width + 1])[: width + 1], "")
    return text if len(text) <= width else text[: width - 1] + "…"
