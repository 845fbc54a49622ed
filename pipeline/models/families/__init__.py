"""The built-in families, by `model_type`. No other code tests for a family by name. Each is imported only when used."""

import pkgutil
from dataclasses import replace
from typing import Any

from pipeline.errors import NotBuiltIn, Refusal
from pipeline.models.architecture import Architecture
from pipeline.models.families.media import MediaFamily
from pipeline.models.families.text import TextFamily
from pipeline.models.loading.quantisation import is_quantised, known_quantisation

TEXT_FAMILIES = {
    "deepseek_v2": "deepseek:DeepSeekV2",
    "deepseek_v3": "deepseek:DeepSeekV3",
    "gemma2": "gemma2:Gemma2",
    "gemma3_text": "gemma3_text:Gemma3Text",
    "gemma4_text": "gemma4_text:Gemma4Text",
    "gemma4_unified_text": "gemma4_text:Gemma4Text",
    "gpt_oss": "gpt_oss:GptOss",
    "granite": "granite:Granite",
    "granitemoehybrid": "granite_hybrid:GraniteHybrid",
    "lfm2": "lfm2:Lfm2",
    "lfm2_moe": "lfm2:Lfm2Moe",
    "llama": "llama:Llama",
    "llama4_text": "llama4_text:Llama4Text",
    "ministral": "mistral:Ministral",
    "ministral3": "mistral:Ministral3",
    "mistral": "mistral:Mistral",
    "mixtral": "mistral:Mixtral",
    "phi3": "phi3:Phi3",
    "qwen2": "qwen:Qwen2",
    "qwen2_5_vl_text": "qwen2_5_vl:Qwen25VLText",
    "qwen3": "qwen:Qwen3",
    "qwen3_5_moe_text": "qwen3_5_text:Qwen35MoeText",
    "qwen3_5_text": "qwen3_5_text:Qwen35Text",
    "qwen3_moe": "qwen:Qwen3Moe",
    "qwen3_next": "qwen3_5_text:Qwen3Next",
    "smollm3": "smollm3:SmolLM3",
    "whisper": "whisper:WhisperText",
}
MEDIA_FAMILIES = {
    "gemma3": "gemma3:Gemma3",
    "idefics3": "smolvlm:SmolVLM",
    "janus": "janus:Janus",
    "llama4": "llama4:Llama4",
    "qwen2_5_vl": "qwen2_5_vl:Qwen25VL",
    "qwen2_audio": "qwen2_audio:Qwen2Audio",
    "smolvlm": "smolvlm:SmolVLM2",
    "whisper": "whisper:Whisper",
}
PRESET_FOR = {"image": "smolvlm_256m", "video": "smolvlm2_256m", "audio": "whisper_base"}


def media_family(model_type: str) -> type[MediaFamily]:
    family: type[MediaFamily] = pkgutil.resolve_name(f"{__name__}.{MEDIA_FAMILIES[model_type]}")
    return family


def built_in_architecture(config: Any) -> Architecture | None:
    """The architecture of a checkpoint's decoder, or None to leave the model to the fallback."""
    text_config, takes_media = config.get_text_config(), config.model_type in MEDIA_FAMILIES
    name, is_text_only = TEXT_FAMILIES.get(text_config.model_type), text_config is config
    family: type[TextFamily] | None = pkgutil.resolve_name(f"{__name__}.{name}") if name else None
    quantisation = known_quantisation(config) if family and family.loads_quantised and is_text_only else None
    if is_quantised(config) and not quantisation:
        raise Refusal(
            "This checkpoint is already quantised, and is not one of MLX's Llama, Mistral or Qwen models. "
            "Use the original, with model.precision=int8 or int4."
        )
    if takes_media and not family:
        supported = ", ".join(known for known in TEXT_FAMILIES if known not in MEDIA_FAMILIES)
        raise NotBuiltIn(f"The model's decoder is a {text_config.model_type}. The supported ones are {supported}.")
    if not family or not (is_text_only or takes_media):
        return None
    try:
        architecture = family(text_config).architecture()
    except NotBuiltIn:
        if takes_media or quantisation or not family.has_fallback:
            raise
        return None
    tied_head = any(getattr(part, "tie_word_embeddings", False) for part in (config, text_config))
    return replace(architecture, tied_head=tied_head, quantisation=quantisation)
