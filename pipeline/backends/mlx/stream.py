"""A backend's MLX stream, and the thread that feeds steps to it.

`async_eval` encodes a graph in the thread that calls it, and blocks while more than ten command buffers are in flight.
A real model's step has many more, so the caller would get to the next step only as this one was ending.

Two threads may not evaluate on one stream at once, so every other evaluation goes through this module. And no result
of an operation that has several may be held across a launch, since MLX unlinks those from each other without a lock.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from copy import copy
from functools import cached_property
from typing import Any, cast

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from pipeline.backends import bridge
from pipeline.backends.mlx.trials import Trials

Values = list[NDArray[Any]]
EXACT_FLOAT32 = {"MLX_ENABLE_TF32": 0}  # recent GPUs would otherwise round the inputs of such a product to 10 bits

_entered: ContextVar["StepStream | None"] = ContextVar("stream", default=None)
_spare = defaultdict[str, list[mx.Stream]](list)  # by device. MLX never frees a stream that threads can share


def evaluate(*arrays: Any) -> None:
    """Compute arrays, or trees of them, in this thread and after the steps that have been launched."""
    _wait()
    mx.eval(*arrays)
    mx.synchronize()  # only then has the device let go of the buffers that it read


def values_of(array: mx.array) -> NDArray[Any]:
    evaluate(array)
    return np.array(array)


def to_mlx(tensor: Tensor) -> mx.array:
    _wait()  # the bridge evaluates what it makes
    return cast(mx.array, bridge.to_mlx(tensor))


def to_torch(array: mx.array) -> Tensor:
    _wait()
    return cast(Tensor, bridge.to_torch(array))


def _wait() -> None:
    if stream := _entered.get():
        stream.wait()


class StepStream:
    """Launches never wait for the device. They run in order, and all that follow a failure fail with it."""

    def __init__(self, device: mx.Device, trials: Trials) -> None:
        self._device, self._trials = device, trials
        self._thread: ThreadPoolExecutor | None = None
        self._last: Future[Values] | None = None

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Build this thread's operations on the stream."""
        token = _entered.set(self)
        try:
            with mx.stream(self._stream), mx.config.scoped_update(**EXACT_FLOAT32):
                yield
        finally:
            _entered.reset(token)

    def launch(self, arrays: Sequence[mx.array]) -> None:
        """Start to compute a part of a step."""
        self._submit(arrays, None)

    def finish(self, results: Sequence[mx.array], writes: Sequence[mx.array]) -> Callable[[], Values]:
        """Compute the rest of a step, and return a function that waits for the values of its results."""
        return self._submit([*results, *writes], len(results)).result

    def wait(self) -> None:
        if self._last:
            self._last.result()

    def close(self) -> None:
        """Let the launched steps end. Their own results report a failure."""
        if self._thread:
            self._thread.shutdown()
        self._thread = self._last = None

    @cached_property
    def _stream(self) -> mx.Stream:
        spare = _spare[str(self._device)]
        stream = spare.pop() if spare else mx.new_thread_unsafe_stream(self._device)
        weakref.finalize(self, spare.append, stream)
        return stream

    def _submit(self, arrays: Sequence[mx.array], results: int | None) -> Future[Values]:
        handles = [copy(array) for array in arrays]  # the next step's `pool[slots] = rows` redirects the originals
        if self._trials.passes("MLX's launching from a thread", (), self._thread_agrees):
            self._last = self._launcher().submit(self._run, self._last, handles, results)
        else:
            values, self._last = self._run(None, handles, results), Future()
            self._last.set_result(values)
        return self._last

    def _launcher(self) -> ThreadPoolExecutor:
        self._thread = self._thread or ThreadPoolExecutor(1, "mlx", mx.set_default_stream, (self._stream,))
        return self._thread

    def _run(self, earlier: Future[Values] | None, arrays: list[mx.array], results: int | None) -> Values:
        """The values of the first `results` arrays. With None the step goes on, so nothing is waited for."""
        if earlier:
            earlier.result()
        with mx.config.scoped_update(**EXACT_FLOAT32):
            mx.async_eval(arrays)
        if results is None:
            return []
        mx.synchronize(self._stream)  # or the next step's writes would copy the pools: see `caches`
        return [np.array(array) for array in arrays[:results]]

    def _thread_agrees(self) -> bool:
        numbers = np.arange(64, dtype=np.float32).reshape(8, 8)
        product = mx.array(numbers) @ mx.array(numbers)
        (found,) = self._launcher().submit(self._run, None, [product], 1).result()
        return np.array_equal(found, numbers @ numbers) and np.array_equal(values_of(product + 1), found + 1)
