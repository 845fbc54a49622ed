"""A family's encoder, from transformers' modules, where the backend wants it."""

from collections.abc import Sequence

import torch
from torch import nn
from transformers.initialization import no_init_weights

from pipeline.backends.protocol import Activations, Backend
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
            backend.speed_up(self._modules)
            self._device, self._dtype = backend.place(self._modules)

    def encode(self, calls: Sequence[Inputs]) -> Activations:
        """One call at a time, so that an item's bits do not depend on what else there is to encode."""
        with self._backend.active(), torch.inference_mode():
            parts = []
            for call in calls:
                tensors = {name: torch.tensor(array, device=self._device) for name, array in call.items()}
                cast = {name: x.to(self._dtype) if x.is_floating_point() else x for name, x in tensors.items()}
                parts.append(self._family.encode(self._modules, cast))
            return self._backend.rows(torch.cat(parts))
