"""The capture itself, which is all of CUDA graphs that needs a GPU."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

Work = Callable[[], None]
Capture = Callable[[Work], Work]  # records what some work launches, without running it. The result launches it again

_capturing = threading.Lock()


def capture_on(device: torch.device) -> Capture | None:
    return CudaCapture(device) if device.type == "cuda" else None


class CudaCapture:
    """Captures CUDA graphs. They never run at the same time, so they share one memory pool."""

    def __init__(self, device: torch.device) -> None:
        # torch hands out 32 streams of each priority in turn, so one of the default could also be a cache tier's.
        self._stream = torch.cuda.Stream(device, priority=-1)
        self._first: torch.cuda.CUDAGraph | None = None  # a pool lives only as long as one of its graphs

    def __call__(self, work: Work) -> Work:
        """Capture the work. `torch.cuda.graph` would wait for the running step, and empty the allocator's cache."""
        graph = torch.cuda.CUDAGraph()
        with _undisturbed(), torch.cuda.stream(self._stream):
            # Tensors that it makes for torch's random generator must stay writable for the program's own graphs.
            with torch.inference_mode(False):
                # Other threads may go on copying the cache's tiers.
                graph.capture_begin(self._first.pool() if self._first else None, capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        self._first = self._first or graph
        return graph.replay


@contextmanager
def _undisturbed() -> Iterator[None]:
    """torch allows a process one capture at a time, and each of a job's models has a thread of its own."""
    with _capturing:
        collects = gc.isenabled()
        gc.disable()  # freeing an old graph would spoil the capture
        try:
            yield
        finally:
            if collects:
                gc.enable()
