"""Gives each kernel's share of this processor's measured peak."""

import argparse
import time
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from statistics import median

import numpy as np
import prefold_native as native
import torch
from numpy.typing import NDArray

from pipeline.backends.cpu.blocks import pack_blocks
from pipeline.backends.cpu.operations import CpuOperations
from pipeline.backends.cpu.weights import CpuWeightLoader
from pipeline.backends.quantised.blocks import QuantisedBlocks, Scales
from pipeline.backends.quantised.codes import E2M1, E4M3, integers
from pipeline.backends.specs import MoeRouting
from pipeline.core.machine import usable_cores

# The hidden size, the MLP's size, and the width of queries, keys and values together.
MODELS = {"135M": (576, 1536, 960), "1B": (2048, 8192, 3072), "8B": (4096, 14336, 6144)}
FORMATS = {"full": "bfloat16", "int16": "int16", "int8": "int8_short", "int4": "int4_short"}
# Levels, the size of a block, the types of its scale and of any factor for 256 weights, and whether it has an offset.
LAYOUTS = {
    "Q4_K": (integers(4), 32, torch.uint8, torch.float16, True),
    "Q5_K": (integers(5), 32, torch.uint8, torch.float16, True),
    "Q6_K": (integers(6, 32), 16, torch.int8, torch.float16, False),
    "Q8_0": (integers(8, 128), 32, torch.float16, None, False),
    "W4A16": (integers(4, 8), 128, torch.bfloat16, None, False),
    "MXFP4": (E2M1, 32, torch.float8_e8m0fnu, None, False),
    "FP8": (E4M3, 128, torch.float32, None, False),
}
# Layers are repeated up to this many weights, so that they come from memory as a model's do.
MIN_WEIGHTS = 200e6
# Rows, tokens of a shared prefix, tokens of each row's own, and how many of those are queries.
ATTENTION = {
    "prefill, shared prefix": (8, 1024, 64, 64),
    "decode, shared prefix": (64, 1024, 64, 1),
    "decode, nothing shared": (64, 0, 512, 1),
}
# The hidden size, an expert's size, the number of experts, and how many of them a token takes.
MIXTURES = {"1B-A400M": (1024, 512, 32, 8), "30B-A3B": (2048, 768, 128, 8)}
MIXTURE_TOKENS = 512
RNG = np.random.default_rng(0)

Work = Callable[[], float]
Pack = Callable[[int, int, int], native.Matrix]  # from the outputs, the inputs, and 2 parts if gated or else 1


def rate(work: Work) -> float:
    """What `work` says that it did, each second."""
    start, done = time.perf_counter(), 0.0
    while time.perf_counter() - start < 0.15:
        done += work()
    return done / (time.perf_counter() - start)


def share_of(peak: Work, work: Work, unit: str) -> str:
    """Measured turn about, because the speed of a shared machine drifts."""
    work()
    rates, peaks = zip(*((rate(work), rate(peak)) for _ in range(5)), strict=True)
    return f"{median(rates) / 1e9:,.0f} {unit}, {median(rates) / median(peaks):.0%}"


def reading(device: native.Device) -> Work:
    memory = np.ones(2**28, np.float32)

    def read() -> float:
        device.read_only(memory)
        return memory.nbytes

    return read


def multiplying(device: native.Device, format: str) -> Work:
    return lambda: device.multiply_only(format, 2**21)


@lru_cache(1)
def bfloat16_bits(*shape: int) -> NDArray[np.uint16]:
    return (RNG.standard_normal(shape, np.float32).view(np.uint32) >> 16).astype(np.uint16)


def plain_matrix(device: native.Device, format: str, outputs: int, inputs: int, parts: int) -> native.Matrix:
    return device.pack([bfloat16_bits(outputs, inputs)] * parts, "bfloat16", format, None, parts == 2)


def quantised_matrix(
    device: native.Device, layout: str, format: str, outputs: int, inputs: int, parts: int
) -> native.Matrix:
    levels, size, scale_type, factor_type, has_offsets = LAYOUTS[layout]
    codes = RNG.integers(0, 256, (outputs, inputs * (len(levels).bit_length() - 1) // 8), np.uint8)
    values = torch.ones(outputs, -(-inputs // size)).to(scale_type)
    factors = torch.ones(outputs, -(-inputs // 256), dtype=factor_type) if factor_type else None
    scales = Scales(values, factors, 256 // size)
    blocks = QuantisedBlocks(torch.from_numpy(codes), inputs, levels, size, scales, scales if has_offsets else None)
    return pack_blocks(device, [blocks] * parts, format == FORMATS["int8"], None, parts == 2)


def packers(device: native.Device, precisions: list[str], layouts: list[str]) -> Iterator[tuple[str, str, Pack]]:
    """Each kind of matrix: its name, the format whose peak it is held against, and what makes one."""
    for precision in precisions:
        yield precision, FORMATS[precision], partial(plain_matrix, device, FORMATS[precision])
    for layout in layouts:
        for precision in ("full",) if LAYOUTS[layout][0] == E4M3 else ("full", "int8"):
            format = FORMATS[precision]
            yield f"{layout} at {precision}", format, partial(quantised_matrix, device, layout, format)


def matrix_shares(
    device: native.Device, read: Work, format: str, pack: Pack, hidden: int, mlp: int, qkv: int
) -> Iterator[str]:
    shapes = [(qkv, hidden, 1), (hidden, hidden, 1), (mlp, hidden, 2), (hidden, mlp, 1)]
    weights = sum(outputs * inputs * parts for outputs, inputs, parts in shapes)
    layers = int(-(-MIN_WEIGHTS // weights))
    matrices = [(inputs, pack(outputs, inputs, parts)) for outputs, inputs, parts in shapes for _ in range(layers)]

    def product(rows: int, amount: float) -> Work:
        x = {width: RNG.standard_normal((rows, width), np.float32) for width in (hidden, mlp)}

        def multiply() -> float:
            for inputs, matrix in matrices:
                device.linear(x[inputs], matrix)
            return amount

        return multiply

    yield share_of(read, product(1, sum(matrix.nbytes for _, matrix in matrices)), "GB/s")
    for rows in (64, 512):
        yield share_of(multiplying(device, format), product(rows, 2 * rows * weights * layers), "Gop/s")


def mixture_share(device: native.Device, precision: str, hidden: int, size: int, count: int, per_token: int) -> str:
    """One layer with its routing, held against a dense MLP that does as many operations."""
    loader, ops = CpuWeightLoader(device, precision), CpuOperations(device)

    def mlp(width: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        up = torch.from_numpy(bfloat16_bits(width, hidden)).view(torch.bfloat16)
        return up, up, up.view(hidden, width)

    router = torch.from_numpy(RNG.standard_normal((count, hidden), np.float32))
    experts = loader.experts(router, [mlp(size)] * count, MoeRouting(per_token, normalised=True))
    gate, up, down = mlp(size * per_token)
    first, second = loader.matrix([gate, up], gated=True), loader.matrix([down])
    x = RNG.standard_normal((MIXTURE_TOKENS, hidden), np.float32)
    amount = 6 * x.size * size * per_token

    def dense() -> float:
        ops.linear(ops.linear(x, first), second)
        return amount

    def mixed() -> float:
        ops.moe(x, experts)
        return amount

    return share_of(dense, mixed, "Gop/s")


def attention_share(device: native.Device, read: Work, rows: int, shared: int, own: int, queries: int) -> str:
    """Eight layers of 32 heads of 64 over 8 key heads, as in a 1B model."""
    slots, size = shared + rows * own, 16
    caches = [native.LayerCache(slots, 8, 64, "float16") for _ in range(8)]
    none, angles = np.zeros(0, np.int32), np.ones((slots, 64), np.float32)
    qkv = RNG.standard_normal((slots, 17 * 64), np.float32)
    for cache in caches:
        device.write_cache(cache, qkv.copy(), angles, np.arange(slots, dtype=np.int32), none, none)
    own_pages = np.arange(shared // size, slots // size).reshape(rows, -1)
    tables = np.hstack([np.tile(np.arange(shared // size), (rows, 1)), own_pages]).astype(np.int32)
    positions = np.tile(np.arange(shared + own - queries, shared + own, dtype=np.int32), rows)
    starts = np.repeat(np.arange(rows, dtype=np.int32) * tables.shape[1], queries)
    x = RNG.standard_normal((len(positions), 32 * 64), np.float32)
    amount = (
        4 * x.shape[1] * int((positions + 1).sum())
        if shared
        else slots * native.LayerCache.slot_bytes(8, 64, "float16")
    )

    def attend() -> float:
        for cache in caches:
            device.attend(cache, x, positions, starts, tables.ravel(), size, None, 0.125)
        return amount * len(caches)

    return share_of(multiplying(device, "float32"), attend, "Gop/s") if shared else share_of(read, attend, "GB/s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--instruction-set", choices=native.instruction_sets())
    parser.add_argument("--precisions", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=[], help="of quantised checkpoints")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--mixtures", nargs="*", choices=MIXTURES, default=list(MIXTURES), help="of experts")
    arguments = parser.parse_args()
    device = native.Device(arguments.threads, arguments.instruction_set)
    read = reading(device)

    peaks = [
        f"{name} {max(rate(multiplying(device, FORMATS[name])) for _ in range(5)) / 1e9:,.0f} Gop/s"
        for name in ("full", "int16", "int8")
    ]
    print(
        f"{device.instruction_set}, {arguments.threads} threads: {', '.join(peaks)}, memory {rate(read) / 1e9:.0f} GB/s"
    )
    print("\n| Matrices of a layer | 1 row | 64 rows | 512 rows |\n|---|--:|--:|--:|")
    for name, format, pack in packers(device, arguments.precisions, arguments.layouts):
        for model in arguments.models:
            shares = matrix_shares(device, read, format, pack, *MODELS[model])
            print(f"| {name}, {model} | {' | '.join(shares)} |", flush=True)
    print(f"\n| Experts, against a dense MLP | {MIXTURE_TOKENS} tokens |\n|---|--:|")
    for precision in arguments.precisions:
        for name in arguments.mixtures:
            print(f"| {precision}, {name} | {mixture_share(device, precision, *MIXTURES[name])} |", flush=True)
    print("\n| Attention | |\n|---|--:|")
    for name, shape in ATTENTION.items():
        print(f"| {name} | {attention_share(device, read, *shape)} |")


if __name__ == "__main__":
    main()
