"""Saves a random model with the shape of a real one, and prints its folder. It has SmolLM2's tokenizer."""

from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from benchmarks.random_model import random_shaped
from benchmarks.workloads import MODEL, SCRATCH

QWEN3_0_6B: dict[str, Any] = {
    "model_type": "qwen3",
    "vocab_size": 151_936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
QWEN3_5_0_8B: dict[str, Any] = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248_320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
}
QWEN3_4B = QWEN3_0_6B | {
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
}
QWEN3_1_7B = QWEN3_0_6B | {"hidden_size": 2048, "intermediate_size": 6144}
QWEN3_8B = QWEN3_4B | {"hidden_size": 4096, "intermediate_size": 12288, "tie_word_embeddings": False}
SHAPES = {"qwen3-0.6b": QWEN3_0_6B, "qwen3-4b": QWEN3_4B, "qwen3.5-0.8b": QWEN3_5_0_8B}


def shaped(name: str) -> Path:
    return random_shaped(SHAPES[name], MODEL, SCRATCH / name)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    print(shaped(parser.parse_args().shape))


if __name__ == "__main__":
    main()
