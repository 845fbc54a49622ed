"""Stand-ins for a GPU, on which the host's share of the work can be timed with none at hand."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch

from pipeline.backends.device.trials import Trial
from pipeline.backends.torch.graphs import runner
from pipeline.backends.torch.peak import peak_flops
from pipeline.backends.torch.trials import Trials
from pipeline.core.step import FillRows, KvRows, PendingOutputs, Step, TokenOutput

LAYERS, KV_ROW_BYTES, VOCABULARY = 36, 2 * 8 * 128 * 2, 151_936  # Qwen3-8B's
FLOPS_PER_TOKEN = 2 * LAYERS * 4096 * (2 * 4096 + 2 * 1024 + 3 * 12288)
PCIE_BYTES_PER_SECOND = 25e9


class Gpu(NamedTuple):
    capability: tuple[int, int]
    processors: int
    tokens_per_second: int  # 55% of the maker's peak in bfloat16, at two operations for each of Qwen3-8B's weights


GPUS = {"H100": Gpu((9, 0), 132, 33_000), "L4": Gpu((8, 9), 58, 4_000)}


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
        "triton_attention.PROCESSORS_OF_A_CPU": GPUS["H100"].processors,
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
    architecture = SimpleNamespace(flops_per_token=FLOPS_PER_TOKEN)

    def __init__(self, gpu: Gpu) -> None:
        peak = peak_flops(gpu.capability, gpu.processors, "bfloat16")
        self.backend = SimpleNamespace(has_own_memory=True, peak_flops=peak)
        self.tokens_read = 0
        self._rate, self._busy_until, self._bus_busy_until = gpu.tokens_per_second, 0.0, 0.0
        self._rows = np.ones((LAYERS, 2**10, KV_ROW_BYTES), np.uint8)  # as pinned memory, it is used again and again
        self._staged = np.ones((2**13, KV_ROW_BYTES), np.uint8)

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

    def stage_kv(self, shape: tuple[int, int], fill: FillRows) -> None:
        fill(rows := self._staged[: shape[0]])
        time.sleep(rows.nbytes / PCIE_BYTES_PER_SECOND)

    def close(self) -> None:
        pass


def _at(moment: float, result: Any) -> Callable[[], Any]:
    def wait() -> Any:
        time.sleep(max(moment - time.perf_counter(), 0))
        return result

    return wait
