"""Opens the backend that the options name. What it cannot honour is refused, and nothing takes its place."""

from collections.abc import Sequence
from typing import cast

from pipeline.backends import hardware
from pipeline.backends.protocols import Backend
from pipeline.backends.specs import Attention
from pipeline.core.options import Options
from pipeline.errors import Refusal

Limits = dict[str, Sequence[str | None]]
_GPU_DEFAULTS: Limits = {
    "hardware.instruction_set": [None],
    "hardware.threads": [None],
    "cache.dtype": [None, "bfloat16", "float16", "float32"],
    "model.precision": ["full", "int8", "int4"],
}
_NOT_TORCH: Limits = {
    "hardware.attention": ["auto"],
    "hardware.triton": [None],
    "hardware.cuda_graphs": [None],
    "hardware.tensor_parallel": ["1"],
    "hardware.expert_parallel": ["1"],
}
_MLX = _GPU_DEFAULTS | _NOT_TORCH
# The values that each kind of hardware takes, for the options where it does not take them all.
LIMITS: dict[str, Limits] = {
    "cpu": {
        "hardware.device": [None, "cpu"],
        "hardware.dtype": [None, "float32"],
        "cache.dtype": [None, "float16", "float32", "k16v8"],
        **_NOT_TORCH,
    },
    "cuda": {"hardware.device": [None, "cuda", "cpu"], **_GPU_DEFAULTS},
    "metal": {"hardware.device": [None, "gpu"], **_MLX},
    "mlx": {"hardware.device": [None, "gpu", "cpu"], **_MLX},
}


def check_hardware(options: Options) -> str:
    """Refuse what cannot run here, and return the name of the hardware."""
    name, device = options.hardware.backend, options.hardware.device
    chosen = hardware.detect(device).name if name == "auto" else name
    subject = f"hardware={chosen} (chosen by hardware=auto)" if name == "auto" else f"hardware={chosen}"

    absence = None
    if chosen == "cuda" and device != "cpu":
        absence = hardware.missing_cuda(device or "cuda")
    elif chosen in ("metal", "mlx"):
        absence = hardware.missing_metal() if chosen == "metal" else hardware.missing_mlx(device)
    if absence:
        raise Refusal(f"{subject} cannot run: {absence.cause}. {absence.fix}, or use hardware=cpu.")

    for key, allowed in LIMITS[chosen].items():
        group, option = key.split(".")
        value = getattr(getattr(options, group), option)
        if key == "hardware.threads" and (chosen, device) == ("cuda", "cpu"):
            continue
        if isinstance(value, bool):
            value = None if value else "false"  # they are on by default
        if (value and str(value).partition(":")[0]) not in allowed:
            choices = ", ".join(filter(None, allowed))
            others = " or ".join(other for other, limits in LIMITS.items() if value in limits.get(key, [value]))
            fix = f"Its choices are: {choices}" if choices else "Leave it out"
            elsewhere = f" It works on {others}." if others else ""
            raise Refusal(f"{subject} does not take {key}={value}. {fix}.{elsewhere}")
    return chosen


def open_backend(options: Options, layers: Sequence[Attention]) -> Backend:
    """Open a backend for a model with these attention layers. The casts hide its own types behind the handles."""
    name = check_hardware(options)
    if name == "cuda":
        from pipeline.backends.torch.backend import TorchBackend

        return cast(Backend, TorchBackend(options, layers))
    if name in ("metal", "mlx"):
        from pipeline.backends.mlx.backend import MlxBackend

        return cast(Backend, MlxBackend(options))
    try:
        from pipeline.backends.cpu.backend import CpuBackend
    except ModuleNotFoundError as error:
        raise Refusal(f"The native kernels are not built ({error}). Run `make setup` or `pip install .`.") from None
    return cast(Backend, CpuBackend(options, layers))
