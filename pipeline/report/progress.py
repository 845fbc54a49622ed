"""Shows a job's progress: a live bar on a terminal or in a notebook, and otherwise a plain line every few seconds."""

import importlib
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from pipeline.core import machine
from pipeline.report.metrics import Metrics

BAR_SECONDS = 0.5
LINE_SECONDS = 10.0

Show = Callable[[str, int, int], object]  # takes a description, how much is done, and of how much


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
    if console.quiet:
        yield
        return
    is_live = console.is_jupyter or (console.is_terminal and not console.is_dumb_terminal)
    display = _notebook_bar if console.is_jupyter else _terminal_bar if is_live else _lines
    finished = threading.Event()

    def keep_showing(show: Show) -> None:
        while not finished.wait(BAR_SECONDS if is_live else LINE_SECONDS):
            show(describe(metrics, total_rows), *_progress(metrics, total_rows))

    with display(console, describe(metrics, total_rows)) as show:
        thread = threading.Thread(target=keep_showing, args=(show,), name="progress", daemon=True)
        thread.start()
        try:
            yield
        finally:
            finished.set()
            thread.join()


@contextmanager
def _lines(console: Console, first: str) -> Iterator[Show]:
    yield lambda line, done, total: console.print(line)


@contextmanager
def _terminal_bar(console: Console, first: str) -> Iterator[Show]:
    columns = BarColumn(20), TextColumn("{task.description}")
    # What the calling program prints must not move to stderr with the bar.
    bar = Progress(*columns, console=console, transient=True, auto_refresh=False, redirect_stdout=not console.stderr)
    task = bar.add_task(first)
    with bar:
        yield lambda line, done, total: bar.update(task, completed=done, total=total, description=line, refresh=True)


@contextmanager
def _notebook_bar(console: Console, first: str) -> Iterator[Show]:
    """One output that is updated in place. Rich's own bar would need ipywidgets."""
    output = importlib.import_module("IPython.display").DisplayHandle()

    def bar(line: str, done: int, total: int) -> dict[str, str]:
        return {"text/plain": line, "text/html": f'<progress value="{done}" max="{total}"></progress> {line}'}

    output.display(bar(first, 0, 1), raw=True)
    try:
        yield lambda line, done, total: output.update(bar(line, done, total), raw=True)
    finally:
        output.update({"text/plain": "", "text/html": ""}, raw=True)
