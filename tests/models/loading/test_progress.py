"""What a job shows while its weights load."""

import io
import threading

import pytest
from rich.console import Console

from pipeline.core import machine
from pipeline.core.options import ModelOptions
from pipeline.models.loading.checkpoint import Checkpoint
from pipeline.report import progress
from pipeline.report.metrics import Metrics


class Screen(io.StringIO):
    def __init__(self, awaited):
        super().__init__()
        self._awaited, self.has_shown = awaited, threading.Event()

    def write(self, text):
        if self._awaited in text:
            self.has_shown.set()
        return super().write(text)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_the_bytes_read_are_shown(tiny, monkeypatch, is_terminal):
    monkeypatch.setattr(progress, "BAR_SECONDS", 0.001)
    monkeypatch.setattr(progress, "LINE_SECONDS", 0.001)
    monkeypatch.setenv("TERM", "xterm")
    weights, metrics = Checkpoint(ModelOptions(str(tiny))).weights, Metrics(0.0)
    total = sum(tensor.nbytes for tensor in weights.tensors.values())
    weights.read("model.norm.weight")  # by an earlier job
    metrics.loading = [weights.restart_progress()]
    head, _ = (weights.read("lm_head.weight") for _ in range(2))
    screen = Screen(f"loading the model, {machine.format_bytes(head.nbytes)} of {machine.format_bytes(total)}")
    with progress.showing_progress(Console(file=screen, force_terminal=is_terminal), metrics, 5):
        assert screen.has_shown.wait(60)
    assert metrics.loading[0].done == head.nbytes


def test_a_job_follows_its_weights_to_the_end(run, monkeypatch):
    seen, mark_ready = [], Metrics.mark_ready

    def record(metrics, *arguments):
        seen.extend(metrics.loading)
        mark_ready(metrics, *arguments)

    monkeypatch.setattr(Metrics, "mark_ready", record)
    run([{"text": "a"}])
    (weights,) = seen
    assert weights.done == weights.total > 0
