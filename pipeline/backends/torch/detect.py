"""Finds the best attention kernel that is installed, suits the GPU, and gives stock PyTorch's answer."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.attention as registry

from pipeline.backends.device.operations import DeviceOperations
from pipeline.backends.device.queries import Queries
from pipeline.backends.device.trials import Trial
from pipeline.backends.specs import Attention
from pipeline.backends.torch.arrays import TorchArrays
from pipeline.backends.torch.attention import StockAttention, TorchAttention
from pipeline.backends.torch.attention_trial import AttentionTrial, trial_shape
from pipeline.backends.torch.flash import FlashAttention
from pipeline.backends.torch.trials import AMPERE, Trials
from pipeline.core.options import Options
from pipeline.errors import Refusal, first_line

if TYPE_CHECKING:
    from pipeline.backends.torch.triton_attention import TritonAttention

# Best first, with the major compute capabilities that each is written for. The last is built into torch.
FLASH_GENERATIONS = {"flash3": range(9, 10), "flash4": range(9, 11), "flash2": range(8, 100)}
TOLERANCE = 0.05
TRIAL_WINDOW = 24
TRITON = "Triton's attention"


def open_attention(
    xp: TorchArrays, trials: Trials, options: Options, layers: Sequence[Attention], dtype: str, cache_dtype: str
) -> "TritonAttention | TorchAttention":
    """Triton's kernels for every layer, or else torch's operators around the best kernel that it has for each."""
    wanted, share_prefixes = options.hardware.attention, options.scheduler.share_attention
    generation = torch.cuda.get_device_capability(xp.device)[0] if xp.device.type == "cuda" else 0

    def in_triton() -> "TritonAttention":
        from pipeline.backends.torch.triton_attention import TritonAttention

        return TritonAttention(xp, dtype, cache_dtype, share_prefixes)

    def trial(shape: Attention) -> Trial:
        return lambda: AttentionTrial(xp, shape, options.cache.page_size, dtype, cache_dtype).agrees(in_triton())

    shapes, obstacle = dict.fromkeys(map(trial_shape, layers)), _triton_obstacle(trials, options, generation, layers)
    if wanted == "triton":
        faults = (trials.fault(TRITON, shape, trial(shape)) for shape in shapes)
        if fault := obstacle or next(filter(None, faults), ""):
            raise Refusal(f"hardware.attention=triton cannot run: {fault}. Leave it at auto.")
        return in_triton()
    if wanted == "auto" and not obstacle and all(trials.passes(TRITON, shape, trial(shape)) for shape in shapes):
        return in_triton()

    attention = TorchAttention(DeviceOperations(xp, dtype), cache_dtype, share_prefixes, StockAttention(xp))
    kernel = choose_attention(xp, trials, generation, getattr(torch, dtype), layers, wanted)
    attention.fast_kernels = {(layer.heads, layer.cache): kernel for layer in layers}
    return attention


def _triton_obstacle(trials: Trials, options: Options, generation: int, layers: Sequence[Attention]) -> str:
    """Why Triton's attention is not even to be tried, or an empty string."""
    if not options.hardware.triton:
        return "hardware.triton=false turns it off"
    if not trials.tries_triton:
        return "on a CPU it needs TRITON_INTERPRET=1"
    if 0 < generation < AMPERE:
        return "it is not written for this device"
    return "" if layers else "the model's attention is not of a kind that it computes"


def choose_attention(
    xp: TorchArrays, trials: Trials, generation: int, dtype: torch.dtype, layers: Sequence[Attention], wanted: str
) -> FlashAttention | StockAttention:
    """The best FlashAttention that passes its trial on those of the layers whose attention it computes."""
    for name in (name for name in FLASH_GENERATIONS if wanted in (name, "auto")):
        kernel, title = FlashAttention(xp, name), name.replace("flash", "FlashAttention ")
        shapes = _flash_shapes([layer for layer in layers if kernel.computes(layer)])
        fault = _flash_obstacle(name, generation, dtype, shapes) or _activate(name)
        if not fault:
            shape_trials = [(shape, partial(_agrees, kernel, xp, dtype, shape)) for shape in shapes]
            if wanted == name:
                fault = next(filter(None, (trials.fault(title, *trial) for trial in shape_trials)), "")
            if not fault and all(trials.passes(title, *trial) for trial in shape_trials):
                return kernel
            _activate("flash2")
        if wanted == name:
            raise Refusal(f"hardware.attention={name} cannot run: {fault}. Leave it at auto.")
    return StockAttention(xp)


def _flash_shapes(layers: Sequence[Attention]) -> list[Attention]:
    """What to try for these layers. A window is tried at a length that the trial's prompts exceed."""
    windowed = (Attention(layer.heads, layer.cache, TRIAL_WINDOW) for layer in layers if layer.window)
    return list(dict.fromkeys([*(Attention(layer.heads, layer.cache) for layer in layers), *windowed]))


def _flash_obstacle(name: str, generation: int, dtype: torch.dtype, shapes: Sequence[Attention]) -> str:
    """Why this FlashAttention is not even to be tried, or an empty string."""
    if generation not in FLASH_GENERATIONS[name]:
        return "it is not written for this device"
    if dtype == torch.float32:
        return "it needs a 16-bit hardware.dtype"
    return "" if shapes else "the model's attention is not of a kind that it computes"


def _activate(name: str) -> str:
    """Versions 3 and 4 take the place of torch's own operator, for the whole process. Returns any fault."""
    if name != "flash2":
        try:
            registry.activate_flash_attention_impl(name.replace("flash", "FA"))
        except Exception as error:  # a package that is missing, or built for another torch
            _activate("flash2")
            return first_line(error).rstrip(".")
    elif getattr(registry, "current_flash_attention_impl", lambda: None)():
        registry.restore_flash_attention_impl()
    return ""


def _agrees(kernel: FlashAttention, xp: TorchArrays, dtype: torch.dtype, attention: Attention) -> bool:
    """Compare the kernel with stock attention, on two decode rows and a chunk of a prompt that share a prefix."""
    positions, tables = np.array([20, 40, *range(17, 45)]), np.array([0, 3, *[6] * 28])
    queries = Queries(positions, tables, np.array([0, 1, 2, 0, 3, 4, 0, 5, 6]), page_size=16, last_keys=positions)
    noise = torch.Generator().manual_seed(0)
    pool, heads = (
        torch.randn(*shape, attention.cache.head_size, generator=noise).to(xp.device, dtype)
        for shape in ((7 * 16, 2 * attention.cache.kv_heads), (len(positions), attention.heads))
    )
    stock = StockAttention(xp)
    expected = stock.attend(pool.float(), heads.float(), stock.plan(queries, attention, share=False))
    found = kernel.attend(pool, heads, kernel.plan(queries, attention, share=True))
    return bool((found - expected).abs().max() < TOLERANCE)
