"""Times transformers' `generate` on the job given as JSON on standard input, and prints the result as JSON."""

import json
import sys
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM

DEVICES = {"cpu": "cpu", "cuda": "cuda", "metal": "mps"}


def generate(model: Any, prompts: list[list[int]], tokens: int) -> int:
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=model.device)
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=model.device)
    output = model.generate(ids, attention_mask=mask, max_new_tokens=tokens, do_sample=False, eos_token_id=None)
    torch.get_device_module(model.device).synchronize()  # a GPU may still be at work
    return int(output[:, width:].numel())


def main(job: dict[str, Any]) -> None:
    model: Any = AutoModelForCausalLM.from_pretrained(job["model"], dtype=job["variant"])
    model.to(DEVICES[job["hardware"]])
    prompts, size = sorted(job["prompts"], key=len), job["rows_in_flight"]  # by length, for the least padding
    generate(model, [job["warm_up"], job["warm_up"][:32]], 4)  # two lengths, to reach the masked kernels
    start = time.perf_counter()
    generated = sum(generate(model, prompts[at : at + size], job["tokens"]) for at in range(0, len(prompts), size))
    print(json.dumps({"seconds": time.perf_counter() - start, "generated_tokens": generated}))


if __name__ == "__main__":
    main(json.load(sys.stdin))
