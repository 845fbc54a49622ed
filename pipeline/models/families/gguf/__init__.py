"""Turns a GGUF file's metadata and tensors back into the config and the weights that transformers would have.

Where a file does not hold a setting, it takes the value that llama.cpp runs it with.
"""

import logging
import pkgutil
from collections.abc import Mapping
from typing import Any

from pipeline.errors import Refusal
from pipeline.models.families.gguf.family import GgufFamily
from pipeline.models.families.gguf.metadata import ORIGINAL, Metadata
from pipeline.models.families.gguf.tensors import Named, Tensors
from pipeline.models.loading.sources import StoredTensor

# With text alone, the axes of multimodal RoPE have the same position, so Qwen's vision models are its plain ones.
ARCHITECTURES = {
    "deepseek2": "deepseek:DeepSeek",
    "gemma2": "gemma:Gemma2",
    "gemma3": "gemma:Gemma3",
    "gemma4": "gemma4:Gemma4",
    "gpt-oss": "gpt_oss:GptOss",
    "granite": "granite:Granite",
    "granitehybrid": "granite:GraniteHybrid",
    "lfm2": "lfm2:Lfm2",
    "lfm2moe": "lfm2:Lfm2Moe",
    "llama": "llama:Llama",
    "llama4": "llama4:Llama4",
    "mistral3": "llama:Mistral3",
    "phi3": "phi3:Phi3",
    "qwen2": "qwen:Qwen2",
    "qwen2vl": "qwen:Qwen2",
    "qwen3": "qwen:Qwen3",
    "qwen35": "qwen_hybrid:Qwen35",
    "qwen35moe": "qwen_hybrid:Qwen35Moe",
    "qwen3moe": "qwen:Qwen3Moe",
    "qwen3next": "qwen_hybrid:Qwen3Next",
    "qwen3vl": "qwen:Qwen3",
    "qwen3vlmoe": "qwen:Qwen3Moe",
    "smollm3": "llama:SmolLM3",
}
POOLINGS = {0: None, 1: "mean", 3: "last"}  # llama.cpp's others take the first token, or end in a classifier


def config_of(metadata: Mapping[str, Any], tensors: Mapping[str, StoredTensor]) -> dict[str, Any]:
    """What config.json would hold. It reads no tensors but RoPE's, and refuses all that `weights_of` would."""
    config, _, pooling = _convert(metadata, tensors)
    if pooling == "mean":
        logging.getLogger("prefold").warning("Warning: this model's embeddings are means. Use embed.pooling=mean.")
    if pooling and config["tie_word_embeddings"]:  # it may have had no head at all
        from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES  # slow

        config["architectures"] = [MODEL_MAPPING_NAMES[config["model_type"]]]
    return config


def weights_of(metadata: Mapping[str, Any], tensors: Mapping[str, StoredTensor]) -> Named:
    """The weights under transformers' names and in its order, each still unread."""
    return {name: stored._replace(name=name) for name, stored in _convert(metadata, tensors)[1].items()}


def _convert(values: Mapping[str, Any], stored: Mapping[str, StoredTensor]) -> tuple[dict[str, Any], Named, str | None]:
    _check_not_for_ollama(values, stored)
    architecture = _architecture(values)
    metadata, tensors = Metadata(values, architecture), Tensors(dict(stored))
    pooling = metadata.choice("pooling_type", POOLINGS, 0)
    family: GgufFamily = pkgutil.resolve_name(f"{__name__}.{ARCHITECTURES[architecture]}")(metadata, tensors)
    config, weights = family.config(), family.weights()
    metadata.check_all_read()
    tensors.check_all_taken()
    return config, weights, pooling


def _check_not_for_ollama(metadata: Mapping[str, Any], tensors: Mapping[str, StoredTensor]) -> None:
    """Its own converter leaves out settings and the chat template, which its engine supplies."""
    has_encoder = "token_embd.weight" in tensors and any(name.startswith("v.") for name in tensors)
    if has_encoder or metadata.get("general.architecture") == "gptoss" or "gemma3.rope.local.freq_base" in metadata:
        raise Refusal(
            "The GGUF file is in Ollama's own layout, which lacks some of the model's settings. "
            "Use one that was made for llama.cpp, as those on the Hugging Face hub are."
        )


def _architecture(metadata: Mapping[str, Any]) -> str:
    architecture, kind = str(metadata.get("general.architecture")), metadata.get("general.type", "model")
    if architecture == "clip" or kind != "model":
        raise Refusal(f"The GGUF file holds no language model: its type is {kind}. Name the model's own file.")
    if architecture not in ARCHITECTURES:
        raise Refusal(
            f"The GGUF file's architecture is {architecture}, and only these are read: {', '.join(ARCHITECTURES)}. "
            + ORIGINAL
        )
    return architecture
