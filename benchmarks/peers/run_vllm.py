"""Times vLLM, with its default settings, on the job given as JSON on standard input, and prints the result as JSON."""

import json
import os
import sys
import time
from typing import Any

# vLLM would otherwise report its use, and find its own address by way of a public one.
ON_THIS_MACHINE = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
MEMORY_SHARE = 0.8  # of the GPU's whole memory. vLLM will not start if a desktop has taken some of its share


def load_model(job: dict[str, Any]) -> Any:
    os.environ.update(ON_THIS_MACHINE)
    from vllm import LLM

    return LLM(
        model=job["model"],
        dtype=job["variant"],
        max_model_len=job["context"] + 1,
        gpu_memory_utilization=MEMORY_SHARE,
        enable_prefix_caching=True,
        skip_tokenizer_init=True,
    )


def generate(model: Any, prompts: list[list[int]], tokens: int, job: dict[str, Any]) -> dict[str, float]:
    from vllm import SamplingParams

    settings = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False)
    start = time.perf_counter()
    outputs = model.generate([{"prompt_token_ids": prompt} for prompt in prompts], settings, use_tqdm=False)
    generated = sum(len(output.outputs[0].token_ids) for output in outputs)
    return {"seconds": time.perf_counter() - start, "generated_tokens": generated}


def main(job: dict[str, Any]) -> None:
    model = load_model(job | {"context": max(map(len, [job["warm_up"], *job["prompts"]])) + job["tokens"] + 4})
    generate(model, [job["warm_up"], job["warm_up"][:32]], 4, job)
    print(json.dumps(generate(model, job["prompts"], job["tokens"], job)))


if __name__ == "__main__":
    main(json.load(sys.stdin))
