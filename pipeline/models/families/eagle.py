"""Reads the config of an EAGLE-3 head: the flat one of its authors and SpecForge, or the nested one of speculators."""

from dataclasses import replace
from typing import Any

from transformers import AutoConfig

from pipeline.errors import Refusal, first_line_and_cause
from pipeline.models.draft_heads.specs import EagleSpec
from pipeline.models.families.llama import Llama
from pipeline.models.families.qwen import Qwen3
from pipeline.models.layers.attention import AttentionSpec


class WindowedLlama(Llama):
    """Llama has no sliding window, but some heads of its type are trained with one."""

    def window(self, index: int) -> int | None:
        is_used = getattr(self.config, "use_sliding_window", True)
        return (getattr(self.config, "sliding_window", None) or None) if is_used else None


LAYERS = {"llama": WindowedLlama, "qwen3": Qwen3}
TAPS = "eagle_aux_hidden_state_layer_ids"


def is_eagle(config: dict[str, Any]) -> bool:
    return "draft_vocab_size" in config and config.get("num_hidden_layers", 1) == 1


def read_eagle(subject: str, config: dict[str, Any]) -> EagleSpec:
    """`subject` names the head, for messages."""
    try:
        return _spec(config)
    except Refusal as refusal:
        raise Refusal(f"Cannot run {subject} as an EAGLE-3 head. {refusal}") from None
    except Exception as error:  # transformers raises every kind
        raise Refusal(f"Cannot read the config of {subject}: {first_line_and_cause(error)}") from None


def _spec(config: dict[str, Any]) -> EagleSpec:
    is_nested = "transformer_layer_config" in config
    layer = dict(config["transformer_layer_config"] if is_nested else config)
    training = config.get("eagle_config") or {}
    settings = config | training | (config.get("spec_config") or {})
    if "eagle3" not in str(config).lower() and "draft_vocab_size" not in config:
        raise Refusal("Its config has no draft_vocab_size. For a whole model, use speculation=draft.")
    if (kind := layer.pop("model_type", "llama")) not in LAYERS:
        raise Refusal(f"Its layer is of the type {kind}, and only {' and '.join(LAYERS)} are supported.")
    if layer.get("num_hidden_layers") != 1:
        raise Refusal(f"It has {layer.get('num_hidden_layers')} layers, and only one is supported.")
    if settings.get("use_aux_hidden_state") is False:
        raise Refusal("It sets use_aux_hidden_state to false, which is not supported.")

    architecture = LAYERS[kind](AutoConfig.for_model(kind, **layer)).architecture()
    (spec,) = architecture.layers
    assert isinstance(spec.mixer, AttentionSpec)
    spec = replace(spec, mixer=replace(spec.mixer, input_size=2 * architecture.hidden_size))
    # Ids under `eagle_config` name the layers whose outputs are read, and top-level ids those whose inputs are.
    taps = config.get(TAPS) or [tap + 1 for tap in training.get(TAPS) or ()]
    return EagleSpec(
        replace(architecture, layers=(spec,)),
        draft_vocabulary_size=int(config.get("draft_vocab_size") or architecture.vocabulary_size),
        state_size=int(config.get("target_hidden_size") or architecture.hidden_size),
        taps=tuple(map(int, taps)) or None,
        norm_before_residual=bool(settings.get("norm_before_residual", is_nested)),
        norm_before_fc=bool(settings.get("norm_before_fc")),
        fc_norm=bool(settings.get("fc_norm")),
        norm_output=bool(settings.get("norm_output")),
    )
