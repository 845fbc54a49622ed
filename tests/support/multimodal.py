"""A tiny random checkpoint of each family that takes media."""

import json

import torch
import transformers
from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.janus.image_processing_pil_janus import JanusImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from tests.support.checkpoints import BOS, IM_END, IMAGE, byte_tokenizer
from tests.support.parity import LLAMA4

VOCABULARY = 300
TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "bos_token_id": BOS,
    "eos_token_id": IM_END,
    "pad_token_id": IM_END,
}
VISION = {"hidden_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32, "patch_size": 4}
AUDIO = {"d_model": 48, "encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 64, "num_mel_bins": 20}
QWEN3 = ["qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"]
CLIP_PIXELS = {"shortest_edge": 64, "longest_edge": 20_000}
WINDOW_SECONDS = 2
LANGUAGES = ["en", "de", "fr"]
# Like Janus's own, it finds no text in content that is not a list.
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% elif part.type == 'image' %}IMAGE"
    "{% elif part.type == 'video' and 'VIDEO' %}VIDEO{% elif part.type == 'audio' %}<|audio|>{% endif %}"
    "{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def _tokenizer(specials, image="<image>", video="", adds_bos=False):
    tokenizer = byte_tokenizer(TEMPLATE.replace("IMAGE", image).replace("VIDEO", video), adds_bos)
    tokenizer.add_special_tokens({"extra_special_tokens": specials})
    return tokenizer


def _spectrum():
    return transformers.WhisperFeatureExtractor(feature_size=AUDIO["num_mel_bins"], chunk_length=WINDOW_SECONDS)


def _smolvlm(model_type):
    labels = [f"<row_{y}_col_{x}>" for y in (1, 2) for x in (1, 2)]
    tokenizer = _tokenizer(["<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *labels])
    pictures = Idefics3ImageProcessorPil(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    vision, text = VISION | {"intermediate_size": 64}, TEXT | {"model_type": "llama"}
    settings = {"vision_config": vision, "text_config": text, "image_token_id": IMAGE, "pad_token_id": IM_END}
    return transformers.AutoConfig.for_model(model_type, scale_factor=2, **settings), tokenizer, pictures


def _janus(_):
    tokenizer = _tokenizer(["<begin_of_image>", "<end_of_image>"], adds_bos=True)
    names = {"image_token": "<image>", "boi_token": "<begin_of_image>", "eoi_token": "<end_of_image>"}
    tokenizer._set_model_specific_special_tokens(names)
    vision = VISION | {"patch_size": 8, "projection_dim": 64, "num_image_tokens": 16}
    unused = {"base_channels": 32, "channel_multiplier": [1], "latent_channels": 32, "num_embeddings": 8}
    unused |= {"num_res_blocks": 1, "projection_dim": 8, "image_token_embed_dim": 8}
    config = transformers.JanusConfig(
        text_config=TEXT | {"model_type": "llama"}, vision_config=vision, vq_config=unused, image_token_id=IMAGE
    )
    return config, tokenizer, JanusImageProcessorPil(size={"height": 32, "width": 32}, min_size=4)


def _qwen_parts():
    """The tokenizer, the config's ids of tokens, and the image processor."""
    names = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
    tokenizer = _tokenizer(names, *(f"<|vision_start|>{name}<|vision_end|>" for name in names[2:]))
    keys = ["vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id"]
    ids = dict(zip(keys, tokenizer.convert_tokens_to_ids(names), strict=True))
    return tokenizer, ids, Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 64, "longest_edge": 2000})


def _qwen2_5_vl(_):
    tokenizer, ids, pictures = _qwen_parts()
    vision = {"depth": 2, "hidden_size": 48, "num_heads": 2, "intermediate_size": 64, "out_hidden_size": 64}
    vision |= {"patch_size": 4, "window_size": 16, "fullatt_block_indexes": [1], "tokens_per_second": 4}
    rotary = {"rope_parameters": {"rope_type": "default", "rope_theta": 30.0, "mrope_section": [2, 3, 3]}}
    return transformers.Qwen2_5_VLConfig(text_config=TEXT | rotary, vision_config=vision, **ids), tokenizer, pictures


def _qwen3(model_type):
    tokenizer, ids, pictures = _qwen_parts()
    vision = {"depth": 3, "hidden_size": 48, "num_heads": 2, "intermediate_size": 64, "out_hidden_size": 64}
    vision |= {"patch_size": 4, "num_position_embeddings": 25, "deepstack_visual_indexes": [0, 1]}
    rope = {"rope_type": "default", "rope_theta": 30.0, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
    text = TEXT | {"num_hidden_layers": 3, "head_dim": 16, "rope_parameters": rope}
    if "moe" in model_type:
        text |= {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
    if model_type.startswith("qwen3_5"):
        vision["deepstack_visual_indexes"] = []
        text |= {"layer_types": ["linear_attention", "full_attention", "linear_attention"], "head_dim": 32}
        text |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "shared_expert_intermediate_size": 24}
        text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
        rope["partial_rotary_factor"] = 0.5
    config = transformers.AutoConfig.for_model(model_type, text_config=text, vision_config=vision, **ids)
    return config, tokenizer, pictures


def _gemma4(name):
    """The small models hear, and have embeddings for each layer. The large ones read a picture both ways."""
    names = {f"{kind}_token": f"<|{kind}|>" for kind in ("image", "video", "audio")}
    names |= {"boi_token": "<|image>", "eoi_token": "<image|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
    tokenizer = _tokenizer(list(names.values()), "<|image|>", "<|video|>")
    tokenizer._set_model_specific_special_tokens(names)
    tokenizer.pad_token = tokenizer.eos_token
    ids = {f"{key}_id": tokenizer.convert_tokens_to_ids(token) for key, token in names.items()}
    ids["eoa_token_index"] = ids.pop("eoa_token_id")
    text = TEXT | {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    text |= {"sliding_window": 23, "head_dim": 16, "global_head_dim": 32, "final_logit_softcapping": 8.0}
    vision = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 16, "patch_size": 4}
    vision |= {"num_attention_heads": 2, "num_key_value_heads": 2, "pooling_kernel_size": 2}
    vision |= {"position_embedding_size": 200}
    if name == "gemma4":
        text |= {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": VOCABULARY, "num_kv_shared_layers": 2}
        audio = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 24}
        parts = {"vision_config": vision | {"use_clipped_linears": True}}
        parts["audio_config"] = audio | {"subsampling_conv_channels": [16, 4]}
    else:
        text |= {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"}
        patches = {"patch_size": 4, "pooling_kernel_size": 2, "mm_embed_dim": 32, "output_proj_dims": 32}
        parts = {"vision_config": patches if name == "gemma4_unified" else vision | {"standardize": True}}
    settings = {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 140}
    processor = {"image_processor": Gemma4ImageProcessorPil(**settings).to_dict()}
    processor["video_processor"] = settings | {"max_soft_tokens": 70, "video_processor_type": "Gemma4VideoProcessor"}
    processor["feature_extractor"] = {"feature_extractor_type": "Gemma4AudioFeatureExtractor", "feature_size": 16}
    config = transformers.AutoConfig.for_model(name.split()[0], text_config=text, **parts, **ids)
    return config, tokenizer, _Settings(processor)


class _Settings(dict):
    def save_pretrained(self, folder):
        (folder / "processor_config.json").write_text(json.dumps(self))


def _gemma3(_):
    names = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image>"}
    tokenizer = _tokenizer(list(names.values()), "<start_of_image>")
    tokenizer._set_model_specific_special_tokens(names)
    ids = {f"{key}_index": tokenizer.convert_tokens_to_ids(name) for key, name in names.items()}
    # The window is shorter than a picture, so that it cuts into the two-way span.
    layers = {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"], "num_hidden_layers": 3}
    text = TEXT | layers | {"sliding_window": 11, "head_dim": 16, "query_pre_attn_scalar": 100}
    vision = VISION | {"intermediate_size": 64, "vision_use_head": False}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=16, **ids)
    return config, tokenizer, Gemma3ImageProcessorPil(size={"height": 32, "width": 32})


def _llama4(_):
    names = ["patch", "image", "image_start", "image_end", "tile_x_separator", "tile_y_separator"]
    tokenizer = _tokenizer([f"<|{name}|>" for name in names], "<|image|>")
    vision = VISION | {"patch_size": 8, "intermediate_size": 160, "vision_output_dim": 48}
    vision |= {"hidden_size": 40, "num_attention_heads": 5, "projector_input_dim": 48, "projector_output_dim": 48}
    config = transformers.Llama4Config(
        text_config=TEXT | LLAMA4 | {"head_dim": 16},
        vision_config=vision,
        image_token_index=tokenizer.convert_tokens_to_ids("<|patch|>"),
    )
    return config, tokenizer, transformers.ImageProcessingMixin(max_patches=6)


def _qwen2_audio(_):
    tokenizer = _tokenizer(["<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>"])
    tokenizer.chat_template = None
    config = transformers.Qwen2AudioConfig(
        audio_config=AUDIO | {"max_source_positions": 50 * WINDOW_SECONDS},
        text_config=TEXT | {"model_type": "qwen2"},
        audio_token_index=tokenizer.convert_tokens_to_ids("<|AUDIO|>"),
    )
    return config, tokenizer, transformers.Qwen2AudioProcessor(_spectrum(), tokenizer)


def _whisper(name):
    names = ["startoftranscript", *LANGUAGES, "translate", "transcribe", "startofprev", "notimestamps"]
    tokenizer = _tokenizer([f"<|{name}|>" for name in names])
    tokenizer.chat_template = None
    sizes = {"decoder_layers": 2, "decoder_attention_heads": 2, "decoder_ffn_dim": 80, "max_target_positions": 40}
    ids = {"decoder_start_token_id": tokenizer.convert_tokens_to_ids("<|startoftranscript|>")}
    ids |= {key: TEXT[key] for key in ("vocab_size", "bos_token_id", "eos_token_id", "pad_token_id")}
    if name == "whisper timed":
        tokenizer.add_tokens([f"<|{step / 50:.2f}|>" for step in range(50 * WINDOW_SECONDS + 1)])
        ids["vocab_size"] = len(tokenizer)
    config = transformers.WhisperConfig(max_source_positions=50 * WINDOW_SECONDS, **AUDIO, **sizes, **ids)
    return config, tokenizer, _spectrum()


MAKERS = {
    "idefics3": _smolvlm,
    "smolvlm": _smolvlm,
    "janus": _janus,
    "qwen2_5_vl": _qwen2_5_vl,
    "qwen2_audio": _qwen2_audio,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gemma4 large": _gemma4,
    "gemma4_unified": _gemma4,
    "llama4": _llama4,
    **dict.fromkeys(QWEN3, _qwen3),
    "whisper": _whisper,
    "whisper timed": _whisper,
}


def model_class(model_type):
    if model_type == "whisper":
        return transformers.WhisperForConditionalGeneration
    return transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING[transformers.CONFIG_MAPPING[model_type]]


def save_multimodal(model_type, folder):
    config, tokenizer, processor = MAKERS[model_type](model_type)
    torch.manual_seed(0)
    model = model_class(config.model_type)(config)
    for name, parameter in model.named_parameters():
        is_scale = ("norm" in name or "ln_q" in name or "patch_ln" in name) and name.endswith("weight")
        torch.nn.init.normal_(parameter, mean=float(is_scale), std=0.2)
    if model_type in QWEN3:  # transformers would take a placeholder in an answer for a picture's
        model.lm_head.weight.data[[config.image_token_id, config.video_token_id]] = 0
    for name, buffer in model.named_buffers():
        if name.endswith(("std_bias", "std_scale")):
            torch.nn.init.normal_(buffer)
        elif name.endswith(("put_min", "put_max")):
            buffer.fill_(2.0 if name.endswith("max") else -2.0)
    for part in (model, tokenizer, processor):
        part.save_pretrained(folder)
    if model_type == "janus":
        (folder / "processor_config.json").write_text(json.dumps({"use_default_system_prompt": True}))
    if model_type in QWEN3:
        (folder / "video_preprocessor_config.json").write_text(json.dumps({"size": CLIP_PIXELS}))
    if config.model_type == "whisper":
        token = tokenizer.convert_tokens_to_ids
        rules = {
            "decoder_start_token_id": config.decoder_start_token_id,
            "eos_token_id": IM_END,
            "is_multilingual": True,
            "lang_to_id": {f"<|{code}|>": token(f"<|{code}|>") for code in LANGUAGES},
            "task_to_id": {task: token(f"<|{task}|>") for task in ("transcribe", "translate")},
            "no_timestamps_token_id": token("<|notimestamps|>"),
            "suppress_tokens": [*range(0, 256, 2), *range(IM_END + 1, VOCABULARY)],
            "begin_suppress_tokens": [*range(1, 200, 2), IM_END],
        }
        if model_type == "whisper timed":
            rules["suppress_tokens"] = [*range(0, 256, 2), *range(IM_END + 1, token("<|notimestamps|>"))]
            rules["max_initial_timestamp_index"] = 10
        (folder / "generation_config.json").write_text(json.dumps(rules))
    return folder
