"""The built-in families, by `model_type`. No other code tests for a family by name. Each is imported only when used."""

import pkgutil
from dataclasses import replace
from typing import Any

from pipeline.errors import NotBuiltIn
from pipeline.models.architecture import Architecture
from pipeline.models.families.media import MediaFamily
from pipeline.models.families.text import TextFamily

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
    "qwen2_vl_text": "qwen2_5_vl:Qwen25VLText",
    "qwen3": "qwen:Qwen3",
    "qwen3_5_moe_text": "qwen3_5_text:Qwen35MoeText",
    "qwen3_5_text": "qwen3_5_text:Qwen35Text",
    "qwen3_moe": "qwen:Qwen3Moe",
    "qwen3_next": "qwen3_5_text:Qwen3Next",
    "qwen3_vl_moe_text": "qwen3_vl_text:Qwen3VLMoeText",
    "qwen3_vl_text": "qwen3_vl_text:Qwen3VLText",
    "smollm3": "smollm3:SmolLM3",
    "whisper": "whisper:WhisperText",
}
MEDIA_FAMILIES = {
    "gemma3": "gemma3:Gemma3",
    "gemma4": "gemma4:Gemma4",
    "gemma4_unified": "gemma4:Gemma4Unified",
    "idefics3": "smolvlm:SmolVLM",
    "janus": "janus:Janus",
    "llama4": "llama4:Llama4",
    "qwen2_5_vl": "qwen2_5_vl:Qwen25VL",
    "qwen2_audio": "qwen2_audio:Qwen2Audio",
    "qwen3_5": "qwen3_vl:Qwen3VL",
    "qwen3_5_moe": "qwen3_vl:Qwen3VL",
    "qwen3_vl": "qwen3_vl:Qwen3VL",
    "qwen3_vl_moe": "qwen3_vl:Qwen3VL",
    "smolvlm": "smolvlm:SmolVLM2",
    "whisper": "whisper:Whisper",
}
# The first release's media families. Their text goes to the chat template as parts even in a job with no media.
RELEASED_MEDIA_TYPES = {"gemma3", "idefics3", "janus", "llama4", "qwen2_5_vl", "qwen2_audio", "smolvlm", "whisper"}
# The beginnings of the types whose activations are known to pass 65,504.
OVERFLOW_FLOAT16 = ("gemma2", "gemma3", "gemma4", "glm4", "gpt_oss", "plamo2")
PRESET_FOR = {"image": "smolvlm_256m", "video": "smolvlm2_256m", "audio": "whisper_base"}


def is_multimodal(config: Any) -> bool:
    if config.model_type in MEDIA_FAMILIES or not config.sub_configs:
        return config.model_type in MEDIA_FAMILIES
    from transformers.models.auto.modeling_auto import MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES  # slow

    return config.model_type in MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES


def overflows_float16(config: Any) -> bool:
    return str(config.get_text_config().model_type).startswith(OVERFLOW_FLOAT16)


def media_family(config: Any, architecture: Architecture) -> type[MediaFamily]:
    """The family of a multimodal model. A built-in one counts on its decoder being built in too."""
    name = None if architecture.is_fallback else MEDIA_FAMILIES.get(config.model_type)
    family: type[MediaFamily] = pkgutil.resolve_name(f"{__name__}.{name or 'general:AnyImageText'}")
    return family


def built_in_architecture(config: Any) -> Architecture | None:
    """The architecture of a checkpoint's decoder, or None to leave the model to the fallback."""
    text_config = config.get_text_config()
    name, is_text_only = TEXT_FAMILIES.get(text_config.model_type), text_config is config
    family: type[TextFamily] | None = pkgutil.resolve_name(f"{__name__}.{name}") if name else None
    if not family:
        return None
    try:
        architecture = family(text_config).architecture()
    except NotBuiltIn:
        if not family.has_fallback:
            raise
        return None
    except Exception:
        if getattr(text_config, "is_heterogeneous", False):  # the family has read a key that differs by layer
            return None
        raise
    if not (architecture.layers or architecture.own_attention):
        return None
    if not is_text_only and config.model_type not in MEDIA_FAMILIES:
        from pipeline.models.families.hollow import wraps_decoder_plainly  # slow

        if not wraps_decoder_plainly(config, architecture):
            return None
    tied_head = any(getattr(part, "tie_word_embeddings", False) for part in (config, text_config))
    return replace(architecture, tied_head=tied_head)
