"""The small layers after pooling. They take one row at a time on the host, so its bits never depend on its batch."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pipeline.core.step import Pooling
from pipeline.errors import Refusal

Vector = NDArray[np.float32]
Layer = Callable[[Any], Vector]
ReadTensor = Callable[[str, tuple[int, ...]], Vector]  # by name and shape. Raises `Refusal`

_erf = np.vectorize(math.erf, otypes=[np.float32])


def sigmoid(x: Vector) -> Vector:
    return np.asarray(np.exp(-np.logaddexp(0, -x)))


ACTIVATIONS: Mapping[str, Layer] = {
    "identity": lambda x: x,
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
    "sigmoid": sigmoid,
    "silu": lambda x: x * sigmoid(x),
}


class Head(NamedTuple):
    """The poolings, whose results are joined end to end, and the layers that make `size` numbers of those."""

    poolings: tuple[Pooling, ...]
    layers: tuple[Layer, ...]
    size: int

    def __call__(self, pooled: Sequence[Any]) -> Any:
        """A vector. With no layer it is the engine's own, and is not rounded to float32 here."""
        x = pooled[0] if len(pooled) == 1 else np.concatenate(pooled)
        for layer in self.layers:
            x = layer(x)
        return x


def dense(read: ReadTensor, module: str, outputs: int, inputs: int, bias: bool, activation: str = "identity") -> Layer:
    if activation not in ACTIVATIONS:
        raise Refusal(f"The model's head has the activation {activation}, which Prefold does not run.")
    weight, activate = read(f"{module}.weight", (outputs, inputs)), ACTIVATIONS[activation]
    offset = read(f"{module}.bias", (outputs,)) if bias else 0
    # BLAS would divide each sum by its number of threads, and those would spin against the model's.
    return lambda x: activate(np.einsum("oi,i->o", weight, np.asarray(x, np.float32)) + offset)


def layer_norm(read: ReadTensor, module: str, size: int, bias: bool, epsilon: float) -> Layer:
    weight, offset = read(f"{module}.weight", (size,)), read(f"{module}.bias", (size,)) if bias else 0

    def apply(x: ArrayLike) -> Vector:
        wide = np.asarray(x, np.float64)
        return np.asarray((wide - wide.mean()) / np.sqrt(wide.var() + epsilon) * weight + offset, np.float32)

    return apply


def normalized(state: ArrayLike) -> Vector:
    vector = np.asarray(state, np.float64)
    return np.asarray(vector / (math.sqrt(vector.dot(vector)) or 1), "<f4")
