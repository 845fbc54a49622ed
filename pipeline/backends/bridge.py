"""Moves arrays between torch, MLX and NumPy. Each conversion takes one array, or lists, tuples and dicts of them."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from pipeline.errors import Refusal, first_line

# MPS limits a temporary buffer to 4 GiB, and an operation's temporaries can be several times its input.
MPS_LIMIT = 2**30
_SHARES_METAL = torch.__version__ >= "2.12"  # Before, MPS buffers could be private to the GPU.
_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_TYPES = {"bool", *_INTEGERS, "bfloat16", "float16", "float32", "float64", "complex64", "complex128"}
_NARROWER = {torch.float64: torch.float32, torch.complex128: torch.complex64}


def to_mlx(arrays: Any, *, narrow: bool = False, share: bool = False) -> Any:
    """Evaluated MLX arrays. `narrow` rounds float64 to float32. `share` lets a Mac adopt the source's memory."""
    try:
        import mlx.core as mx
    except ImportError as error:
        raise Refusal(f"MLX cannot be imported ({first_line(error)}). Run: pip install 'prefold[mlx]'") from error

    def convert(array: Any) -> Any:
        if isinstance(array, mx.array):
            return array.astype(mx.float32, stream=mx.cpu) if narrow and array.dtype == mx.float64 else array
        tensor = _tensor(array).detach()
        if narrow:
            tensor = tensor.to(_NARROWER.get(tensor.dtype, tensor.dtype))
        if tensor.dtype == torch.complex128:
            raise Refusal("MLX has no complex128. Pass narrow=True to round it to complex64.")
        # MLX would ignore the two flags, and copy the gaps of a strided tensor.
        tensor = tensor.resolve_conj().resolve_neg().contiguous()
        if share and tensor.is_mps and _SHARES_METAL:
            torch.mps.synchronize()
        else:
            tensor = tensor.cpu()
        return mx.asarray(tensor, mx.float64 if tensor.dtype == torch.float64 else None, copy=None if share else True)

    converted = _map(convert, arrays)
    _evaluate(converted)
    return converted


def to_torch(arrays: Any, *, device: torch.device | str | None = None) -> Any:
    """Tensors on `device`, subject to `placement`. By default a tensor stays where it is, and the rest use the CPU."""

    def convert(array: Any, alias: Any) -> torch.Tensor:
        tensor = array if isinstance(array, torch.Tensor) else _tensor(array, alias)
        target = placement(tensor.nbytes, tensor.device if device is None else device)
        on_metal = alias is not None and target.type == "mps" and _SHARES_METAL and tensor.numel()
        if on_metal and min(np.asarray(alias).strides, default=0) >= 0:  # A negative stride aborts the process.
            tensor = from_dlpack(alias).view(tensor.dtype)
        return tensor.to(target)

    return _export(convert, arrays)


def to_numpy(arrays: Any) -> Any:
    """NumPy arrays. NumPy has no bfloat16, so that is copied to float32, which holds every value exactly."""

    def convert(array: Any, alias: Any) -> Any:
        if _type_name(array) == "bfloat16":
            return _tensor(array, alias).cpu().float().numpy(force=True)
        if isinstance(array, torch.Tensor):
            return array.numpy(force=True)
        return np.asarray(array if alias is None else alias)

    return _export(convert, arrays)


def placement(nbytes: int, device: torch.device | str) -> torch.device:
    """Where a tensor bound for `device` goes: there, unless it is too large for MPS."""
    device = torch.device(device)
    return torch.device("cpu") if device.type == "mps" and nbytes >= MPS_LIMIT else device


def wait_for_mlx() -> None:
    """Block until the work queued on this thread's default MLX streams is done. Lazy arrays stay lazy."""
    if mx := sys.modules.get("mlx.core"):
        for device in (mx.cpu, mx.gpu):
            if mx.is_available(device):
                mx.synchronize(device)


def wait_for_torch() -> None:
    """Block until the work queued on MPS and on the current CUDA device is done."""
    if torch.backends.mps.is_available():
        torch.mps.synchronize()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _map(convert: Callable[[Any], Any], nest: Any) -> Any:
    if isinstance(nest, dict):
        return {key: _map(convert, item) for key, item in nest.items()}
    if isinstance(nest, list | tuple):
        return getattr(nest, "_make", type(nest))([_map(convert, item) for item in nest])
    if not (isinstance(nest, torch.Tensor | np.ndarray | np.generic) or _is_mlx(nest)):
        raise Refusal(f"Expected an array of torch, MLX or NumPy, not {type(nest).__name__}.")
    if isinstance(nest, np.ma.MaskedArray):
        raise Refusal("A masked array would lose its mask. Call filled() first.")
    if isinstance(nest, torch.Tensor) and (nest.layout != torch.strided or nest.is_nested or nest.is_meta):
        raise Refusal("A sparse, nested or meta tensor has no dense data to convert. Make it dense first.")
    if _type_name(nest) not in _TYPES or (isinstance(nest.dtype, np.dtype) and nest.dtype.kind == "V"):
        raise Refusal(f"Arrays of {nest.dtype} cannot be converted. Cast to a common type, such as float32, first.")
    return convert(nest)


def _export(convert: Callable[[Any, Any], Any], arrays: Any) -> Any:
    """Call `convert(array, alias)` on each array. An MLX array's alias is an evaluated view that nobody else holds."""
    # A buffer keeps only the Python object alive, and `array[0] = 1` points that object at other memory.
    aliases = {}

    def add_alias(array: Any) -> None:
        if _is_mlx(array):
            mx = sys.modules["mlx.core"]
            aliases[id(array)] = array.view(mx.int16 if array.dtype == mx.bfloat16 else array.dtype, stream=mx.cpu)

    _map(add_alias, arrays)
    if aliases:
        _evaluate(list(aliases.values()))
    return _map(lambda array: convert(array, aliases.get(id(array))), arrays)


def _evaluate(arrays: Any) -> None:
    try:
        sys.modules["mlx.core"].eval(arrays)
    except RuntimeError as error:
        if "in current thread" not in str(error):
            raise
        raise Refusal("A lazy MLX array belongs to another thread. Call mx.eval on it in that thread.") from error


def _tensor(array: Any, alias: Any = None) -> torch.Tensor:
    if isinstance(array, torch.Tensor):
        return array
    # Not DLPack, which gives an MPS tensor on a Mac whatever the size.
    host = np.asarray(array if alias is None else alias)
    dtype = np.dtype(host.dtype.name)  # Native byte order, and the one spelling of uint64 that torch knows.
    odd_strides = any(stride < 0 or stride % host.itemsize for stride in host.strides)
    if odd_strides or not (host.dtype.isnative and host.flags.aligned and host.flags.writeable):
        host = host.astype(dtype, order="C")
    tensor = torch.from_numpy(host.view(dtype))
    return tensor.view(torch.bfloat16) if _type_name(array) == "bfloat16" else tensor


def _is_mlx(array: Any) -> bool:
    mx = sys.modules.get("mlx.core")  # No MLX array exists before someone imports MLX.
    return mx is not None and isinstance(array, mx.array)


def _type_name(array: Any) -> str:
    return str(getattr(array.dtype, "name", array.dtype)).rpartition(".")[2]
