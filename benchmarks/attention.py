"""Times the CPU's attention over a float16 cache and over a k16v8 one, turn about."""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import prefold_native as native

from pipeline.core.machine import usable_cores

PAGE = 16
DTYPES = ("float16", "k16v8")


class Heads(NamedTuple):
    queries: int
    keys: int
    size: int


class Case(NamedTuple):
    """Rows, the tokens of their shared prefix, those of each row's own, and how many of those are queries."""

    rows: int
    shared: int
    own: int
    queries: int

    @property
    def slots(self) -> int:
        return self.shared + self.rows * self.own


HEADS = {"SmolLM2-135M": Heads(9, 3, 64), "Qwen3-0.6B": Heads(16, 8, 128)}
CASES = {
    "prefill, shared prefix": Case(4, 1344, 64, 64),
    "prefill, nothing shared": Case(2, 0, 224, 224),
    "decode, shared prefix": Case(64, 1344, 96, 1),
    "decode, nothing shared": Case(64, 0, 160, 1),
}


def timer(device: native.Device, heads: Heads, case: Case, dtype: str, layers: int) -> Callable[[], float]:
    """A function that attends once in each layer, and returns the seconds."""
    rng, none = np.random.default_rng(0), np.zeros(0, np.int32)
    caches = [native.LayerCache(case.slots, heads.keys, heads.size, dtype) for _ in range(layers)]
    qkv = rng.standard_normal((case.slots, (1 + 2 * heads.keys) * heads.size), np.float32)
    unturned = np.tile(np.repeat(np.array([1, 0], np.float32), heads.size // 2), (case.slots, 1))
    for cache in caches:
        device.write_cache(cache, qkv, unturned, np.arange(case.slots, dtype=np.int32), none, none)

    own_pages = np.arange(case.shared // PAGE, case.slots // PAGE).reshape(case.rows, -1)
    tables = np.hstack([np.tile(np.arange(case.shared // PAGE), (case.rows, 1)), own_pages]).astype(np.int32)
    length = case.shared + case.own
    positions = np.tile(np.arange(length - case.queries, length, dtype=np.int32), case.rows)
    starts = np.repeat(np.arange(case.rows, dtype=np.int32) * tables.shape[1], case.queries)
    queries = rng.standard_normal((len(positions), heads.queries * heads.size), np.float32)

    def attend() -> float:
        start = time.perf_counter()
        for cache in caches:
            device.attend(cache, queries, positions, starts, tables.ravel(), PAGE, None, heads.size**-0.5)
        return time.perf_counter() - start

    return attend


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--instruction-set", choices=native.instruction_sets())
    parser.add_argument("--models", nargs="+", choices=HEADS, default=list(HEADS))
    parser.add_argument("--layers", type=int, default=16, help="enough that their KV comes from memory")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    device = native.Device(arguments.threads, arguments.instruction_set)

    print("| Milliseconds a layer | `float16` | `k16v8` | Times as fast |\n|---|--:|--:|--:|")
    for model in arguments.models:
        for name, case in CASES.items():
            timers = [timer(device, HEADS[model], case, dtype, arguments.layers) for dtype in DTYPES]
            rounds = [[attend() for attend in timers] for _ in range(arguments.rounds)]
            floats, integers = (
                1e3 * statistics.median(times) / arguments.layers for times in zip(*rounds, strict=True)
            )
            print(f"| {model}, {name} | {floats:.2f} | {integers:.2f} | {floats / integers:.2f} |", flush=True)


if __name__ == "__main__":
    main()
