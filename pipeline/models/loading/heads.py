"""Tells a language model from a checkpoint with another head, or with none.

With tied embeddings such a checkpoint lacks no weight that a language model loads, so it would run and write nonsense.
"""

import logging
import re
from typing import Any

from pipeline.models.architecture import Architecture
from pipeline.models.loading.prefixes import TABLE
from pipeline.models.loading.weights import Weights
from pipeline.models.pooled.labels import read_labels

TASK_CLASS = re.compile("Classification|Classifier|Reward|Regression|QuestionAnswering|MultipleChoice")
TASK_WEIGHTS = ("score.", "classifier.", "qa_outputs.")
HEAD_WEIGHTS = ("lm_head.weight", "embed_out.weight")
FIX = "Use the language model that it was trained from, or dag=embed"


def fault_in_config(name: str, config: Any) -> str | None:
    """Why the model has no next-token logits, if config.json shows that."""
    if not (saved_as := task_class(config)):
        return None
    fix = "Use dag=classify, or dag=rerank if it is a reranker" if read_labels(config) else FIX
    return f"{name} is a {saved_as}, which gives labels or scores and is not a language model. {fix}"


def task_class(config: Any) -> str | None:
    """The class that saved the checkpoint, if its head gives labels or scores."""
    classes = config.architectures or []
    return str(classes[0]) if classes and all(map(TASK_CLASS.search, classes)) else None


def is_headless(weights: Weights) -> bool:
    """Whether a decoder was saved without a language-model head on purpose: bare, or with another head."""
    return "lm_head.weight" not in weights and (
        TABLE in weights.shapes or any(weight.startswith(TASK_WEIGHTS) for weight in weights.shapes)
    )


def fault_in_weights(name: str, config: Any, architecture: Architecture, weights: Weights) -> str | None:
    """Why the model has no next-token logits, if its weights' names show that. Warns of a backbone that can run."""
    if any(weight.endswith(HEAD_WEIGHTS) for weight in weights.shapes):
        return None
    if head := next((weight for weight in weights.shapes if weight.startswith(TASK_WEIGHTS)), None):
        return f"{name} ends in {head}, which gives labels or scores, so it is not a language model. {FIX}"
    if backbone := _backbone_class(config):
        subject = f"{name} is a {backbone}, which has no language-model head"
        if architecture.is_fallback:
            has_tied_head = getattr(config, "tie_word_embeddings", False)
        else:
            has_tied_head = (
                architecture.tied_head and "model.embed_tokens.weight" in weights and not is_headless(weights)
            )
        if not has_tied_head:
            return f"{subject}. {FIX}"
        logging.getLogger("prefold").warning(
            f"Warning: {subject}. Its embeddings serve as one, which is right only if it was trained to predict text."
        )
    elif not architecture.is_fallback and is_headless(weights):
        return f"{name} was saved without a language-model head, as embedding models are. Use dag=embed"
    return None


def _backbone_class(config: Any) -> str | None:
    """The class that saved the checkpoint, if that is the bare model of its type."""
    saved_as = str(next(iter(config.architectures or []), ""))
    if not saved_as.endswith("Model"):
        return None
    from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES  # slow

    return saved_as if MODEL_MAPPING_NAMES.get(config.model_type) == saved_as else None
