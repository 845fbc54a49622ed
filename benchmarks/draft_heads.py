"""What a draft head costs while steps are full, and so nothing is drafted. The weights are random.

An engine with the head and one without take the same steps in turns, so that a drift in speed falls on both.
"""

import json
import random
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.random_model import save_quickly, write_weights
from benchmarks.shapes import QWEN3_0_6B, QWEN3_5_0_8B

SHAPES = {"mtp": ("qwen3.5-0.8b", QWEN3_5_0_8B), "eagle": ("qwen3-0.6b", QWEN3_0_6B)}
SMALL = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 4}
DRAFT_VOCABULARY = 32_000
ROWS, PROMPT_TOKENS, ANSWER_TOKENS, CHUNK_TOKENS = 32, 32, 24, 256


def compare_full_steps(methods: list[str], precision: str, is_small: bool) -> None:
    print(
        "| `speculation=` | Shape | Steps | Seconds without | Seconds with | Cost | Cost in the median step | Drafted |"
    )
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    for method in methods:
        name, shape = ("small", SHAPES[method][1] | SMALL) if is_small else SHAPES[method]
        with tempfile.TemporaryDirectory() as folder:
            model, speculation = _save(method, shape, Path(folder))
            engines = [_open(model, precision, options) for options in ({}, speculation)]
            without, with_head = _step_seconds(engines, shape["vocab_size"])
        typical = median(ours / theirs for ours, theirs in zip(with_head, without, strict=True))
        print(
            f"| {method} | {name} | {len(without)} | {sum(without):.2f} | {sum(with_head):.2f} "
            f"| {sum(with_head) / sum(without) - 1:+.1%} | {typical - 1:+.1%} | {engines[1].counts()['draft_tokens']} |"
        )
        for engine in engines:
            engine.close()


def _save(method: str, shape: dict[str, Any], folder: Path) -> tuple[Path, dict[str, str]]:
    """The model, and the speculation options of its head."""
    hidden, size = shape["hidden_size"], shape["head_dim"]
    norms = "input_layernorm", "post_attention_layernorm"
    if method == "mtp":
        head = {f"mtp.layers.0.{name}": like for name, like in _layer(shape, hidden, 2, norms).items()}
        head |= {f"mtp.layers.0.self_attn.{name}": (size,) for name in ("q_norm", "k_norm")}
        head |= {f"mtp.{name}": (hidden,) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
        return save_quickly(shape, folder, _parameters(head | {"mtp.fc": (hidden, 2 * hidden)})), {"method": method}

    drafted = min(DRAFT_VOCABULARY, shape["vocab_size"] // 2)
    head = {f"midlayer.{name}": like for name, like in _layer(shape, 2 * hidden, 1, (*norms, "hidden_norm")).items()}
    head |= {"fc": (hidden, 3 * hidden), "norm": (hidden,), "lm_head": (drafted, hidden)}
    config = shape | {"model_type": "llama", "num_hidden_layers": 1, "draft_vocab_size": drafted}
    (own := folder / "head").mkdir()
    (own / "config.json").write_text(json.dumps(config))
    write_weights(_parameters(head | {"d2t": (drafted,)}), 0.02, own / "model.safetensors")
    return save_quickly(shape, folder / "model"), {"method": method, "model": str(own)}


def _layer(shape: dict[str, Any], inputs: int, query_parts: int, norms: tuple[str, ...]) -> dict[str, tuple[int, ...]]:
    hidden, inner = shape["hidden_size"], shape["intermediate_size"]
    queries, keys = (shape[heads] * shape["head_dim"] for heads in ("num_attention_heads", "num_key_value_heads"))
    return {
        "self_attn.q_proj": (query_parts * queries, inputs),
        "self_attn.k_proj": (keys, inputs),
        "self_attn.v_proj": (keys, inputs),
        "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
        **dict.fromkeys(norms, (hidden,)),
    }


def _parameters(shapes: dict[str, tuple[int, ...]]) -> dict[str, Any]:
    import torch

    names = (module if module == "d2t" else f"{module}.weight" for module in shapes)
    return {name: torch.empty(shape, device="meta") for name, shape in zip(names, shapes.values(), strict=True)}


def _open(model: Path, precision: str, speculation: dict[str, str]) -> Any:
    from pipeline.config.validate import validate
    from pipeline.engine.assemble import assemble_engine
    from pipeline.engine.model_loader import open_model

    groups = {"model": {"path": str(model), "precision": precision}, "speculation": speculation}
    options = validate(groups | {"scheduler": {"max_running": ROWS, "chunk_tokens": CHUNK_TOKENS}})
    return assemble_engine(*open_model(options), options, models=2)


def _step_seconds(engines: list[Any], vocabulary_size: int) -> list[list[float]]:
    """The time of each step of each engine. The first is left out, since it also prepares the greedy head."""
    from pipeline.core.options import SamplingOptions
    from pipeline.engine.params import GenerateParams, Prompt, StopConditions

    rng, seconds = random.Random(0), [list[float]() for _ in engines]
    params = GenerateParams(SamplingOptions(max_tokens=ANSWER_TOKENS), StopConditions(2**20))
    for _ in range(ROWS):
        tokens = rng.choices(range(vocabulary_size), k=PROMPT_TOKENS)
        for engine in engines:
            engine.add_request(Prompt(tokens), params)
    turns = list(zip(engines, seconds, strict=True))
    while all(engine.busy for engine in engines):
        turns.reverse()
        for engine, times in turns:
            start = time.perf_counter()
            engine.step()
            times.append(time.perf_counter() - start)
    return [times[1:] for times in seconds]
