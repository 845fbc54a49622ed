"""Prints what `dry_run=true` shows: the DAG, the routes, the first prompts and the token counts."""

import re
from collections.abc import Iterable, Mapping, Sequence

import pyarrow as pa
import pyarrow.compute as pc
from rich.console import Console
from tokenizers import Tokenizer

from pipeline.engine.model_loader import Route
from pipeline.quoting import printable
from pipeline.report.counts import counted
from pipeline.report.metrics import Metrics
from pipeline.report.terminal import excerpt
from pipeline.tables.pieces import WHOLE_ROW

SHOWN_PROMPTS = 3
SHOWN_CHARACTERS = 2000


def show_graph(console: Console, inputs: Mapping[str, Sequence[str]]) -> None:
    """Print the DAG as a chain. A node names its inputs unless it reads just the node before it."""
    names = list(inputs)
    nodes = (
        name if list(inputs[name]) == names[at - 1 : at] else f"{name} (reads {', '.join(inputs[name])})"
        for at, name in enumerate(names)
    )
    console.print(f"DAG: {' -> '.join(nodes)}")


def show_route(console: Console, model: str, route: Route) -> None:
    meanings = {
        "built_in": "our own decoder",
        "general": "transformers' modules, with our attention and prefix cache",
        "plain": f"plain batches that reuse no prefix, since {route.reason}",
    }
    console.print(f"{model} takes the route {route.name}: {meanings[route.name]}.")


def show_preview(
    console: Console, batches: Iterable[pa.RecordBatch], prefix: str, tokenizer: Tokenizer, metrics: Metrics
) -> None:
    """Print the first prompts and the totals of the task whose columns have this prefix."""
    longest, first_error, unit = 0, None, "row"
    for batch in batches:
        unit = "piece" if WHOLE_ROW in batch.schema.names else unit
        errors = batch["error"].drop_null()
        metrics.add(rows=len(batch), rows_failed=len(errors))
        first_error = first_error or (errors[0].as_py() if len(errors) else None)
        if prefix + "input_ids" not in batch.schema.names:
            continue
        ids = batch[prefix + "input_ids"]
        metrics.add(input_tokens=pc.sum(ids.value_lengths()).as_py() or 0)
        longest = max(longest, pc.max(ids.value_lengths()).as_py() or 0)
        shown = pa.record_batch({"row_index": batch["row_index"], "input_ids": ids, "error": batch["error"]})
        first = shown.filter(pc.and_(pc.less(shown["row_index"], SHOWN_PROMPTS), ids.is_valid()))
        for row in first.sort_by("row_index").to_pylist():
            console.print(f"\n{unit.title()} {row['row_index']}, {len(row['input_ids']):,} tokens:", style="bold")
            console.print(_shortened(row["error"] or _decode(row["input_ids"], tokenizer)))

    rows, tokens = metrics.counts["rows"], metrics.counts["input_tokens"]
    console.print(f"\n{counted(rows, unit)}, {tokens:,} prompt tokens; the longest has {longest:,}.")
    if distinct := metrics.counts["prefill_tokens_optimal"]:
        console.print(f"{1 - distinct / tokens:.0%} are shared, which leaves {distinct:,} to compute.")
    if first_error:
        console.print(f"{counted(metrics.counts['rows_failed'], unit)} would fail. One says: {excerpt(first_error)}")
    console.print("Dry run: no weights were loaded and nothing was written.")


def _decode(ids: list[int], tokenizer: Tokenizer) -> str:
    """The prompt as text. A run of one special token, such as an image's placeholders, is shown once with a count."""
    text = str(tokenizer.decode(ids, skip_special_tokens=False))
    return re.sub(r"(<[^<>]+>)\1{3,}", lambda run: f"{run[1]}[{len(run[0]) // len(run[1])} times]", text)


def _shortened(text: str) -> str:
    half = SHOWN_CHARACTERS // 2
    return printable(text if len(text) <= SHOWN_CHARACTERS else f"{text[:half]}\n[…]\n{text[-half:]}")
