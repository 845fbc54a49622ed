"""The capture itself, which is all of CUDA graphs that needs a GPU."""

import gc
from collections.abc import Callable

import torch

Work = Callable[[], None]
Capture = Callable[[Work], Work]  # records what some work launches, without running it. The result launches it again


def capture_on(device: torch.device) -> Capture | None:
    return CudaCapture(device) if device.type == "cuda" else None


class CudaCapture:
    """Its graphs never run at once, so they share one memory pool."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._first: torch.cuda.CUDAGraph | None = None  # a pool lives only as long as one of its graphs

    def __call__(self, work: Work) -> Work:
        """Not `torch.cuda.graph`, which waits for the step that is running and empties the allocator's cache."""
        graph, collects = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # freeing an old graph would spoil the capture
        try:
            with torch.cuda.stream(self._stream):
                # Tensors that it makes for torch's random generator must stay writable for the program's own graphs.
                with torch.inference_mode(False):
                    # Other threads may go on copying the cache's tiers.
                    graph.capture_begin(self._first.pool() if self._first else None, capture_error_mode="thread_local")
                try:
                    work()
                finally:
                    graph.capture_end()
        finally:
            if collects:
                gc.enable()
        self._first = self._first or graph
        return graph.replay
