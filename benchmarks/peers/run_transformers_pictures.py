"""Times transformers' SmolVLM on the job given as JSON on standard input, and prints the result as JSON."""

import json
import sys
import time
from typing import Any

import torch
from transformers import AutoModelForImageTextToText, AutoTokenizer, Idefics3Processor
from transformers.image_utils import load_image
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

DEVICES = {"cpu": "cpu", "cuda": "cuda", "metal": "mps"}


def load_processor(name: str, config: Any) -> Any:
    """From its parts, because the default image processor needs torchvision."""
    pictures = Idefics3ImageProcessorPil.from_pretrained(name, do_image_splitting=False)
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    side = config.vision_config.image_size // config.vision_config.patch_size // config.scale_factor
    return Idefics3Processor(pictures, tokenizer, image_seq_len=side**2)


def generate(model: Any, processor: Any, rows: list[dict[str, str]], tokens: int) -> int:
    chats = [[{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": r["prompt"]}]}] for r in rows]
    texts = processor.tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    images = [[load_image(row["image"])] for row in rows]
    inputs = processor(text=texts, images=images, padding=True, return_tensors="pt").to(model.device, model.dtype)
    output = model.generate(**inputs, max_new_tokens=tokens, do_sample=False, eos_token_id=None)
    torch.get_device_module(model.device).synchronize()  # a GPU may still be at work
    return int(output[:, inputs["input_ids"].shape[1] :].numel())


def main(job: dict[str, Any]) -> None:
    model = AutoModelForImageTextToText.from_pretrained(job["model"], dtype=job["variant"], attn_implementation="sdpa")
    model.to(DEVICES[job["hardware"]])
    processor, size = load_processor(job["model"], model.config), job["rows_in_flight"]
    rows = sorted(job["prompts"], key=lambda row: len(processor.tokenizer.encode(row["prompt"])))  # the least padding
    generate(model, processor, [rows[0], rows[-1]], 4)  # two lengths, to reach the masked kernels
    start = time.perf_counter()
    generated = sum(generate(model, processor, rows[at : at + size], job["tokens"]) for at in range(0, len(rows), size))
    print(json.dumps({"seconds": time.perf_counter() - start, "generated_tokens": generated}))


if __name__ == "__main__":
    main(json.load(sys.stdin))
