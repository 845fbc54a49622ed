"""The latent cache's native write against torch's indexed copies, at DeepSeek's sizes."""

import argparse
from collections.abc import Callable
from statistics import median
from timeit import timeit

import torch

from benchmarks.workloads import count
from pipeline.backends.latent_writer import LatentWriter

LATENT, ROTARY, BLOCKS, BLOCK_SIZE = 512, 64, 4096, 16


def microseconds(tokens: int, dtype: torch.dtype, rounds: int) -> dict[str, float]:
    cache, write = torch.zeros(BLOCKS, BLOCK_SIZE, LATENT + ROTARY, dtype=dtype), LatentWriter()
    latent, rotary = (torch.randn(tokens, size).to(dtype) for size in (LATENT, ROTARY))
    slots, rows = torch.randperm(BLOCKS * BLOCK_SIZE)[:tokens], cache.flatten(0, 1)
    left, right = rows.split([LATENT, ROTARY], 1)
    ways: dict[str, Callable[[], object]] = {
        "native": lambda: write(latent, rotary, cache, slots),
        "`index_copy_` twice": lambda: (left.index_copy_(0, slots, latent), right.index_copy_(0, slots, rotary)),
        "`cat`, `index_copy_`": lambda: rows.index_copy_(0, slots, torch.cat([latent, rotary], 1)),
        "`index_put_` twice": lambda: (left.index_put_((slots,), latent), right.index_put_((slots,), rotary)),
    }
    calls = max(100, 20_000 // tokens)
    timed = [{name: timeit(way, number=calls) / calls * 1e6 for name, way in ways.items()} for _ in range(rounds)]
    return {name: median(times[name] for times in timed) for name in ways}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", nargs="+", type=count, default=[1, 64, 4096])
    parser.add_argument("--rounds", type=count, default=5)
    arguments = parser.parse_args()
    print("| Type | Tokens | Native, µs | torch's best, µs | Which | Times as fast |\n|---|--:|--:|--:|---|--:|")
    for dtype in (torch.bfloat16, torch.float32):
        for tokens in arguments.tokens:
            times = microseconds(tokens, dtype, arguments.rounds)
            ours, best = times.pop("native"), min(times, key=times.__getitem__)
            name = str(dtype).removeprefix("torch.")
            print(f"| {name} | {tokens:,} | {ours:.1f} | {times[best]:.1f} | {best} | {times[best] / ours:.1f} |")


if __name__ == "__main__":
    main()
