"""Times mlx-lm's batch generation on the job given as JSON on standard input, and prints the result as JSON."""

import json
import sys
import time
from itertools import takewhile
from typing import Any

import mlx.core as mx
from mlx_lm.generate import BatchGenerator
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load, quantize_model

BITS = {"int8": 8, "int4": 4}


def prefill_shared(model: Any, prompts: list[list[int]]) -> tuple[int, Any]:
    """mlx-lm does not look for shared prefixes, but a user can compute one and give its cache to every row."""
    columns = zip(*(prompt[:-1] for prompt in prompts), strict=False)
    shared = [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]
    cache = make_prompt_cache(model)
    if shared:
        model(mx.array([shared]), cache=cache)
        mx.eval([layer.state for layer in cache])
    return len(shared), cache


def generate(model: Any, prompts: list[list[int]], tokens: int, job: dict[str, Any]) -> dict[str, float]:
    """What `batch_generate` does, without stop tokens and without making text."""
    start, generated = time.perf_counter(), 0
    generator: Any = BatchGenerator(
        model, max_tokens=tokens, completion_batch_size=job["rows_in_flight"], prefill_batch_size=job["prefill_rows"]
    )
    if job["variant"] == "shared-prefix":
        shared, cache = prefill_shared(model, prompts)
        generator.insert([prompt[shared:] for prompt in prompts], caches=[cache] * len(prompts))
    else:
        generator.insert(prompts)
    while responses := generator.next_generated():
        generated += len(responses)
    seconds = time.perf_counter() - start
    mx.synchronize(generator.stream)  # it starts one step too many, which neither this clock nor the next should count
    return {"seconds": seconds, "generated_tokens": generated}


def load_model(job: dict[str, Any]) -> Any:
    loaded: Any = load(job["model"], return_config=True)
    model, _, config = loaded
    model.set_dtype(getattr(mx, job.get("dtype", "bfloat16" if mx.default_device() == mx.gpu else "float32")))
    if job["variant"] in BITS:
        quantize_model(model, config, group_size=None, bits=BITS[job["variant"]])
    mx.eval(model.parameters())
    return model


def main(job: dict[str, Any]) -> None:
    model = load_model(job)
    generate(model, [job["warm_up"], job["warm_up"][:32]], 4, job)  # two lengths, to reach the masked kernels
    prompts = sorted(job["prompts"], key=len)  # for the least padding
    print(json.dumps(generate(model, prompts, job["tokens"], job)))


if __name__ == "__main__":
    main(json.load(sys.stdin))
