"""Times OpenVINO's SmolVLM on the job given as JSON on standard input, and prints the result as JSON.

OpenVINO GenAI does not take this model, so optimum-intel generates. It would encode a picture again for each row, so
the encoder is run here, at a fixed shape and once for each file.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import openvino
import torch
from openvino_export import VARIANTS, exported
from optimum.intel import OVModelForVisualCausalLM
from transformers import AutoTokenizer, Idefics3ImageProcessor
from transformers.image_utils import load_image

ENCODER_FILE = "openvino_vision_embeddings_model.xml"


class Encoder:
    def __init__(self, folder: Path, config: Any, properties: dict[str, str]) -> None:
        self._processor = Idefics3ImageProcessor.from_pretrained(folder, do_image_splitting=False)
        side, core = config.image_size // config.patch_size, openvino.Core()
        self._patches = {
            "patch_attention_mask": np.ones((1, side, side), bool),
            "patch_position_ids": np.arange(side**2)[None],
        }
        model = core.read_model(folder / ENCODER_FILE)
        shapes = {name: list(array.shape) for name, array in self._patches.items()}
        model.reshape(shapes | {"pixel_values": [1, 3, config.image_size, config.image_size]})
        self._queue = openvino.AsyncInferQueue(core.compile_model(model, "CPU", properties))

    def encode(self, paths: set[str]) -> dict[str, torch.Tensor]:
        """A picture is decoded while those before it are encoded."""
        found = {}
        self._queue.set_callback(lambda request, path: found.update({path: request.output_tensors[0].data.copy()}))
        for path in paths:
            pixels = self._processor(load_image(path), return_tensors="np")["pixel_values"][0]
            self._queue.start_async(self._patches | {"pixel_values": pixels}, path)
        self._queue.wait_all()
        return {path: torch.from_numpy(embeddings) for path, embeddings in found.items()}


def generate(model: Any, tokenizer: Any, prompts: list[str], embeddings: torch.Tensor, tokens: int) -> torch.Tensor:
    tile = f"<fake_token_around_image><global-img>{'<image>' * embeddings.shape[1]}<fake_token_around_image>"
    chats = [[{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}] for text in prompts]
    texts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    inputs = tokenizer([text.replace("<image>", tile) for text in texts], padding=True, return_tensors="pt")
    model.get_vision_embeddings = lambda pixel_values, input_ids, **_: embeddings if input_ids.shape[1] > 1 else None
    output = model.generate(
        **inputs, pixel_values=embeddings, max_new_tokens=tokens, do_sample=False, eos_token_id=None
    )
    return torch.as_tensor(output[:, inputs["input_ids"].shape[1] :])


def main(job: dict[str, Any]) -> None:
    weights, properties = VARIANTS[job["variant"]]
    folder = exported(job["model"], weights, job["scratch"], "image-text-to-text", ENCODER_FILE)
    torch.set_num_threads(1)  # or its idle threads spin against OpenVINO's
    model = OVModelForVisualCausalLM.from_pretrained(folder, ov_config=properties, compile=False)
    encoder = Encoder(folder, model.config.vision_config, properties | {"NUM_STREAMS": str(job["streams"])})
    tokenizer = AutoTokenizer.from_pretrained(job["model"], padding_side="left")

    def answer(rows: list[dict[str, str]], tokens: int) -> list[list[int]]:
        pictures, answers = encoder.encode({row["image"] for row in rows}), []
        for at in range(0, len(rows), job["rows_in_flight"]):
            batch = rows[at : at + job["rows_in_flight"]]
            embeddings = torch.cat([pictures[row["image"]] for row in batch])
            answers += generate(model, tokenizer, [row["prompt"] for row in batch], embeddings, tokens).tolist()
        return answers

    rows = sorted(job["prompts"], key=lambda row: len(tokenizer.encode(row["prompt"])))  # the least padding
    answer([rows[0], rows[-1]], 4)
    start = time.perf_counter()
    answers = answer(rows, job["tokens"])
    seconds, generated = time.perf_counter() - start, sum(map(len, answers))
    print(json.dumps({"seconds": seconds, "generated_tokens": generated, "texts": tokenizer.batch_decode(answers)}))


if __name__ == "__main__":
    main(json.load(sys.stdin))
