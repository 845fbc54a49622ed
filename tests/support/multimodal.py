"""A tiny random checkpoint of each family that takes media."""

import json

import torch
import transformers
from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil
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
WINDOW_SECONDS = 2
LANGUAGES = ["en", "de", "fr"]
# Like Janus's own, it finds no text in content that is not a list.
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% elif part.type == 'image' %}IMAGE"
    "{% elif part.type == 'video' and 'VIDEO' %}VIDEO{% endif %}{% endfor %}<|im_end|>\n{% endfor %}"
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


def _qwen2_5_vl(_):
    names = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
    tokenizer = _tokenizer(names, *(f"<|vision_start|>{name}<|vision_end|>" for name in names[2:]))
    keys = ["vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id"]
    vision = {"depth": 2, "hidden_size": 48, "num_heads": 2, "intermediate_size": 64, "out_hidden_size": 64}
    vision |= {"patch_size": 4, "window_size": 16, "fullatt_block_indexes": [1], "tokens_per_second": 4}
    rotary = {"rope_parameters": {"rope_type": "default", "rope_theta": 30.0, "mrope_section": [2, 3, 3]}}
    ids = dict(zip(keys, tokenizer.convert_tokens_to_ids(names), strict=True))
    config = transformers.Qwen2_5_VLConfig(text_config=TEXT | rotary, vision_config=vision, **ids)
    return config, tokenizer, Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 64, "longest_edge": 2000})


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


def _whisper(_):
    names = ["startoftranscript", *LANGUAGES, "translate", "transcribe", "startofprev", "notimestamps"]
    tokenizer = _tokenizer([f"<|{name}|>" for name in names])
    tokenizer.chat_template = None
    sizes = {"decoder_layers": 2, "decoder_attention_heads": 2, "decoder_ffn_dim": 80, "max_target_positions": 40}
    ids = {"decoder_start_token_id": tokenizer.convert_tokens_to_ids("<|startoftranscript|>")}
    ids |= {key: TEXT[key] for key in ("vocab_size", "bos_token_id", "eos_token_id", "pad_token_id")}
    config = transformers.WhisperConfig(max_source_positions=50 * WINDOW_SECONDS, **AUDIO, **sizes, **ids)
    return config, tokenizer, _spectrum()


MAKERS = {
    "idefics3": _smolvlm,
    "smolvlm": _smolvlm,
    "janus": _janus,
    "qwen2_5_vl": _qwen2_5_vl,
    "qwen2_audio": _qwen2_audio,
    "gemma3": _gemma3,
    "llama4": _llama4,
    "whisper": _whisper,
}


def model_class(model_type):
    names = {"idefics3": "Idefics3", "smolvlm": "SmolVLM", "qwen2_5_vl": "Qwen2_5_VL", "qwen2_audio": "Qwen2Audio"}
    return getattr(transformers, f"{names.get(model_type, model_type.title())}ForConditionalGeneration")


def save_multimodal(model_type, folder):
    config, tokenizer, processor = MAKERS[model_type](model_type)
    torch.manual_seed(0)
    model = model_class(model_type)(config)
    for name, parameter in model.named_parameters():
        is_scale = ("norm" in name or "ln_q" in name) and name.endswith("weight")
        torch.nn.init.normal_(parameter, mean=float(is_scale), std=0.2)
    for part in (model, tokenizer, processor):
        part.save_pretrained(folder)
    if model_type == "janus":
        (folder / "processor_config.json").write_text(json.dumps({"use_default_system_prompt": True}))
    if model_type == "whisper":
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
        (folder / "generation_config.json").write_text(json.dumps(rules))
    return folder
