from collections.abc import Callable, Sequence
from typing import Any, Protocol

from numpy.typing import NDArray

Array = Any  # on the device. Both libraries spell arithmetic, indexing, `reshape`, `sum`, `cumsum` and `all` alike.


class Arrays(Protocol):
    """The operations that torch and MLX spell differently. Those without an axis work along the last."""

    def upload(self, values: NDArray[Any]) -> Array:
        """Never waits for the device."""

    def download(self, arrays: Sequence[Array]) -> Callable[[], list[NDArray[Any]]]:
        """Returns at once, with a function that waits for the values."""

    def cast(self, x: Array, dtype: str) -> Array: ...

    def arange(self, count: int) -> Array: ...

    def concatenate(self, parts: Sequence[Array], axis: int) -> Array: ...

    def where(self, condition: Array, yes: Array, no: Array) -> Array: ...

    def exp(self, x: Array) -> Array: ...

    def silu(self, x: Array) -> Array: ...

    def rms_norm(self, x: Array, weight: Array, epsilon: float) -> Array: ...

    def layer_norm(self, x: Array, weight: Array, epsilon: float, bias: Array) -> Array: ...

    def max(self, x: Array) -> Array:
        """Keeps the axis, as do `argmax` and `logsumexp`."""

    def argmax(self, x: Array) -> Array:
        """A tie goes to the lower index."""

    def logsumexp(self, x: Array) -> Array: ...

    def argsort(self, x: Array) -> Array:
        """Largest first, and a tie goes to the lower index."""

    def top(self, x: Array, count: int) -> Array:
        """The indexes of the largest values, largest first."""

    def take(self, x: Array, indexes: Array) -> Array: ...

    def after(self, x: Array, earlier: Sequence[Array]) -> Array:
        """`x`, for work that must not start until `earlier` is done and what made it is freed."""

    def put(self, x: Array, indexes: Array, values: Array) -> Array:
        """Leaves `x` as it was."""
