"""Runs a decoder that is not built in as transformers' own modules, with our kernels in its linear layers.

Users know this as the general route. Its other files are slow to import, so they wait until the model is loaded.
"""

from typing import Any

from pipeline.models.architecture import Architecture
from pipeline.models.families.text import full_attention
from pipeline.models.layers.rope import usable_context

CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "context_length")
UNSTATED_CONTEXT = 2**17


def fallback_architecture(whole_config: Any) -> Architecture:
    config = whole_config.get_text_config()
    stated = next((value for key in CONTEXT_KEYS if (value := getattr(config, key, None)) and value > 0), None)
    context = usable_context(config, stated or UNSTATED_CONTEXT)
    attention = full_attention(config) if getattr(config, "num_attention_heads", None) else None
    return Architecture(config.vocab_size, config.hidden_size, context, own_attention=attention, is_fallback=True)
