"""Times transformers' `generate` on the job given as JSON on standard input, and prints the result as JSON."""

import json
import sys
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM

DEVICES = {"cpu": "cpu", "cuda": "cuda", "metal": "mps"}


def load_model(job: dict[str, Any]) -> Any:
    model: Any = AutoModelForCausalLM.from_pretrained(job["model"], dtype=job["variant"])
    return model.to(DEVICES[job["hardware"]])


def generate_batch(model: Any, prompts: list[list[int]], tokens: int) -> int:
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=model.device)
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=model.device)
    output = model.generate(ids, attention_mask=mask, max_new_tokens=tokens, do_sample=False, eos_token_id=None)
    torch.get_device_module(model.device).synchronize()  # a GPU may still be at work
    return int(output[:, width:].numel())


def generate(model: Any, prompts: list[list[int]], tokens: int, job: dict[str, Any]) -> dict[str, float]:
    start, size = time.perf_counter(), job["rows_in_flight"]
    generated = sum(generate_batch(model, prompts[at : at + size], tokens) for at in range(0, len(prompts), size))
    return {"seconds": time.perf_counter() - start, "generated_tokens": generated}


def main(job: dict[str, Any]) -> None:
    model = load_model(job)
    generate_batch(model, [job["warm_up"], job["warm_up"][:32]], 4)  # two lengths, to reach the masked kernels
    prompts = sorted(job["prompts"], key=len)  # for the least padding
    print(json.dumps(generate(model, prompts, job["tokens"], job)))


if __name__ == "__main__":
    main(json.load(sys.stdin))
