"""What the host costs a GPU job, timed with no GPU: a decode step of 1,024 rows, and the host tier during prefill.

The decode step is `Engine.step` on the torch backend, with Triton's attention and sampling and with graphs. The model
has Qwen3-8B's heads and vocabulary, and one narrow layer: a replayed graph is one launch whatever it holds. Left out
are the time that Triton and the driver take to launch and to copy, pinning memory, and the stages around the engine.
"""

import argparse
import gc
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from itertools import count as counting
from itertools import product
from statistics import mean, median
from typing import Any

import numpy as np

from benchmarks.random_model import random_shaped
from benchmarks.shapes import QWEN3_4B
from benchmarks.stub_device import GPUS, SimulatedGpu, idle_kernels, likely_tokens
from benchmarks.workloads import MODEL, SCRATCH, count
from pipeline.cache.pool import PagePool
from pipeline.config.validate import validate
from pipeline.core.options import SamplingOptions
from pipeline.engine.assemble import assemble_engine
from pipeline.engine.cache_setup import CacheSizes, open_cache
from pipeline.engine.engine import Engine
from pipeline.engine.model_loader import open_model
from pipeline.engine.params import GenerateParams, Prompt, StopConditions

NARROW_8B = QWEN3_4B | {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}  # their heads are the same
SCHEDULER = {"max_running": 1024, "chunk_tokens": 8192}  # as in conf/hardware/cuda.yaml
STOP = StopConditions(2**15, frozenset({1, 2}))
PROMPTS = {"200 to 3,000 of its own": (0, 200, 3000), "2,000 shared, 20 to 300 of its own": (2000, 20, 300)}
SAMPLINGS: dict[str, dict[str, Any]] = {"Greedy": {}, "Top-p": {"temperature": 0.7, "top_p": 0.9}}
WARM_UP_STEPS = 8
TIERS: dict[str, dict[str, Any]] = {"None": {"host_size": 0}, "Default": {}, "Sized": {"host_size": "4GiB"}}
DOCUMENT_TOKENS, POOL_DOCUMENTS = 1000, 24


def decode_step(arguments: argparse.Namespace, lengths: tuple[int, int, int], sampling: dict[str, Any]) -> list[float]:
    """Milliseconds of the host's processor: the mean of each part of a step, and the mean and worst of the whole."""
    folder, (shared, shortest, longest) = random_shaped(NARROW_8B, MODEL, SCRATCH / "narrow-8b"), lengths
    hardware = {"backend": "cuda", "device": "cpu", "threads": 1}
    groups = {"hardware": hardware, "scheduler": SCHEDULER, "cache": {"device_size": "9GiB"}}  # which is never touched
    options = validate({"model": {"path": str(folder)}, **groups})
    with idle_kernels(), closing(assemble_engine(*open_model(options), options)) as engine:
        settings, prefix = SamplingOptions(max_tokens=2**12, **sampling), likely_tokens(shared, 0)
        for row, own in enumerate(np.random.default_rng(0).integers(shortest, longest, arguments.rows).tolist()):
            prompt = Prompt(np.concatenate([prefix, likely_tokens(own, row + 1)]))
            engine.add_request(prompt, GenerateParams(settings, STOP, f"decode/{row}"))
        while engine.scheduler.waiting:
            engine.step()
        for _ in range(WARM_UP_STEPS):
            engine.step()

        seconds = defaultdict[str, list[float]](list)
        for owner, name in (
            (engine.scheduler, "schedule"),
            (engine.model, "run"),
            (engine, "_update"),
            (engine, "step"),
        ):
            setattr(owner, name, _timed(getattr(owner, name), seconds[name]))
        graphs: Any = engine.model.backend.graphs
        replays, sampled = graphs.replays, engine.sampled_tokens
        for _ in range(arguments.steps):
            engine.step()
        assert graphs.replays - replays == arguments.steps, "a step was not replayed"
        assert engine.sampled_tokens - sampled == arguments.steps * arguments.rows, "a row did not decode"
    return [1000 * value for value in (*map(mean, seconds.values()), max(seconds["step"]))]


def _timed(function: Callable[..., Any], seconds: list[float]) -> Callable[..., Any]:
    def timed(*arguments: Any) -> Any:
        start = time.thread_time()
        result = function(*arguments)
        seconds.append(time.thread_time() - start)
        return result

    return timed


def prefill(arguments: argparse.Namespace, cache: dict[str, Any], questions: int) -> tuple[float, int, int]:
    """Seconds, tokens computed and tokens copied. A round of questions covers twice what the pool holds."""
    options, model = validate({"scheduler": SCHEDULER, "cache": cache}), SimulatedGpu(GPUS[arguments.gpu])
    pool = PagePool(POOL_DOCUMENTS * DOCUMENT_TOKENS // options.cache.page_size, options.cache.page_size)
    manager = open_cache(CacheSizes(pool, 0), model, None, options)  # type: ignore[arg-type]
    with closing(Engine(model, manager, options.scheduler, overlap_scheduling=True)) as engine:  # type: ignore[arg-type]
        together, seeds = 2 * POOL_DOCUMENTS, counting(arguments.documents)
        documents, params = range(arguments.documents), GenerateParams(SamplingOptions(max_tokens=1), STOP)
        start = time.perf_counter()
        for first, _ in product(documents[::together], range(questions)):
            for document in documents[first : first + together]:
                tokens = likely_tokens(DOCUMENT_TOKENS, document), likely_tokens(12, next(seeds))
                engine.add_request(Prompt(np.concatenate(tokens)), params)
                while not engine.wants_rows:
                    engine.step()
        while engine.busy:
            engine.step()
        return time.perf_counter() - start, engine.prefill_tokens, model.tokens_read


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=["decode", "tiers"], default=["decode", "tiers"])
    parser.add_argument("--rows", type=count, default=SCHEDULER["max_running"])
    parser.add_argument("--steps", type=count, default=200)
    parser.add_argument("--documents", type=count, default=96, help=f"of {DOCUMENT_TOKENS:,} tokens each")
    parser.add_argument("--gpu", choices=GPUS, default="H100", help="the one simulated for the tiers")
    parser.add_argument("--rounds", type=count, default=3)
    arguments = parser.parse_args()
    if arguments.rows > SCHEDULER["max_running"] or arguments.steps > 2**9:
        parser.error(f"the pool holds at most {SCHEDULER['max_running']:,} rows for {2**9} steps")

    gc.freeze()  # as the command line does
    gc.set_threshold(10_000)
    if "decode" in arguments.cases:
        print(
            f"\n| {arguments.rows:,} rows, ms | Prompt tokens | Schedule | Plan and launch | Outputs | Step | Worst |"
        )
        print("|---|---|--:|--:|--:|--:|--:|")
        for (name, sampling), (prompts, lengths) in product(SAMPLINGS.items(), PROMPTS.items()):
            figures = " | ".join(f"{value:.2f}" for value in decode_step(arguments, lengths, sampling))
            print(f"| {name} | {prompts} | {figures} |")
    for questions in (1, 2) if "tiers" in arguments.cases else ():
        runs = {
            name: [prefill(arguments, cache, questions) for _ in range(arguments.rounds)]
            for name, cache in TIERS.items()
        }
        seconds = {name: median(run[0] for run in rounds) for name, rounds in runs.items()}
        job = "no prefix returns" if questions == 1 else "each document returns once, unsorted"
        print(f"\n| Host tier, {arguments.gpu}; {job} | Seconds | Cost | Tokens computed | Tokens copied |")
        print("|---|--:|--:|--:|--:|")
        for name, ((_, computed, copied), *_) in runs.items():
            cost = seconds[name] / seconds["None"] - 1
            print(f"| {name} | {seconds[name]:.2f} | {cost:+.1%} | {computed:,} | {copied:,} |")


if __name__ == "__main__":
    main()
