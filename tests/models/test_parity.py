"""Tokens and logprobs equal those of transformers in float32."""

from dataclasses import replace

import prefold_native
import pytest
import torch
from transformers import AutoTokenizer

import pipeline
from pipeline.backends.protocol import Rotary
from tests.support.checkpoints import REAL_MODEL, reference_logprobs, reference_model, save_tiny
from tests.support.engines import branching_prompts, generate, open_engine

BOUND = 5e-4
PROMPTS = branching_prompts(5, seed=2)


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **parameters}}


ORIGINAL = {"original_max_position_embeddings": 128}
WINDOWED = {"use_sliding_window": True, "sliding_window": 19, "max_window_layers": 1}
MODELS = {
    "llama": {},
    "llama tied": {"tie_word_embeddings": True},
    "llama biases": {"attention_bias": True, "mlp_bias": True},
    "llama one head each": {"num_key_value_heads": 6},
    "llama bfloat16": {"dtype": torch.bfloat16},
    "llama float16": {"dtype": torch.float16},
    "llama shards": {"shard_size": "100KB"},
    "llama linear": rope("linear", factor=3.0),
    "llama dynamic": rope("dynamic", factor=3.0),
    "llama llama3": rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL),
    "llama yarn": rope("yarn", factor=8.0, **ORIGINAL),
    "llama longrope": rope("longrope", short_factor=[1.5] * 12, long_factor=[4.0] * 12, factor=8.0, **ORIGINAL),
    "mistral": {"sliding_window": 19},
    "qwen2": {},
    "qwen2 windows": WINDOWED,
    "qwen3": {},
    "qwen3 windows": WINDOWED | {"attention_bias": True},
}


def largest_error(engine, path):
    reference, errors = reference_model(path), []
    for prompt, (sample,) in zip(PROMPTS, generate(engine, PROMPTS, 12), strict=True):
        rows = reference_logprobs(reference, prompt, sample.generated)
        for choice, logprobs in zip(sample.choices, rows, strict=True):
            errors += [logprobs.max() - logprobs[choice.token], abs(logprobs[choice.token] - choice.logprob)]
            errors += [abs(logprobs[token] - logprob) for token, logprob in choice.top]
    return max(errors).item()


def open_tiny(name, folder):
    save_tiny(folder, name.split()[0], **MODELS[name])
    return open_engine(folder, cache={"dtype": "float32"}, scheduler={"chunk_tokens": 50})


@pytest.mark.parametrize("name", MODELS)
def test_tiny_checkpoints(name, tmp_path):
    assert largest_error(open_tiny(name, tmp_path), tmp_path) < BOUND


@pytest.mark.parametrize("instruction_set", prefold_native.instruction_sets())
def test_every_instruction_set(tiny, instruction_set):
    engine = open_engine(tiny, cache={"dtype": "float32"}, hardware={"instruction_set": instruction_set})
    assert instruction_set in engine.model.backend.device
    assert largest_error(engine, tiny) < BOUND


def unscaled_rotary(model):
    model.architecture = replace(model.architecture, rotary=Rotary(tuple(500 ** (-i / 12) for i in range(12))))


def wider_windows(model):
    model.layers = [
        replace(layer, attention=replace(layer.attention, window=layer.attention.window and 20))
        for layer in model.layers
    ]


def no_head_norms(model):
    model.layers = [replace(layer, key_norm=None) for layer in model.layers]


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        *((f"llama {kind}", unscaled_rotary) for kind in ("linear", "llama3", "yarn", "longrope")),
        ("mistral", wider_windows),
        ("qwen2 windows", wider_windows),
        ("qwen3", no_head_norms),
    ],
)
def test_the_bound_catches_a_broken_feature(name, damage, tmp_path):
    engine = open_tiny(name, tmp_path)
    damage(engine.model)
    assert largest_error(engine, tmp_path) > 100 * BOUND


@pytest.mark.parametrize(
    ("precision", "largest", "mean"), [("full", 0.05, 0.002), ("int16", 0.05, 0.003), ("int8", 1.5, 0.08)]
)
def test_a_real_model_from_file_to_table(precision, largest, mean, write_rows, tmp_path):
    """At int8 the worst token varies threefold between instruction sets, so there the mean is the tight bound."""
    questions = ["What is 17 + 25?", "Name three rivers in Europe.", "Übersetze 'naïve 猫' ins Englische, 1234 mal."]
    rows = [{"messages": [{"role": "user", "content": question}]} for question in questions]
    settings = ["sampling.max_tokens=24", "sampling.logprobs=0", f"model.precision={precision}"]
    result = pipeline.run(write_rows(rows), ["model=smollm2_135m", f"output.path={tmp_path}/result", *settings])

    tokenizer, reference, errors = AutoTokenizer.from_pretrained(REAL_MODEL), reference_model(REAL_MODEL), []
    for row in result.table.to_pylist():
        prompt = tokenizer.apply_chat_template(row["messages"], add_generation_prompt=True)["input_ids"]
        tokens = row["generated_tokens"]
        assert row["num_input_tokens"] == len(prompt)
        assert row["generated_text"] == tokenizer.decode(tokens, skip_special_tokens=True)
        logprobs = reference_logprobs(reference, prompt, tokens)
        chosen = logprobs[range(len(tokens)), tokens]
        assert (logprobs.max(-1).values - chosen).max() < largest
        errors += (chosen - torch.tensor(row["logprobs"])).abs().tolist()
    assert max(errors) < largest
    assert sum(errors) / len(errors) < mean
