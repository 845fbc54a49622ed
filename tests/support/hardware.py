"""Every way to run a model. Those on a real GPU carry its marker, and fail where it is absent."""

from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from unittest.mock import patch

import pytest
import torch

from pipeline.backends.torch.arrays import TorchArrays
from pipeline.backends.torch.detect import choose_attention
from pipeline.backends.torch.flash import FlashAttention
from pipeline.backends.torch.pictures import TorchPictures
from pipeline.backends.torch.sampler import TorchSampler
from pipeline.backends.torch.trials import Trials
from tests.support.engines import merged, open_engine
from tests.support.flash_kernel import flash_kernel_on_cpu
from tests.support.triton_kernels import interpreted

SETTINGS = {
    "cpu": {"backend": "cpu"},
    "mlx": {"backend": "mlx", "device": "cpu"},
    "torch": {"backend": "cuda", "device": "cpu"},
    "torch flash": {"backend": "cuda", "device": "cpu"},
    "torch triton": {"backend": "cuda", "device": "cpu"},
    "metal": {"backend": "metal"},
    "cuda": {"backend": "cuda"},
    "cuda stock": {"backend": "cuda", "attention": "stock"},
}
MLX = ("mlx", "metal")
TORCH = ("torch", "torch flash", "torch triton", "cuda", "cuda stock")
DEVICES = MLX + TORCH
TORCH_DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def _marked(names):
    """Triton's interpreter is slow, so it joins a test of all the backends only in `make test-exhaustive`."""
    markers = {"metal": [pytest.mark.metal], "cuda": [pytest.mark.cuda], "cuda stock": [pytest.mark.cuda]}
    markers["torch triton"] = [pytest.mark.exhaustive] if "mlx" in names else []
    return [pytest.param(name, marks=markers.get(name, [])) for name in names]


EVERYWHERE = _marked(SETTINGS)


def only(*names):
    return pytest.mark.parametrize("hardware", _marked(names), indirect=True)


def slow_on(*names, default=()):
    """Slow on `names`, and not on `default`. A GPU's tests are not marked slow, as `-m slow` would then select them."""
    marked = (pytest.param(*case.values, marks=case.marks or pytest.mark.slow) for case in _marked(names))
    return pytest.mark.parametrize("hardware", [*default, *marked], indirect=True)


@dataclass(frozen=True)
class Hardware:
    name: str

    def groups(self, dtype="float32"):
        return {"hardware": self._settings(dtype), "cache": {"dtype": dtype}}

    def engine(self, path, dtype="float32", **groups):
        # A GPU's whole memory would go to the first engine of a test.
        return open_engine(path, **merged(self.groups(dtype), {"hardware": {"memory_share": 0.1}}, groups))

    def overrides(self, dtype="float32"):
        settings = dict(self._settings(dtype), memory_share=0.1)
        group = f"+hardware={settings.pop('backend')}"
        return [group, f"cache.dtype={dtype}", *(f"hardware.{key}={value}" for key, value in settings.items())]

    def _settings(self, dtype):
        if (self.name, dtype) == ("torch triton", "bfloat16"):
            pytest.skip("Triton's interpreter has no bfloat16")
        return SETTINGS[self.name] | {"dtype": dtype}


def _never_in_tritons_place(arrays, trials, generation, dtype, layers, wanted):
    assert wanted != "auto" or not layers, "Triton's attention was dropped"
    return choose_attention(arrays, trials, generation, dtype, layers, wanted)


@contextmanager
def using(name):
    with ExitStack() as stack:
        choice = "pipeline.backends.torch.detect.choose_attention"
        if name == "torch flash":
            stack.enter_context(flash_kernel_on_cpu())
            stack.enter_context(patch(choice, lambda arrays, *_: FlashAttention(arrays, "flash2")))
        if name == "torch triton":
            stack.enter_context(interpreted())
            stack.enter_context(patch.object(TorchSampler, "_agrees", lambda *_: True))  # a second for each engine
            stack.enter_context(patch(choice, _never_in_tritons_place))
        yield Hardware(name)


def pictures_on(name):
    """The torch backend's resizing of pictures, without a model."""
    device = torch.device(name)
    return TorchPictures(TorchArrays(device), Trials(device), nullcontext)
