"""Start-up trials: a fast path is used only if it runs here, and gives stock PyTorch's answer on the model's shapes."""

import logging
import os
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pipeline.errors import Refusal, first_line

# Shares of the largest result. That of float32 is too small for TF32 to pass.
TOLERANCES = {torch.float32: 5e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
AMPERE = 8  # its major compute capability. Earlier GPUs have no bfloat16, and Triton uses no tensor cores on them
DISAGREES = "its answers differ from stock PyTorch's"
log = logging.getLogger("prefold")

Trial = Callable[[], bool]  # imports and runs the fast path, and says whether it agreed


class Outcome(NamedTuple):
    name: str
    shape: Hashable
    fault: str  # empty if it passed


class Trials:
    """Those of one backend. Each runs once, while the model loads, and never inside a step."""

    def __init__(self, device: torch.device, triton: bool = True) -> None:
        self.tries_triton = triton and (device.type == "cuda" or os.environ.get("TRITON_INTERPRET") == "1")
        self._device = device
        self._faults: dict[tuple[str, Hashable], str] = {}
        self._warned: set[str] = set()

    @property
    def outcomes(self) -> list[Outcome]:
        return [Outcome(name, shape, fault) for (name, shape), fault in self._faults.items()]

    @property
    def dropped(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.fault]

    def passes(self, name: str, shape: Hashable, trial: Trial) -> bool:
        """Whether `name`, as in "Triton's RMS norm", may serve this shape. If not, it is dropped."""
        if fault := self.fault(name, shape, trial):
            self.drop(name, shape, fault)
        return not fault

    def drop(self, name: str, shape: Hashable, fault: str) -> None:
        """Record a fault, which may have come after the trial. Each new one gives one warning."""
        self._faults[name, shape] = fault
        # A fault of Triton itself, such as its absence, is the same for every kernel.
        if (cause := name if fault == DISAGREES else fault) not in self._warned:
            self._warned.add(cause)
            log.warning(f"Warning: {name} cannot run: {fault}. A slower path takes its place.")

    def fault(self, name: str, shape: Hashable, trial: Trial) -> str:
        """Why it may not, or an empty string. This gives no warning."""
        if (name, shape) not in self._faults:
            if (fault := _fault(trial)) and not _still_works(self._device):
                raise Refusal(
                    f"The trial of {name} failed, and this process can no longer use the GPU: {fault}. "
                    "Start again with hardware.triton=false."
                )
            self._faults[name, shape] = fault
        return self._faults[name, shape]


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
