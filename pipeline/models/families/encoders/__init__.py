"""The built-in text encoders, by `model_type`, and the refusal of the others. Each is imported only when used."""

import pkgutil
from typing import Any

from pipeline.errors import Refusal
from pipeline.models.architecture import Architecture

ENCODER_FAMILIES = {
    "bert": "bert:Bert",
    "camembert": "bert:Roberta",
    "distilbert": "distilbert:DistilBert",
    "gemma3_text": "embedding_gemma:EmbeddingGemma",
    "modernbert": "modernbert:ModernBert",
    "mpnet": "mpnet:MPNet",
    "roberta": "bert:Roberta",
    "xlm-roberta": "bert:Roberta",
}
FIX = "Use a built-in one: BERT, RoBERTa, XLM-R, CamemBERT, DistilBERT, MPNet, ModernBERT and EmbeddingGemma."
# Many encoders were published before there was a tokenizer.json.
VOCABULARY_FILES = ["vocab.txt", "sentencepiece.bpe.model"]


def is_built_in_encoder(settings: dict[str, Any]) -> bool:
    """By the keys of config.json. Some of these types are decoders too."""
    if (model_type := settings.get("model_type")) == "gemma3_text":
        return bool(settings.get("use_bidirectional_attention"))
    return str(model_type) in ENCODER_FAMILIES and not settings.get("is_decoder")


def encoder_architecture(config: Any) -> Architecture | None:
    """The architecture of a built-in encoder, or None for any other model."""
    if not is_built_in_encoder(vars(config) | {"model_type": config.model_type}):
        return None
    if own := next((name for name in getattr(config, "auto_map", None) or () if name.startswith("AutoModel")), None):
        raise Refusal(f"This {config.model_type} encoder brings code of its own for {own}. {FIX}")
    family = pkgutil.resolve_name(f"{__name__}.{ENCODER_FAMILIES[config.model_type]}")
    architecture: Architecture = family(config).architecture()
    return architecture


def check_no_other_encoder(config: Any) -> None:
    """Refuse an encoder that is not built in, which the general route cannot run either."""
    from transformers.models.auto import modeling_auto as auto  # slow

    kind, own = config.model_type, getattr(config, "auto_map", None) or {}
    fills_masks = kind in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES or "AutoModelForMaskedLM" in own
    has_decoder = kind in auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES or "AutoModelForCausalLM" in own
    if fills_masks and not (has_decoder or getattr(config, "is_decoder", False) or getattr(config, "causal", False)):
        raise Refusal(f"This is a {kind} model: an encoder of a type that is not built in. {FIX}")
