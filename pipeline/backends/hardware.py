"""Detects this machine's GPU. It imports no tensor library for hardware that is plainly absent."""

import ctypes
import platform
import re
import sys
import warnings
from typing import NamedTuple

from pipeline.errors import first_line

INSTALL_MLX = "pip install 'mlx[cpu]'" if sys.platform == "linux" else "pip install mlx"
_TARGET = re.compile(r"(sm|compute)_(\d+)(\d)([af]?)")


class Absence(NamedTuple):
    """Why a kind of hardware cannot be used, and what the user can do about it."""

    cause: str
    fix: str


class Detection(NamedTuple):
    name: str
    reason: str


class _Target(NamedTuple):
    """A GPU that torch was compiled for."""

    kind: str
    major: str
    minor: str
    suffix: str  # "a" is for that GPU alone, and "f" for its generation

    @property
    def capability(self) -> tuple[int, int]:
        return int(self.major), int(self.minor)

    def runs_on(self, capability: tuple[int, int]) -> bool:
        """Machine code runs on the later GPUs of its own generation, and PTX, of kind "compute", on all later ones."""
        if self.suffix == "a":
            return capability == self.capability
        is_portable = self.kind == "compute" and not self.suffix
        return capability >= self.capability and (is_portable or capability[0] == self.capability[0])


def detect(device: str | None) -> Detection:
    """What `hardware=auto` means here."""
    if device:
        return Detection({"cpu": "cpu", "gpu": "metal"}.get(device, "cuda"), f"hardware.device is {device}")
    name, absence = ("metal", missing_metal()) if sys.platform == "darwin" else ("cuda", missing_cuda())
    return Detection("cpu", absence.cause) if absence else Detection(name, "its GPU is here")


def missing_cuda(device: str = "cuda") -> Absence | None:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return Absence("there is no NVIDIA driver", "Install one if there is an NVIDIA GPU")
    import torch

    if not torch.version.cuda:
        return Absence(f"torch {torch.__version__} was built without CUDA", "Install a CUDA build of torch")
    if not torch.cuda.is_available():
        return Absence("torch sees no usable GPU", "Check nvidia-smi and CUDA_VISIBLE_DEVICES")
    if (index := int(device.partition(":")[2] or 0)) >= (count := torch.cuda.device_count()):
        return Absence(f"there is no {device}", f"Set hardware.device to at most cuda:{count - 1}")
    return _missing_kernels(index)


def _missing_kernels(index: int) -> Absence | None:
    """A GPU that torch has no code for counts as available, and fails at its first kernel."""
    import torch

    targets = [_Target(*found.groups()) for name in torch.cuda.get_arch_list() if (found := _TARGET.fullmatch(name))]
    with warnings.catch_warnings(action="ignore"):  # torch warns of the same, at length
        capability = torch.cuda.get_device_capability(index)
    if not targets or any(target.runs_on(capability) for target in targets):
        return None
    is_too_old = all(capability < target.capability for target in targets)
    known = ", ".join(dict.fromkeys("{}.{}".format(*target.capability) for target in targets))
    return Absence(
        "torch {} has no kernels for this GPU of compute capability {}.{}, only for {}".format(
            torch.__version__, *capability, known
        ),
        f"Install a build of torch for {'an older' if is_too_old else 'a newer'} CUDA than {torch.version.cuda}",
    )


def missing_metal() -> Absence | None:
    if sys.platform != "darwin":
        return Absence(
            "Metal exists only on a Mac", "Use hardware=mlx to run the same code without it, hardware=cuda on NVIDIA"
        )
    if platform.machine() != "arm64":
        return Absence("this Python is built for Intel processors", "On Apple silicon, install an arm64 Python")
    if absence := missing_mlx():
        return absence
    import mlx.core as mx

    return None if mx.metal.is_available() else Absence("MLX sees no Metal device", "Run outside a virtual machine")


def missing_mlx(device: str | None = None) -> Absence | None:
    try:
        import mlx.core as mx
    except ImportError as error:
        return Absence(f"MLX does not import ({first_line(error)})", f"Run `{INSTALL_MLX}`")
    if device == "gpu" and not mx.is_available(mx.Device(mx.gpu)):
        return Absence("MLX sees no GPU", "Leave hardware.device out")
    return None


def emulates_bfloat16(name: str, device: str | None) -> bool:
    """Whether this hardware, which is present, is the GPU of an M1 or M2. Those have no bfloat16 of their own."""
    if name not in ("metal", "mlx") or device == "cpu" or missing_metal():
        return False
    import mlx.core as mx

    return bool(re.match(r"Apple M[12]\b", str(mx.device_info(mx.gpu).get("device_name"))))
