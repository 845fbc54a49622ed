"""Runs a family's media encoder, which is made of transformers' modules, on a backend's device."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from pipeline.backends.protocols import Activations, Backend
from pipeline.errors import RowError, first_line
from pipeline.models.architecture import Architecture
from pipeline.models.families.media import MediaFamily
from pipeline.models.loading.weights import Weights
from pipeline.models.preprocessor import Calls


class Encoder:
    def __init__(self, family: MediaFamily, architecture: Architecture, weights: Weights, backend: Backend) -> None:
        self._family = family
        self._backend, self._hidden_size = backend, architecture.hidden_size
        self._modules = family.load(weights, architecture).eval().requires_grad_(False)
        with backend.active():
            self._device, self._dtype = backend.weights.place(self._modules, family.pre_norm_layers(self._modules))
        family.check(self.encode)

    def encode(self, calls: Calls) -> Activations:
        """An item's embeddings. Calls are never batched, so that its bits do not depend on the other items."""
        try:
            rows = self._run(calls)
        except (RuntimeError, ValueError, IndexError) as error:  # most often, its config and its processor's disagree
            raise RowError(f"the model's encoder fails: {first_line(error)}") from None
        if rows.shape[1] % self._hidden_size:
            raise RowError(
                f"the model's encoder gives {rows.shape[1]} columns, and its decoder has {self._hidden_size}"
            )
        return rows

    def _run(self, calls: Calls) -> Activations:
        with self._backend.active(), torch.inference_mode():
            inputs = ({name: self._placed(value) for name, value in call.items()} for call in calls)
            parts = [self._family.encode(self._modules, arguments) for arguments in inputs]
            return self._backend.ops.from_torch(torch.cat(parts))

    def _placed(self, value: NDArray[Any] | Tensor) -> Tensor:
        """Put an input on the encoder's device, in its dtype. Tensors are there already, and arrays are on the host."""
        tensor = value if isinstance(value, Tensor) else torch.tensor(value, device=self._device)
        return tensor.to(self._dtype) if tensor.is_floating_point() else tensor
