"""The head for multi-token prediction (MTP) that a checkpoint carries. It shares the model's vocabulary matrices."""

import logging
import math
from functools import partial

from pipeline.backends.protocols import Activations, LayerCache
from pipeline.core.step import Step
from pipeline.errors import Refusal
from pipeline.models.decoder import Decoder
from pipeline.models.draft_heads.head import DraftHead
from pipeline.models.draft_heads.specs import MtpSpec
from pipeline.models.layers.attention import AttentionInputs
from pipeline.models.layers.loader import LayerLoader, Stack
from pipeline.models.layers.parts import Project
from pipeline.models.loading.checkpoint import Checkpoint
from pipeline.models.loading.weights import Weights

OTHERWISE = "Use speculation=ngram, draft or eagle"
COPIES = ("embed_tokens.weight", "head.weight")  # of the model's own


class MtpHead(DraftHead):
    """An MTP head, which reads the model's final hidden states.

    The model does not compute those for prompt tokens, which stop once the last layer has written their KV. So the head
    taps that layer's input, and finishes the layer only for the rows that it drafts for.
    """

    def __init__(self, model: Decoder, spec: MtpSpec, weights: Weights) -> None:
        architecture, hidden = model.architecture, model.architecture.hidden_size
        norms = architecture.norm_epsilon, architecture.norm_offset
        loader = LayerLoader(weights, model.backend, hidden, architecture.names, *norms, True, spec.module)
        super().__init__(model, spec.layer, loader.within(spec.layer_module))
        self.taps, self.embedding = (len(architecture.layers) - 1,), model.embedding
        self.output = model.head, loader.norm(spec.final_norm, hidden)
        self._norms = loader.norm(spec.embedding_norm, hidden), loader.norm(spec.state_norm, hidden)
        self._projection = loader.matrix(Stack({spec.projection: hidden}, 2 * hidden))

    def _model_states(self, source: Step, cache: LayerCache, inputs: AttentionInputs) -> Activations:
        return self._model.finish_last_layer(source, self._model.tapped(source), cache, inputs)

    def _join(self, embedded: Activations, states: Activations) -> tuple[Project, Activations]:
        ops = self._ops
        x = ops.linear(ops.join([*map(ops.normalise, (embedded, states), self._norms)]), self._projection)
        return partial(ops.linear, x, norm=self._mixer_norm), x


class StoredMtp:
    """A `StoredHead`: the MTP head among the weights of the model's own checkpoint."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        name, architecture = checkpoint.name, checkpoint.architecture
        if not architecture.mtp:
            kind = checkpoint.config.model_type
            raise Refusal(f"speculation=mtp does not support {kind} models, such as {name}. {OTHERWISE}.")
        if architecture.layers[-1].mixer != architecture.mtp.layer.mixer:
            raise Refusal(f"speculation=mtp needs full attention in the last layer of {name}. {OTHERWISE}.")
        if architecture.mtp.has_own_embeddings:
            raise Refusal(
                f"{name} sets mtp_use_dedicated_embeddings, and speculation=mtp supports only heads that share "
                f"the model's embeddings. {OTHERWISE}."
            )
        self._checkpoint, self._spec = checkpoint, architecture.mtp

    def fetch(self) -> int:
        spec, weights = self._spec, self._checkpoint.weights
        if (projection := f"{spec.module}.{spec.projection}.weight") not in weights:
            raise Refusal(
                f"{self._checkpoint.name} has no head for speculation=mtp: it lacks {projection}. Fine-tunes and "
                f"conversions to MLX often leave the head out, and none is read from GGUF. {OTHERWISE}, "
                "or the original checkpoint."
            )
        used = self._names_in(spec.module) - self._names_in(spec.second_layer)
        return sum(math.prod(weights.shape(name)) for name in used if not name.endswith(COPIES))

    def load(self, model: Decoder) -> MtpHead:
        if self._names_in(self._spec.second_layer):
            logging.getLogger("prefold").warning(
                f"Note: {self._checkpoint.name} has several MTP layers. Only the first is used, for every draft token."
            )
        return MtpHead(model, self._spec, self._checkpoint.weights)

    def _names_in(self, module: str) -> set[str]:
        return {name for name in self._checkpoint.weights.tensors if name.startswith(f"{module}.")}
