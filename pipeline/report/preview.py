"""What `dry_run=true` shows."""

import re
from collections.abc import Iterable, Sequence

import pyarrow as pa
import pyarrow.compute as pc
from rich.console import Console
from tokenizers import Tokenizer

from pipeline.report.metrics import Metrics
from pipeline.report.terminal import excerpt, printable

SHOWN_PROMPTS = 3
SHOWN_CHARACTERS = 2000


def show_preview(
    console: Console, nodes: Sequence[str], batches: Iterable[pa.RecordBatch], tokenizer: Tokenizer, metrics: Metrics
) -> None:
    console.print(f"DAG: {' -> '.join(nodes)}")
    longest, first_error = 0, None
    for batch in batches:
        metrics.rows += len(batch)
        errors = batch["error"].drop_null()
        metrics.rows_failed += len(errors)
        first_error = first_error or (errors[0].as_py() if len(errors) else None)
        if "input_ids" not in batch.schema.names:
            continue
        metrics.input_tokens += pc.sum(batch["num_input_tokens"]).as_py()
        longest = max(longest, pc.max(batch["num_input_tokens"]).as_py())
        first = batch.filter(pc.less(batch["row_index"], SHOWN_PROMPTS)).select(["row_index", "input_ids", "error"])
        for row in first.sort_by("row_index").to_pylist():
            console.print(f"\nRow {row['row_index']}, {len(row['input_ids']):,} tokens:", style="bold")
            console.print(_shortened(row["error"] or _spelled(row["input_ids"], tokenizer)))

    console.print(f"\n{metrics.rows:,} rows, {metrics.input_tokens:,} prompt tokens; the longest has {longest:,}.")
    if metrics.prefill_tokens_optimal:
        shared = 1 - metrics.prefill_tokens_optimal / metrics.input_tokens
        console.print(f"{shared:.0%} are shared, which leaves {metrics.prefill_tokens_optimal:,} to compute.")
    if first_error:
        console.print(f"{metrics.rows_failed:,} rows would fail. One says: {excerpt(first_error)}")
    console.print("Dry run: no weights were loaded and nothing was written.")


def _spelled(ids: list[int], tokenizer: Tokenizer) -> str:
    """A run of one control token, as media makes, is shown once with its length."""
    text = str(tokenizer.decode(ids, skip_special_tokens=False))
    return re.sub(r"(<[^<>]+>)\1{3,}", lambda run: f"{run[1]}[{len(run[0]) // len(run[1])} times]", text)


def _shortened(text: str) -> str:
    half = SHOWN_CHARACTERS // 2
    return printable(text if len(text) <= SHOWN_CHARACTERS else f"{text[:half]}\n[…]\n{text[-half:]}")
