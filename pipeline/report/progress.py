"""Shows a job's progress: a live bar on a terminal, and otherwise a plain line every few seconds."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from pipeline.core import machine
from pipeline.report.metrics import Metrics

BAR_SECONDS = 0.5
LINE_SECONDS = 10.0


def describe(metrics: Metrics, total_rows: int) -> str:
    if metrics.ready_at is None:
        done, total = map(machine.format_bytes, _progress(metrics, total_rows))
        return f"loading the model, {done} of {total}" if metrics.loading else "loading the model"
    elapsed = max(time.perf_counter() - metrics.ready_at, 1e-6)
    totals = metrics.totals()
    rate = (totals["prefill_tokens"] + totals["chosen_tokens"]) / elapsed
    rows, new_rows = totals["rows"], totals["rows"] - totals["rows_resumed"]
    parts = [f"{rows:,}/{total_rows:,} rows", f"{rate:,.0f} tokens/s"]
    if totals["input_tokens"]:
        parts.append(f"{totals['cached_tokens'] / totals['input_tokens']:.0%} reused")
    if new_rows > 0:
        parts.append(f"{timedelta(seconds=round(elapsed * (total_rows - rows) / new_rows))} left")
    if totals["rows_failed"]:
        parts.append(f"{totals['rows_failed']:,} failed")
    return ", ".join(parts)


def _progress(metrics: Metrics, total_rows: int) -> tuple[int, int]:
    """How much is done, and of how much: bytes while the weights load, and then rows."""
    if metrics.ready_at is None and metrics.loading:
        return sum(weights.done for weights in metrics.loading), sum(weights.total for weights in metrics.loading)
    return metrics.counts["rows"], total_rows


@contextmanager
def showing_progress(console: Console, metrics: Metrics, total_rows: int) -> Iterator[None]:
    live = console.is_terminal and not console.is_dumb_terminal
    bar = Progress(BarColumn(20), TextColumn("{task.description}"), console=console, transient=True, auto_refresh=False)
    task = bar.add_task(describe(metrics, total_rows), total=total_rows)
    finished = threading.Event()

    def keep_showing() -> None:
        while not finished.wait(BAR_SECONDS if live else LINE_SECONDS):
            line = describe(metrics, total_rows)
            if live:
                done, total = _progress(metrics, total_rows)
                bar.update(task, completed=done, total=total, description=line, refresh=True)
            else:
                console.print(line)

    thread = threading.Thread(target=keep_showing, name="progress", daemon=True)
    with bar if live else nullcontext():
        thread.start()
        try:
            yield
        finally:
            finished.set()
            thread.join()
