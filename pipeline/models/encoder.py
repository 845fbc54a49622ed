"""Runs a family's media encoder, which is made of transformers' modules, on a backend's device."""

from collections.abc import Sequence

import torch
from torch import nn
from transformers.initialization import no_init_weights

from pipeline.backends.protocols import Activations, Backend
from pipeline.models.families.media import Inputs, MediaFamily
from pipeline.models.loading.weights import Weights


class Encoder:
    def __init__(self, family: MediaFamily, weights: Weights, backend: Backend) -> None:
        self._family = family
        self._backend = backend
        with no_init_weights():
            self._modules = nn.ModuleDict(family.modules()).eval().requires_grad_(False)
        shapes = {name: tensor.shape for name, tensor in self._modules.state_dict().items()}
        self._modules.load_state_dict({name: weights.get(name, *shape) for name, shape in shapes.items()}, assign=True)
        with backend.active():
            self._device, self._dtype = backend.weights.place(self._modules, is_encoder=True)

    def encode(self, calls: Sequence[Inputs]) -> Activations:
        """An item's embeddings. Calls are never batched, so that its bits do not depend on the other items."""
        with self._backend.active(), torch.inference_mode():
            parts = []
            for call in calls:
                tensors = {name: torch.tensor(array, device=self._device) for name, array in call.items()}
                cast = {name: x.to(self._dtype) if x.is_floating_point() else x for name, x in tensors.items()}
                parts.append(self._family.encode(self._modules, cast))
            return self._backend.ops.from_torch(torch.cat(parts))
