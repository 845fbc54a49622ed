"""A tiny checkpoint for each family and feature, and how far an engine is from transformers on it."""

from copy import deepcopy

import torch

from tests.support.checkpoints import VOCABULARY, reference_logprobs, reference_model, save_tiny
from tests.support.engines import branching_prompts, generate

PROMPTS = branching_prompts(5, seed=2)


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **parameters}}


ORIGINAL = {"original_max_position_embeddings": 128}
WINDOWED = {"use_sliding_window": True, "sliding_window": 19, "max_window_layers": 1}
DEEPSEEK = {"head_dim": None, "num_key_value_heads": 6, "kv_lora_rank": 28, "qk_rope_head_dim": 12, "v_head_dim": 20}
DEEPSEEK |= {"qk_nope_head_dim": 16, "first_k_dense_replace": 1, "moe_intermediate_size": 32, "n_routed_experts": 12}
DEEPSEEK |= {"num_experts_per_tok": 3, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.7}
LLAMA4 = {"intermediate_size": 48, "intermediate_size_mlp": 100, "num_local_experts": 4, "no_rope_layer_interval": 2}
LLAMA4 |= {"attention_chunk_size": 21, "floor_scale": 16, "attn_scale": 0.4, "moe_layers": [0, 2]}
ALTERNATING = {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"], "sliding_window": 19}
# These have the keys of the published configs, which are not all those that transformers saves.
GEMMA4 = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 19}
GEMMA4 |= {"global_head_dim": 32, "final_logit_softcapping": 4.0}
GEMMA4_LARGE = GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0}
PHI4_ROPE = {"type": "longrope", "short_factor": [1.5] * 6, "long_factor": [2.0, 3.0, 4.0, 5.0, 6.0, 7.0]}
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
    "deepseek_v2": DEEPSEEK | {"q_lora_rank": None, "topk_method": "group_limited_greedy", "n_shared_experts": 2},
    "deepseek_v3": DEEPSEEK
    | {"q_lora_rank": 40, "attention_bias": True}
    | rope("yarn", factor=8.0, mscale=0.7, mscale_all_dim=0.9, **ORIGINAL),
    "llama4_text": LLAMA4 | {"num_experts_per_tok": 2, "attention_bias": True},
    "gemma2": ALTERNATING
    | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0, "query_pre_attn_scalar": 200},
    "gemma4_text small": GEMMA4
    | {"num_hidden_layers": 5, "layer_types": ["sliding_attention", *GEMMA4["layer_types"] * 2]}
    | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
    | {"hidden_size_per_layer_input": 12, "vocab_size_per_layer_input": VOCABULARY},
    "gemma4_text dense": GEMMA4_LARGE | {"attention_bias": True},
    "gemma4_text experts": GEMMA4_LARGE
    | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 40},
    "gemma4_unified_text": GEMMA4_LARGE,
    # Its experts are square, as in the published models.
    "gpt_oss": ALTERNATING
    | {"intermediate_size": 72, "num_local_experts": 6, "num_experts_per_tok": 2, "swiglu_limit": 2.0}
    | rope("yarn", factor=8.0, truncate=False, **ORIGINAL),
    "granite": {"attention_multiplier": 0.07, "embedding_multiplier": 3.0, "mlp_bias": True}
    | {"logits_scaling": 1.5, "residual_multiplier": 0.5},
    "ministral": ALTERNATING,
    "ministral3": rope("yarn", factor=32.0, original_max_position_embeddings=32, llama_4_scaling_beta=0.4),
    "phi3": {"sliding_window": 19, "pad_token_id": 0},
    "phi3 longrope": {"head_dim": None, "hidden_size": 96, "pad_token_id": 0, "tie_word_embeddings": True}
    | {"partial_rotary_factor": 0.75, "rope_scaling": PHI4_ROPE, **ORIGINAL},
    "smollm3": {"no_rope_layer_interval": 2, "pad_token_id": 0},
}

NO_HEADS = dict.fromkeys(["head_dim", "num_key_value_heads"])
# Not built in. The first kind runs on our pages, and the second in plain batches.
GENERAL = {
    "gpt2": NO_HEADS | {"hidden_size": 96},
    "gpt_neox": NO_HEADS | {"hidden_size": 96},
    "opt": NO_HEADS | {"ffn_dim": 100, "word_embed_proj_dim": 40, "hidden_size": 66},
    "starcoder2": {"sliding_window": 19},
    "hyperclovax": {"attention_multiplier": 0.07, "logits_scaling": 1.5, "residual_multiplier": 0.5},
    "olmoe": {"head_dim": None, "num_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 48},
}
PLAIN = {
    "mamba": {"state_size": 4},
    "jamba": {"head_dim": None, "attn_layer_period": 2, "attn_layer_offset": 1, "mamba_d_state": 4}
    | {"num_experts": 1, "num_experts_per_tok": 1, "use_mamba_kernels": False},
    "bloom": NO_HEADS,
    "rwkv": {"attention_hidden_size": 72},
}


def save_named(name, folder, **settings):
    return save_tiny(folder, name.split()[0], **deepcopy((MODELS | GENERAL | PLAIN)[name] | settings))


def logprob_errors(engine, path, prompts=PROMPTS, tokens=12):
    """Of the chosen and the top tokens, and how far below transformers' first choice each chosen one is."""
    reference, errors = reference_model(path), []
    for prompt, (sample,) in zip(prompts, generate(engine, prompts, tokens), strict=True):
        rows = reference_logprobs(reference, prompt, sample.generated)
        assert len(rows) == tokens
        for output, logprobs in zip(sample.outputs, rows, strict=True):
            errors += [logprobs.max() - logprobs[output.token], abs(logprobs[output.token] - output.logprob)]
            errors += [abs(logprobs[token] - logprob) for token, logprob in output.top]
    return torch.stack(errors)


def largest_error(engine, path):
    return logprob_errors(engine, path).max().item()


def largest_error_of_forks(engine, path, prompts, tokens=10):
    """Of two samples of each prompt, which part ways after it."""
    reference, errors = reference_model(path), []
    for prompt, samples in zip(prompts, generate(engine, prompts, tokens, n=2, temperature=1.0), strict=True):
        assert samples[0].generated != samples[1].generated
        for sample in samples:
            expected = reference_logprobs(reference, prompt, sample.generated)[range(tokens), sample.generated]
            errors.append(expected - torch.tensor([output.logprob for output in sample.outputs]))
    return torch.stack(errors).abs().max().item()
