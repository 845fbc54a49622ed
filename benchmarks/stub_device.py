"""Stand-ins for a GPU, on which the host's share of the work can be timed with none at hand."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from pipeline.backends.torch.graphs import runner
from pipeline.backends.torch.trials import Trial, Trials
from pipeline.core.step import KvRows, PendingOutputs, Step, TokenOutput

LAYERS, KV_ROW_BYTES, VOCABULARY = 36, 2 * 8 * 128 * 2, 151_936  # Qwen3-8B's
PROCESSORS = 132  # an H100's
PCIE_BYTES_PER_SECOND = 25e9


def likely_tokens(shape: int | tuple[int, int], seed: int) -> Any:
    """With about the frequencies of a text's. None is among the first hundred, where the end tokens are."""
    return np.exp(np.random.default_rng(seed).uniform(np.log(100), np.log(VOCABULARY), shape)).astype(np.int32)


@contextmanager
def idle_kernels() -> Iterator[None]:
    """The torch backend on a CPU runs its host code for CUDA, but its kernels, products and graphs do nothing."""
    from triton.runtime import JITFunction

    from pipeline.backends.torch.kernels.sampling import TritonSampling

    tokens, sample = torch.from_numpy(likely_tokens(2**20, 0)), TritonSampling.sample
    starts = iter(range(0, 2**62, 1031))

    def sample_likely(*arguments: Any) -> dict[str, torch.Tensor]:
        results, start = (columns := sample(*arguments))["tokens"], next(starts) % 2**19
        results.fill_(1)[:, 0] = tokens[start : start + len(results)]  # the ones say that the logits were finite
        return columns

    class Passing(Trials):
        def __init__(self, *arguments: Any) -> None:
            super().__init__(*arguments)
            self.tries_triton = True

        def fault(self, name: str, shape: object, trial: Trial) -> str:
            if name == runner.NAME:  # it also makes the graphs' buffers
                trial()
            return ""

    stubs = {
        "backend.Trials": Passing,
        "backend.capture_on": lambda _: lambda work: lambda: None,
        "triton_attention.PROCESSORS_OF_A_CPU": PROCESSORS,
        "operations.FusedOperations.linear": lambda _, x, matrix, *__, **___: x.new_empty(len(x), matrix.outputs),
        "kernels.sampling.TritonSampling.sample": sample_likely,
    }
    with ExitStack() as stack:
        stack.enter_context(patch.object(JITFunction, "run", lambda *_, **__: None))
        for name, stub in stubs.items():
            stack.enter_context(patch(f"pipeline.backends.torch.{name}", stub))
        yield


class SimulatedGpu:
    """A model with Qwen3-8B's KV, whose steps and transfers take time and no processor. The host's copies are real."""

    row_bytes, state_bytes = [KV_ROW_BYTES] * LAYERS, ()
    backend = SimpleNamespace(has_own_memory=True)

    def __init__(self, tokens_per_second: float) -> None:
        self.tokens_read = 0
        self._rate, self._busy_until, self._bus_busy_until = tokens_per_second, 0.0, 0.0
        self._rows = np.ones((LAYERS, 2**10, KV_ROW_BYTES), np.uint8)  # as pinned memory, it is used again and again

    def run(self, step: Step) -> PendingOutputs:
        for layer in range(LAYERS if step.wait_for_layer else 0):
            assert step.wait_for_layer
            step.wait_for_layer(layer)
        self._busy_until = max(self._busy_until, time.perf_counter()) + len(step.tokens) / self._rate
        return _at(self._busy_until, [TokenOutput(100)] * len(step.logits_indexes))

    def read_kv(self, slots: Sequence[int]) -> Callable[[], list[KvRows]]:
        self.tokens_read += len(slots)
        start = max(self._bus_busy_until, self._busy_until, time.perf_counter())
        self._bus_busy_until = start + len(slots) * sum(self.row_bytes) / PCIE_BYTES_PER_SECOND
        return _at(self._bus_busy_until, list(self._rows[:, : len(slots)]))

    def stage_kv(self, rows: KvRows) -> None:
        time.sleep(rows.nbytes / PCIE_BYTES_PER_SECOND)

    def close(self) -> None:
        pass


def _at(moment: float, result: Any) -> Callable[[], Any]:
    def wait() -> Any:
        time.sleep(max(moment - time.perf_counter(), 0))
        return result

    return wait
