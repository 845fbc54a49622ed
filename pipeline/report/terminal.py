"""The console that a job prints to, and the summary that it prints when it ends."""

from typing import Any

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from pipeline.core.options import OutputOptions
from pipeline.quoting import escaped, printable
from pipeline.report.counts import counted
from pipeline.results.folder import ResultFolder

SHOWN_ROWS = 5
SHOWN_CHARACTERS = 200
SHOWN_NUMBERS = 3  # of an embedding


class _EscapingConsole(Console):
    def render_str(self, text: str, **settings: Any) -> Text:
        return super().render_str(escaped(text), **settings)


def plain_console(quiet: bool = False, stderr: bool = False) -> Console:
    """A console that prints users' text as it is, never as markup or terminal escapes."""
    return _EscapingConsole(quiet=quiet, stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def excerpt(value: object) -> str:
    text = " ".join(str(value).split())
    return printable(text[:SHOWN_CHARACTERS]) + ("…" if len(text) > SHOWN_CHARACTERS else "")


def reused_share(metrics: dict[str, Any]) -> float:
    cached = sum(metrics[f"cached_tokens_{tier}"] for tier in ("device", "host", "storage"))
    return float(cached / max(metrics["input_tokens"], 1))


def accuracy_text(metrics: dict[str, Any]) -> str:
    low, high = metrics.get("accuracy_low"), metrics.get("accuracy_high")  # an earlier release's metrics lack them
    interval = "" if low is None else f" (95% interval {low:.1%} to {high:.1%})"
    return f"Accuracy {metrics['accuracy']:.1%}{interval}"


def show_result(
    console: Console,
    folder: ResultFolder,
    output: OutputOptions,
    prompt_columns: list[str],
    answer_column: str,
    metrics: dict[str, Any],
) -> None:
    prefix = output.prefix or ""
    first = next(folder.batches(output.table_format), None)
    if first:
        inputs = [name for name in prompt_columns if name in first.schema.names][-1:]
        heading = "prompt tokens" if answer_column.endswith("num_input_tokens") else "answer"  # as in dag=prefill
        table = Table("row", *(Column(Text(excerpt(name))) for name in inputs), heading, box=None, pad_edge=False)
        for index in range(min(len(first), SHOWN_ROWS)):
            row = first.slice(index, 1)
            error, answer = (_cell(row, prefix + name) for name in ("error", answer_column))
            cells = [_cell(row, prefix + "row_index"), *(_cell(row, name) for name in inputs), error or answer]
            table.add_row(*(Text(excerpt(cell)) for cell in cells), style="red" if error else None)
        console.print("", table, "", sep="\n", soft_wrap=False)

    resumed = f" ({metrics['rows_resumed']:,} from earlier runs)" if metrics["rows_resumed"] else ""
    console.print(
        f"{counted(metrics['rows'])}{resumed} in {metrics['run_seconds']:.1f} s, "
        f"after {metrics['startup_seconds']:.1f} s of start-up: "
        f"{metrics['input_tokens']:,} prompt tokens ({reused_share(metrics):.0%} reused), "
        f"{metrics['generated_tokens']:,} generated."
    )
    if metrics["rows_failed"]:
        errors = (batch[0].drop_null() for batch in folder.batches(output.table_format, [prefix + "error"]))
        example = excerpt(next(column[0].as_py() for column in errors if len(column)))
        console.print(f"{metrics['rows_failed']:,} failed; see the {prefix}error column. The first: {example}")
    if metrics.get("accuracy") is not None:
        console.print(f"{accuracy_text(metrics)}, macro F1 {metrics['macro_f1'] or 0:.3f}.")
    if left_out := metrics["rows"] - metrics.get("rows_evaluated", metrics["rows"]):
        console.print(f"The accuracy leaves out {counted(left_out)} with no right answer.")
    console.print(f"Table: {folder.url}/data.{output.table_format}")
    if output.format == "openai":
        console.print(f"Responses: {folder.url}/data.jsonl")


def _cell(row: Any, name: str) -> object:
    try:
        value = row[name][0].as_py()
    except (KeyError, ValueError, OverflowError):
        return ""
    if isinstance(value, list) and value and isinstance(value[-1], dict) and "content" in value[-1]:
        return value[-1]["content"]  # a conversation's last message
    if isinstance(value, list) and len(value) > SHOWN_NUMBERS and all(isinstance(item, float) for item in value):
        return f"[{', '.join(f'{item:.3g}' for item in value[:SHOWN_NUMBERS])}, …] ({len(value):,} numbers)"
    return "" if value is None else value
