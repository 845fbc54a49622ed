"""Times transformers' `generate` on the job given as JSON on standard input, and prints the result as JSON."""

import json
import sys
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM


def generate(model: Any, prompts: list[list[int]], tokens: int) -> int:
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
    output = model.generate(ids, attention_mask=mask, max_new_tokens=tokens, do_sample=False, eos_token_id=None)
    return int(output[:, width:].numel())


def main(job: dict[str, Any]) -> None:
    model = AutoModelForCausalLM.from_pretrained(job["model"], dtype=job["variant"])
    prompts, size = sorted(job["prompts"], key=len), job["rows_in_flight"]  # by length, for the least padding
    generate(model, [job["warm_up"]], 4)
    start = time.perf_counter()
    generated = sum(generate(model, prompts[at : at + size], job["tokens"]) for at in range(0, len(prompts), size))
    print(json.dumps({"seconds": time.perf_counter() - start, "generated_tokens": generated}))


if __name__ == "__main__":
    main(json.load(sys.stdin))
