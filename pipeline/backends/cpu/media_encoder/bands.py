"""Shares a torch operation on rows among threads, with the bits that it has on one."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

BAND_NUMBERS = 2**17  # so that a band and its temporaries stay in the processor's cache
# torch may round the numbers after its last whole vectors differently. With this many rows, a band has none.
ROW_MULTIPLE = 64


class Bands:
    """Runs an operation over bands of rows, on our threads.

    With torch's own threads the bits would depend on their number, and they would spin against ours afterwards.
    """

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._helpers = ThreadPoolExecutor(threads, "encoder", torch.set_num_threads, (1,))

    def map(self, function: Callable[[Tensor], Tensor], rows: Tensor, out: Tensor) -> None:
        """`out` may be `rows`."""
        height = max(BAND_NUMBERS // rows.shape[1] // ROW_MULTIPLE, 1) * ROW_MULTIPLE
        starts = range(0, len(rows), height)
        unclaimed = iter(starts)

        def work() -> None:
            with torch.inference_mode():
                for start in unclaimed:
                    out[start : start + height] = function(rows[start : start + height])

        helping = [self._helpers.submit(work) for _ in range(min(self._threads, len(starts)) - 1)]
        work()
        for helper in helping:
            helper.result()
