"""Start-up trials of the torch backend, whose plain path is stock PyTorch."""

import os
from collections.abc import Sequence

import torch
from torch import Tensor

from pipeline.backends.device.trials import DISAGREES, DeviceTrials, Trial
from pipeline.errors import Refusal, first_line

# Shares of the largest result. That of float32 is too small for TF32 to pass.
TOLERANCES = {torch.float32: 5e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
AMPERE = 8  # its major compute capability. Earlier GPUs have no bfloat16, and Triton uses no tensor cores on them


class Trials(DeviceTrials):
    """The torch backend's trials, which run while the model loads and never inside a step."""

    def __init__(self, device: torch.device, triton: bool = True) -> None:
        super().__init__()
        self.tries_triton = triton and (device.type == "cuda" or os.environ.get("TRITON_INTERPRET") == "1")
        self._device = device

    def _run(self, name: str, trial: Trial) -> str:
        if (fault := _fault(trial)) and not _still_works(self._device):
            raise Refusal(
                f"The trial of {name} failed, and this process can no longer use the GPU: {fault}. "
                "Start again with hardware.triton=false, and if that fails too, add hardware.attention=stock."
            )
        return fault


def _fault(trial: Trial) -> str:
    try:
        with torch.inference_mode():
            return "" if trial() else DISAGREES
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a missing package, no C compiler, a GPU that it does not know
        return first_line(error).rstrip(".")


def _still_works(device: torch.device) -> bool:
    """After an error such as an illegal address, CUDA fails every later call, so no slower path can take over."""
    try:
        return bool(torch.ones(1, device=device))
    except RuntimeError:
        return False


def noise(shape: Sequence[int], device: torch.device, dtype: torch.dtype) -> Tensor:
    """A trial's input, which is the same in every run."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device, dtype)


def agree(found: Tensor, expected: Tensor, dtype: torch.dtype | None = None) -> bool:
    """Equal but for the rounding of `dtype`, which is that of `found` unless it is given. NaN agrees with nothing."""
    bound = TOLERANCES[dtype or found.dtype] * expected.abs().max().float()
    return found.shape == expected.shape and bool((found.float() - expected.float()).abs().max() <= bound)
