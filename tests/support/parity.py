"""A tiny checkpoint for each family and feature, and how far an engine is from transformers on it."""

import torch

from tests.support.checkpoints import reference_logprobs, reference_model, save_tiny
from tests.support.engines import branching_prompts, generate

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
    "qwen3_moe": {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 40, "mlp_only_layers": [1]},
    "mixtral": {"num_local_experts": 4, "intermediate_size": 48, "sliding_window": 19},
    "gemma3_text": {
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        "sliding_window": 19,
        "query_pre_attn_scalar": 200,
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "rope_theta": 900.0, "factor": 3.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
        },
    },
}


def save_named(name, folder, **settings):
    return save_tiny(folder, name.split()[0], **MODELS[name] | settings)


def logprob_errors(engine, path, prompts=PROMPTS, tokens=12):
    """Of the chosen and the top tokens, and how far below transformers' first choice each chosen one is."""
    reference, errors = reference_model(path), []
    for prompt, (sample,) in zip(prompts, generate(engine, prompts, tokens), strict=True):
        rows = reference_logprobs(reference, prompt, sample.generated)
        assert len(rows) == tokens
        for choice, logprobs in zip(sample.choices, rows, strict=True):
            errors += [logprobs.max() - logprobs[choice.token], abs(logprobs[choice.token] - choice.logprob)]
            errors += [abs(logprobs[token] - logprob) for token, logprob in choice.top]
    return torch.stack(errors)


def largest_error(engine, path):
    return logprob_errors(engine, path).max().item()
