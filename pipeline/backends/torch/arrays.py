"""`Arrays` in torch."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

# Not cuDNN's, which builds a plan for each new shape, and every step has one.
ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class EagerStep(Exception):
    """A step that was being prepared for a CUDA graph cannot be one. Its message says why."""


class UploadTarget(Protocol):
    def add(self, values: NDArray[Any], ragged: bool) -> Tensor: ...


class _Redirection(threading.local):  # other threads upload cached KV while a step is prepared
    target: UploadTarget | None = None


class TorchArrays:
    """`Arrays` in torch. It also records what keeps a step from being a CUDA graph; see docs/cuda.md."""

    broadcast_to, exp = staticmethod(torch.broadcast_to), staticmethod(torch.exp)
    tanh, sigmoid = staticmethod(torch.tanh), staticmethod(torch.sigmoid)
    silu, gelu = staticmethod(torch.nn.functional.silu), staticmethod(torch.nn.functional.gelu)

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.graph_obstacle = ""
        self._redirection = _Redirection()

    def model_is_eager(self, reason: str) -> None:
        """While the model loads: no step of it can be captured. `reason` tells the user why, after "since"."""
        self.graph_obstacle = self.graph_obstacle or reason

    def step_is_eager(self, reason: str) -> None:
        """While a step is prepared: it cannot be captured. If it was meant to be, it is prepared again, unpadded."""
        if self._redirection.target:
            raise EagerStep(reason)

    @contextmanager
    def uploading_to(self, target: UploadTarget) -> Iterator[None]:
        self._redirection.target = target
        try:
            yield
        finally:
            self._redirection.target = None

    def upload_ragged(self, values: NDArray[Any]) -> Tensor:
        """Upload a flat array whose length varies between steps of equal rows. The result may be longer than it."""
        target = self._redirection.target
        return target.add(values, ragged=True) if target else self.upload(values)

    def upload(self, values: NDArray[Any]) -> Tensor:
        if target := self._redirection.target:
            return target.add(values, ragged=False)
        return self._pinned(values).to(self.device, non_blocking=True)

    def upload_into(self, target: Tensor, values: NDArray[Any]) -> None:
        """`values` may be changed as soon as this returns."""
        target.copy_(self._pinned(values), non_blocking=True)

    def _pinned(self, values: NDArray[Any]) -> Tensor:
        """Only a copy from pinned memory is queued. Any other waits for the device."""
        host = torch.from_numpy(values)
        return host.pin_memory() if self.device.type == "cuda" else host

    def launch(self, arrays: Sequence[Tensor]) -> None:
        pass

    def download(self, arrays: Sequence[Tensor]) -> Callable[[], list[NDArray[Any]]]:
        copies = [array.to("cpu", non_blocking=True, copy=True) for array in arrays]
        copied = torch.get_device_module(self.device).Event()
        copied.record()

        def wait() -> list[NDArray[Any]]:
            copied.synchronize()
            return [copy.numpy() for copy in copies]

        return wait

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return x.to(getattr(torch, dtype))

    from_torch = cast

    def to_torch(self, x: Tensor) -> Tensor:
        return x

    def arange(self, count: int) -> Tensor:
        return torch.arange(count, device=self.device)

    def concatenate(self, parts: list[Tensor], axis: int) -> Tensor:
        return torch.cat(parts, axis) if len(parts) > 1 else parts[0]

    def where(self, condition: Tensor, yes: Tensor, no: Tensor) -> Tensor:
        return torch.where(condition, yes, no)

    def clip(self, x: Tensor, low: float | None, high: float) -> Tensor:
        return x.clip(low, high)

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return torch.nn.functional.rms_norm(x, list(weight.shape), weight, epsilon)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
        return torch.nn.functional.layer_norm(x, weight.shape, weight, bias, epsilon)

    def max(self, x: Tensor) -> Tensor:
        return x.amax(-1, keepdim=True)

    def argmax(self, x: Tensor) -> Tensor:
        return x.argmax(-1, keepdim=True)

    def argsort(self, x: Tensor) -> Tensor:
        return x.argsort(dim=-1, descending=True, stable=True)

    def top(self, x: Tensor, count: int) -> Tensor:
        return x.topk(count).indices

    def take(self, x: Tensor, indexes: Tensor) -> Tensor:
        return x.gather(-1, indexes)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float) -> Tensor:
        if (group := queries.shape[1] // keys.shape[1]) > 1:  # the kernel that takes a mask has no grouped heads
            keys, values = keys.repeat_interleave(group, 1), values.repeat_interleave(group, 1)
        with sdpa_kernel(ATTENTION_KERNELS):
            return torch.nn.functional.scaled_dot_product_attention(queries, keys, values, mask, scale=scale)

    def fused(self, function: Callable[..., Tensor], *arguments: Any) -> Tensor:
        return function(*arguments)

    def after(self, x: Tensor, earlier: Sequence[Tensor]) -> Tensor:
        return x

    def put(self, x: Tensor, indexes: Tensor, values: Tensor) -> Tensor:
        return x.scatter(-1, indexes, values)
