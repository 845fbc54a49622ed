"""The models that take media. Each is a `MediaFamily` in one file, which is imported only when it is used."""

import pkgutil

from pipeline.models.families.media import MediaFamily

FAMILIES = {
    "idefics3": "smolvlm:SmolVLM",
    "smolvlm": "smolvlm:SmolVLM2",
    "qwen2_5_vl": "qwen2_5_vl:Qwen25VL",
    "qwen2_audio": "qwen2_audio:Qwen2Audio",
    "janus": "janus:Janus",
    "gemma3": "gemma3:Gemma3",
    "llama4": "llama4:Llama4",
    "whisper": "whisper:Whisper",
}
PRESET_FOR = {"image": "smolvlm_256m", "video": "smolvlm2_256m", "audio": "whisper_base"}


def family_of(model_type: str) -> type[MediaFamily]:
    family: type[MediaFamily] = pkgutil.resolve_name(f"{__name__}.{FAMILIES[model_type]}")
    return family
