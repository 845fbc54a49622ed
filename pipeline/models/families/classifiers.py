"""The head of each family's sequence classifier: which hidden state it reads, and what its layers are called."""

from typing import Any

from pipeline.errors import Refusal
from pipeline.models.loading.weights import Weights
from pipeline.models.pooled.head import Head, Vector, dense, layer_norm

# The layer that reads the first token's state, its activation, and the layer that gives the logits.
_ROBERTA = ("classifier.dense", "tanh", "classifier.out_proj")
TWO_LAYERS = {
    "bert": ("model.pooler.dense", "tanh", "classifier"),
    "camembert": _ROBERTA,
    "distilbert": ("pre_classifier", "relu", "classifier"),
    "mpnet": _ROBERTA,
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
}


def classifier_head(name: str, config: Any, weights: Weights, width: int) -> Head:
    def read(tensor: str, shape: tuple[int, ...]) -> Vector:
        return weights.get(tensor, *shape).float().numpy()

    labels = config.num_labels
    if config.model_type in TWO_LAYERS:
        first, activation, last = TWO_LAYERS[config.model_type]
        layers = dense(read, first, width, width, True, activation), dense(read, last, labels, width, True)
        return Head(("first",), layers, labels)
    if config.model_type == "modernbert":
        hidden = dense(read, "head.dense", width, width, config.classifier_bias, config.classifier_activation)
        norm = layer_norm(read, "head.norm", width, config.norm_bias, config.norm_eps)
        output = dense(read, "classifier", labels, width, True)
        return Head(("mean" if config.classifier_pooling == "mean" else "first",), (hidden, norm, output), labels)
    if "score.weight" not in weights:
        raise Refusal(f"{name} has no score.weight, and Prefold does not know the head of its {config.model_type}.")
    return Head(("last",), (dense(read, "score", labels, width, "score.bias" in weights),), labels)
