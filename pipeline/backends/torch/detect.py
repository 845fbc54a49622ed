"""Finds the best attention kernel that is installed, suits the GPU, and gives stock PyTorch's answer."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.attention as registry

from pipeline.backends.device.queries import Queries
from pipeline.backends.specs import Attention
from pipeline.backends.torch.arrays import TorchArrays
from pipeline.backends.torch.attention import StockAttention
from pipeline.backends.torch.flash import FlashAttention
from pipeline.errors import Refusal, first_line

# Best first, with the major compute capabilities that each is written for. The last is built into torch.
FLASH_GENERATIONS = {"flash3": range(9, 10), "flash4": range(9, 11), "flash2": range(8, 100)}
TOLERANCE = 0.05
TRIAL_WINDOW = 24


def choose_attention(
    xp: TorchArrays, generation: int, dtype: torch.dtype, layers: Sequence[Attention], wanted: str
) -> FlashAttention | StockAttention:
    if wanted == "stock":
        return StockAttention(xp)
    for name, generations in FLASH_GENERATIONS.items():
        if wanted in (name, "auto"):
            kernel = FlashAttention(xp, name)
            if generation not in generations:
                fault = "it is not written for this device"
            elif not (fault := _fault(kernel, xp, dtype, layers)):
                return kernel
            if wanted == name:
                raise Refusal(f"hardware.attention={name} cannot run: {fault}. Leave it at auto.")
    return StockAttention(xp)


def _fault(kernel: FlashAttention, xp: TorchArrays, dtype: torch.dtype, layers: Sequence[Attention]) -> str:
    """Why the kernel cannot serve those of the layers whose attention it computes, or an empty string if it can."""
    if dtype == torch.float32:
        return "it needs a 16-bit hardware.dtype"
    layers = [layer for layer in layers if kernel.computes(layer)]
    if not layers:
        return "the model's attention is not of a kind that it computes"
    try:
        _activate(kernel.name)
        shapes = {Attention(layer.heads, layer.cache, TRIAL_WINDOW) for layer in layers if layer.window}
        shapes |= {Attention(layer.heads, layer.cache) for layer in layers}
        if all(_agrees(kernel, xp, dtype, shape) for shape in shapes):
            return ""
        fault = "its answers differ from stock PyTorch's"
    except Exception as error:  # a missing package, a head size that it was not built for, a compiler's failure
        fault = first_line(error).rstrip(".")
    _activate("flash2")
    return fault


def _activate(name: str) -> None:
    """Versions 3 and 4 take the place of torch's own operator, for the whole process."""
    if name != "flash2":
        registry.activate_flash_attention_impl(name.replace("flash", "FA"))
    elif getattr(registry, "current_flash_attention_impl", lambda: None)():
        registry.restore_flash_attention_impl()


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
