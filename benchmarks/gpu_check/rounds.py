"""Times the workloads' shapes on one engine. Every engine gets the same rows and the same treatment."""

import time
from collections.abc import Callable

from benchmarks.gpu_check.journal import Journal
from benchmarks.gpu_check.plan import Plan
from benchmarks.workloads import SHAPES

# Generates so many tokens after each prompt, and returns `seconds` and `generated_tokens`, as the scripts in peers/ do.
Generate = Callable[[list[list[int]], int], dict[str, float]]
SPARE_SECONDS = 5


def time_workloads(engine: str, generate: Generate, journal: Journal, plan: Plan, deadline: float) -> None:
    """The first round pays for compiling. The others run if there is time, on new tokens that no cache has seen."""
    last: dict[str, float] = {}
    for seed, (name, shape) in enumerate(list(SHAPES.items()) * plan.rounds):
        if name in last and time.time() + last[name] + SPARE_SECONDS > deadline:
            continue
        prompts = shape.token_rows(shape.rows // plan.divisor, plan.config["vocab_size"], seed)
        result = generate(prompts, shape.tokens_to_generate)
        if result["generated_tokens"] != (expected := len(prompts) * shape.tokens_to_generate):
            raise RuntimeError(f"{engine} generated {result['generated_tokens']} tokens of {name}, and not {expected}")
        last[name] = result["seconds"]
        journal.add("time", engine=engine, workload=name, seconds=last[name])
