"""A tiny checkpoint of any type in transformers, from its default config. Sizes shrink by their keys' names."""

import re
from copy import deepcopy

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from tests.support.checkpoints import IMAGE, VOCABULARY, byte_tokenizer

IMAGE_TEXT_TYPES = sorted(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
TEXT_TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() - {*IMAGE_TEXT_TYPES, "whisper"})  # which takes no text
MAX_WEIGHTS = 70_000_000
LAYERS, HEADS, SPECIAL_TOKENS = 4, 2, 57

WIDTH_KEYS = ("embed_dim", "hidden_size", "d_model", "n_embd", "emb_dim")
HEAD_KEYS = (
    "num_attention_heads",
    "decoder_attention_heads",
    "encoder_attention_heads",
    "attention_heads",
    "num_heads",
    "n_heads",
    "n_head",
)
DEPTH_KEYS = ("num_hidden_layers", "decoder_layers", "num_layers", "n_layers", "n_layer", "depth")
# The most that a number may be, by the first pattern that its key matches. Windows outlast the route's own trial.
LIMITS = {
    r"vocab_size(_per_layer_input)?$": VOCABULARY + SPECIAL_TOKENS,
    r"ngram_vocab|byte_group_vocab": 101,
    r"^(num|n)_(hidden_|encoder_|decoder_)?layers?$|^(en|de)coder_layers$|^depth$|^max_window_layers$": LAYERS,
    r"first_k_dense|num_dense_layers|layer_offset|layer_start_index|kv_shared_layers|shared_experts$|^topk_group$": 1,
    r"layer_period|^n_group$|experts_per_tok|^moe_(top_?)?k$|^top_k_experts$": 2,
    r"experts$|expert_num$": 4,
    r"intermediate|ffn_(dim|hidden)|^d_ff$|^dff$|_inner$|mlp_dim|ff_dim|feed_forward_size": 64,
    r"lora_rank|per_layer_input|projector_hidden_size|^num_embeddings$": 64,
    r"sliding_window(_size)?$|^window_size$|attention_window_size|attention_chunk_size|index_topk": 19,
    r"index(er)?_n(um)?_heads": 16,  # with fewer, an indexer's scores are often tied at zero
    r"floor_scale|n_floor": 32,
    r"(mamba_|^)chunk_size$|d_state$|state_size$": 16,
    r"max_position_embeddings|^n_positions$": 8192,
}
# What a type's defaults leave out, or what the rules above cannot keep consistent.
ROPE = {"rope_type": "default", "rope_theta": 10000.0}
MAMBA = {"mamba_d_head": "auto"}
SHARED_KV = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
COMPASS = {"rope_parameters": {"full_attention": ROPE | {"mrope_section": [24, 20, 20]}}}
INDEXER = {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 256, "indexer_budget": 20}
INDEXER |= {"indexer_compress_ratio": 4}
SETTINGS = {
    "bailing_hybrid": {"n_group": 2, "num_expert_group": 2},
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "blt": {part: {"hidden_size_global": 256} for part in ("encoder_config", "decoder_config")},
    "cohere_compass_text": COMPASS,
    "dbrx": {"attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0}, "ffn_config": {"hidden_size": 256}},
    "apertus1p5": {"image_token_offset": 270, "audio_token_offset": 286, "audio_config": {"codebook_size": 16}}
    | {"vision_config": {"codebook_size": 16, "base_channels": 32, "num_res_blocks": 1}},
    "chameleon": {"vocabulary_map": {"<image>": IMAGE}, "vq_config": {"base_channels": 32}},
    "deepseek_ocr2": {"text_config": {"mlp_layer_types": ["dense", "sparse"] * 2, "num_experts_per_tok": 2}},
    "diffusion_gemma_text": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64},
    "emu3": {"vocabulary_map": {"<image>": IMAGE}, "vq_config": {"base_channels": 32}},
    "glm4v_text": {"rope_parameters": ROPE | {"partial_rotary_factor": 0.5}},
    "glm4v_moe_text": {"head_dim": 128},
    "glm5_next_text": {"index_topk": 32},
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "1/1", "spatial_target_layers": []},
    "hunyuan_vl_text": {"head_dim": 128, "rope_parameters": ROPE | {"mrope_section": [16] * 4}},
    "muse_spark_audio": {"hidden_sizes": [16, 32, 64, 128]},
    "step3p5": {"sliding_window": 19},
    "janus_vision_model": {"projection_dim": 64},
    "janus_vqgan": {"projection_dim": 64, "image_token_embed_dim": 64, "base_channels": 32},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1, "layer_types": None}
    | {"initializer_range": 0.2},  # its scales are divided by this
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 128},
    "gemma3n_text": SHARED_KV,
    "granitemoehybrid": MAMBA | {"layer_types": ["linear_attention", "full_attention"] * 2},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "kolibri1_1": {"kv_source_layers": [0, 1, 2, 3], "index_topk": 2048, "index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 1},
    "qwen4_exp_text": INDEXER,
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"]},
    "xlnet": {"d_head": 64},
    "xlstm": {"embedding_dim": 256, "hidden_size": 256, "num_blocks": LAYERS},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": ["linear_attention", "hybrid"] * 2, "attention_hidden_size": None},
    "zamba2": {"attention_hidden_size": 320, "attention_head_dim": 160, "hybrid_layer_ids": [3]}
    | {"layers_block_type": [*["linear_attention"] * 3, "hybrid"], "n_mamba_heads": 2, "mamba_headdim": 160},
}


class DoesNotBuild(Exception):
    """transformers cannot build, save, load and run the type as we shrink it."""


def auto_class(model_type):
    return AutoModelForImageTextToText if model_type in IMAGE_TEXT_TYPES else AutoModelForCausalLM


def tiny_config(model_type):
    default = CONFIG_MAPPING[model_type]()
    text_width = _first(default.get_text_config().to_dict(), WIDTH_KEYS)
    widths = {text_width: _width(default.get_text_config().to_dict())}
    values = _shrunk(default.to_dict(), widths, {})
    if "is_decoder" in values:
        values["is_decoder"] = True  # without it, BERT and its kin attend both ways
    return type(default).from_dict(values)


def save_any(model_type, folder, config=None):
    """Save the checkpoint in bfloat16, and return transformers' float32 model of those files."""
    auto = auto_class(model_type)
    try:
        config = config or tiny_config(model_type)
        with torch.device("meta"):
            empty = auto.from_config(deepcopy(config))
        if (size := sum(tensor.numel() for tensor in [*empty.parameters(), *empty.buffers()])) > MAX_WEIGHTS:
            largest, tensor = max(empty.state_dict().items(), key=lambda item: item[1].numel())
            raise MemoryError(f"it has {size:,} weights, and {largest} is {tuple(tensor.shape)}")
        torch.manual_seed(0)
        model = auto.from_config(config, dtype=torch.float32)
        for name, weight in model.named_parameters():
            _randomise(name, weight.data)
        model.to(torch.bfloat16).save_pretrained(folder)
        byte_tokenizer().save_pretrained(folder)
        loaded, report = auto.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
        )
        if missing := report["missing_keys"]:
            raise KeyError(f"it is saved without {min(missing)}")
        return loaded
    except Exception as error:
        raise DoesNotBuild(f"{type(error).__name__}: {error}") from error


def _randomise(name, weight):
    """Large enough that a wrong detail moves the logits far."""
    if weight.is_floating_point() and weight.ndim > 1:
        weight.normal_(std=weight.shape[-1] ** -0.5)
    elif weight.is_floating_point():
        weight.normal_(mean=float(bool(re.search("norm|ln_|scal", name.lower())) and "bias" not in name), std=0.2)


def _first(values, keys):
    return next((values[key] for key in keys if isinstance(values.get(key), int)), None)


def _width(values):
    """Heads keep their size, on which RoPE's settings depend, and only their number shrinks."""
    width, heads = _first(values, WIDTH_KEYS), _first(values, HEAD_KEYS)
    return width and min(width, -(-width // heads // 2) * 2 * HEADS if heads else 128)


def _shrunk(values, widths, token_ids):
    """`widths` has the new value of each width seen so far, and `token_ids` that of each id past our vocabulary."""
    heads, depth = _first(values, HEAD_KEYS), _first(values, DEPTH_KEYS)
    widths = {_first(values, WIDTH_KEYS): _width(values)} | widths

    def number(key, value):
        if re.search(r"token_(id|index)|_(id|ids|index)$", key) and value >= VOCABULARY:
            return token_ids.setdefault(value, VOCABULARY + len(token_ids) % SPECIAL_TOKENS)
        if limit := next((limit for pattern, limit in LIMITS.items() if re.search(pattern, key)), None):
            return min(value, limit)
        if re.search(r"heads?$|n_groups$", key) and heads and value > 0:
            return max(1, value * HEADS // heads)
        if re.search(r"size|dim|d_model|embd|width|channels", key) and not re.search("image|patch|head_dim", key):
            return widths.get(value, value)
        return value

    def shrunk(key, value):
        if key == "per_layer_config" and value:
            return {
                index: shrunk("", value[old]) for index, layer in enumerate(kept) for old in value if int(old) == layer
            }
        if isinstance(value, dict):
            is_config = "model_type" in value or _first(value, WIDTH_KEYS) or _first(value, DEPTH_KEYS)
            return (
                _shrunk(value, widths, token_ids)
                if is_config
                else {name: shrunk(str(name), part) for name, part in value.items()}
            )
        if isinstance(value, list | tuple):
            if len(value) == depth:
                value = [value[layer] for layer in kept]
            elif re.search("layer|idx|indexes|indices", key) and all(isinstance(part, int) for part in value):
                return [layer for layer in value if layer < LAYERS] or [LAYERS - 1][: len(value)]
            return [shrunk(key, part) for part in value]
        return number(key, value) if type(value) is int else value

    kept = _kept_layers(values, depth or 0)
    return _merged(
        {key: shrunk(key, value) for key, value in values.items()}, SETTINGS.get(values.get("model_type"), {})
    )


def _kept_layers(values, depth):
    """The first layer of each kind, and then the earliest others."""
    lists = [value for value in values.values() if isinstance(value, list) and len(value) == depth]
    kinds = [str([value[layer] for value in lists if isinstance(value[layer], str)]) for layer in range(depth)]
    return sorted(sorted(range(depth), key=lambda layer: kinds.index(kinds[layer]) != layer)[:LAYERS])


def _merged(values, settings):
    nested = {key: _merged(values.get(key) or {}, value) for key, value in settings.items() if isinstance(value, dict)}
    return values | settings | nested
