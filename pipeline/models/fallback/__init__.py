"""Runs a decoder that is not built in as transformers' own modules, with our kernels in its linear layers.

Users know this as the general route. Its other files are slow to import, so they wait until the model is loaded.
"""

from typing import Any

from transformers import CONFIG_MAPPING

from pipeline.backends.specs import Attention
from pipeline.errors import Refusal, first_line
from pipeline.models.architecture import Architecture
from pipeline.models.families.text import full_attention
from pipeline.models.layers.rope import usable_context

CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "context_length")
UNSTATED_CONTEXT = 2**17


def fallback_architecture(whole_config: Any) -> Architecture:
    """What config.json tells of the model's text decoder. Refuses a model that has none."""
    _check_decoder(whole_config)
    try:
        config = whole_config.get_text_config()
        if config.is_heterogeneous:  # a key that differs by layer raises unless it is read from one layer
            config = config.per_layer_config[0]
        stated = next((value for key in CONTEXT_KEYS if (value := getattr(config, key, None)) and value > 0), None)
        context, attention = usable_context(config, stated or UNSTATED_CONTEXT), _likely_attention(config)
        width = getattr(config, "decoder_config", config).hidden_size
        return Architecture(config.vocab_size, width, context, own_attention=attention, is_fallback=True)
    except Exception as error:  # each config raises its own kinds
        subject = f"The config of this {whole_config.model_type} model does not give the sizes of a text decoder"
        raise Refusal(f"{subject}: {first_line(error)}") from None


def _check_decoder(config: Any) -> None:
    from transformers.models.auto import modeling_auto as auto  # slow

    kind, known = (
        config.model_type,
        auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    )
    if getattr(config, "is_encoder_decoder", False):
        raise Refusal(f"This is a {kind} model: not a text decoder, but an encoder and a decoder that attends to it.")
    if kind in CONFIG_MAPPING and kind not in known and "AutoModelForCausalLM" not in getattr(config, "auto_map", {}):
        raise Refusal(
            f"This is a {kind} model: not a text decoder, since transformers has no causal model of the type."
        )


def _likely_attention(config: Any) -> Attention | None:
    """The attention for which a backend picks its kernel, before the modules can say what they ask for."""
    return full_attention(config) if isinstance(getattr(config, "num_attention_heads", None), int) else None
