"""Gives each kernel's share of this processor's measured peak."""

import argparse
import time
from collections.abc import Callable, Iterator
from statistics import median

import numpy as np
import prefold_native as native

from pipeline.core.machine import usable_cores

# The hidden size, the MLP's size, and the width of queries, keys and values together.
MODELS = {"135M": (576, 1536, 960), "1B": (2048, 8192, 3072), "8B": (4096, 14336, 6144)}
FORMATS = {"full": "bfloat16", "int16": "int16", "int8": "int8", "int4": "int4"}
# Layers are repeated up to this many weights, so that they come from memory as a model's do.
MIN_WEIGHTS = 200e6
# Rows, tokens of a shared prefix, tokens of each row's own, and how many of those are queries.
ATTENTION = {
    "prefill, shared prefix": (8, 1024, 64, 64),
    "decode, shared prefix": (64, 1024, 64, 1),
    "decode, nothing shared": (64, 0, 512, 1),
}
RNG = np.random.default_rng(0)

Work = Callable[[], float]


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


def matrix_shares(device: native.Device, read: Work, format: str, hidden: int, mlp: int, qkv: int) -> Iterator[str]:
    shapes = [(qkv, hidden, 1), (hidden, hidden, 1), (mlp, hidden, 2), (hidden, mlp, 1)]
    weights = sum(outputs * inputs * parts for outputs, inputs, parts in shapes)
    layers, matrices = int(-(-MIN_WEIGHTS // weights)), []
    for outputs, inputs, parts in shapes:
        bits = (RNG.standard_normal((outputs, inputs), np.float32).view(np.uint32) >> 16).astype(np.uint16)
        matrices += [(inputs, device.pack([bits] * parts, "bfloat16", format, None, parts == 2)) for _ in range(layers)]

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
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    arguments = parser.parse_args()
    device = native.Device(arguments.threads, arguments.instruction_set)
    read = reading(device)

    peaks = [
        f"{name} {max(rate(multiplying(device, name)) for _ in range(5)) / 1e9:,.0f} Gop/s"
        for name in ("float32", "int16", "int8")
    ]
    print(
        f"{device.instruction_set}, {arguments.threads} threads: {', '.join(peaks)}, memory {rate(read) / 1e9:.0f} GB/s"
    )
    print("\n| Matrices of a layer | 1 row | 64 rows | 512 rows |\n|---|--:|--:|--:|")
    for precision in arguments.precisions:
        for model in arguments.models:
            shares = matrix_shares(device, read, FORMATS[precision], *MODELS[model])
            print(f"| {precision}, {model} | {' | '.join(shares)} |", flush=True)
    print("\n| Attention | |\n|---|--:|")
    for name, shape in ATTENTION.items():
        print(f"| {name} | {attention_share(device, read, *shape)} |")


if __name__ == "__main__":
    main()
