"""A thin layer over torch and MLX, so that one implementation serves both."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from numpy.typing import NDArray
from torch import Tensor

Array = Any  # on the device. Both libraries spell arithmetic, indexing, `reshape` and most reductions alike


class Arrays(Protocol):
    """The operations that torch and MLX spell differently. Those without an axis work along the last."""

    def from_torch(self, tensor: Tensor, dtype: str, /) -> Array: ...
    def to_torch(self, x: Array, /) -> Tensor: ...
    def cast(self, x: Array, dtype: str) -> Array: ...
    def arange(self, count: int) -> Array: ...
    def concatenate(self, parts: list[Array], axis: int, /) -> Array: ...
    def broadcast_to(self, x: Array, shape: tuple[int, ...], /) -> Array: ...
    def where(self, condition: Array, yes: Array, no: Array, /) -> Array: ...
    def take(self, x: Array, indexes: Array) -> Array: ...
    def exp(self, x: Array, /) -> Array: ...
    def tanh(self, x: Array, /) -> Array: ...
    def sigmoid(self, x: Array, /) -> Array: ...
    def clip(self, x: Array, low: float | None, high: float, /) -> Array: ...
    def silu(self, x: Array, /) -> Array: ...
    def gelu(self, x: Array, /) -> Array: ...
    def rms_norm(self, x: Array, weight: Array, epsilon: float, /) -> Array: ...
    def layer_norm(self, x: Array, weight: Array, bias: Array, epsilon: float, /) -> Array: ...

    def upload(self, values: NDArray[Any]) -> Array:
        """Copy to the device, without waiting for it."""

    def launch(self, arrays: Sequence[Array]) -> None:
        """Have a lazy library start to compute them, without waiting for it."""

    def download(self, arrays: Sequence[Array]) -> Callable[[], list[NDArray[Any]]]:
        """Start to copy to the host, and return a function that waits for the values."""

    def max(self, x: Array) -> Array:
        """The largest value. It keeps the axis, as `argmax` does."""

    def argmax(self, x: Array) -> Array:
        """The index of the largest value. A tie goes to the lower index."""

    def argsort(self, x: Array) -> Array:
        """The indexes in descending order of value. A tie goes to the lower index."""

    def top(self, x: Array, count: int) -> Array:
        """The indexes of the `count` largest values, largest first."""

    def put(self, x: Array, indexes: Array, values: Array) -> Array:
        """A copy of `x`, with `values` at `indexes`."""

    def attend(self, queries: Array, keys: Array, values: Array, mask: Array, scale: float) -> Array:
        """Attention over [blocks, heads, tokens, size], with `mask` added to the scores. KV heads may be fewer."""

    def fused(self, function: Callable[..., Array], /, *arguments: Any) -> Array:
        """The result of an elementwise function, which the library may make one kernel. It must capture no array."""

    def after(self, x: Array, earlier: Sequence[Array]) -> Array:
        """`x`, but a lazy library starts no work on it until `earlier` is computed. This bounds the peak memory."""
