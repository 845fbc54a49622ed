"""Measures the general route's peak memory against the size of a bfloat16 checkpoint, which has random weights."""

import json
import subprocess
import sys
import tempfile
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = {
    "vocab_size": 49152,
    "hidden_size": 1024,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "eos_token_id": 2,
}
SHAPES: dict[str, tuple[str, dict[str, Any]]] = {
    "Dense": ("olmo2", {"intermediate_size": 4096}),
    "Dense, tied head": ("olmo2", {"intermediate_size": 4096, "tie_word_embeddings": True}),
    "MoE": ("olmoe", {"intermediate_size": 256, "num_experts": 16, "num_experts_per_tok": 4}),
}
LEAST = "olmo2", {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}


def measure(model_type: str, sizes: dict[str, Any], overrides: list[str]) -> tuple[int, dict[str, Any]]:
    """The checkpoint's bytes, and the metrics of a short job in a process of its own."""
    with tempfile.TemporaryDirectory() as scratch:
        model, result = Path(scratch, "model"), Path(scratch, "result")
        torch.manual_seed(0)
        config = AutoConfig.for_model(model_type, **SIZES | sizes)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(model)
        AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(model)
        job = [f"model={model}", f"output.path={result}", "hardware=cpu", "dataset.limit=4", "sampling.max_tokens=16"]
        subprocess.run([sys.executable, "-m", "pipeline", *job, *overrides], check=True, stdout=subprocess.DEVNULL)
        return (model / "model.safetensors").stat().st_size, json.loads((result / "metrics.json").read_text())


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="options of the job, such as hardware.threads=1")
    overrides = parser.parse_args().overrides
    libraries = measure(*LEAST, overrides)[1]["peak_memory_bytes"]
    print(f"With a model of almost no weights, the job peaks at {libraries / 1e6:.0f} MB.\n")
    print("| | Checkpoint, MB | Peak beyond that, MB | Times the checkpoint | Start-up, s | Run, s |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, shape in SHAPES.items():
        size, metrics = measure(*shape, overrides)
        peak, seconds = (
            metrics["peak_memory_bytes"] - libraries,
            "{startup_seconds:.1f} | {run_seconds:.1f}".format(**metrics),
        )
        print(f"| {name} | {size / 1e6:.0f} | {peak / 1e6:.0f} | {peak / size:.2f} | {seconds} |", flush=True)


if __name__ == "__main__":
    main()
