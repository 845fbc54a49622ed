"""An EAGLE-3 head. It reads the inputs of a low, a middle and a high layer, and predicts from a smaller vocabulary."""

import math
from functools import partial

import torch

from pipeline.backends.protocols import Activations, LayerCache
from pipeline.core.step import Step
from pipeline.errors import Refusal
from pipeline.models.decoder import Decoder
from pipeline.models.draft_heads.head import DraftHead
from pipeline.models.draft_heads.specs import EagleSpec
from pipeline.models.families.eagle import read_eagle
from pipeline.models.layers.attention import AttentionInputs
from pipeline.models.layers.loader import LayerLoader, Stack
from pipeline.models.layers.parts import Project
from pipeline.models.loading.checkpoint import Checkpoint
from pipeline.models.loading.head_folder import HeadFolder
from pipeline.models.loading.weights import Weights

RENAMES = {"midlayer.": "model.layers.0.", "model.": "model.", "": "model."}
TABLE, OFFSETS = "model.embed_tokens.weight", "model.d2t"
FOR_TRAINING = {"model.t2d"}


class EagleHead(DraftHead):
    def __init__(self, model: Decoder, spec: EagleSpec, taps: tuple[int, ...], weights: Weights) -> None:
        own, backend, hidden = spec.architecture, model.backend, spec.architecture.hidden_size
        loader = LayerLoader(weights, backend, hidden, own.names, own.norm_epsilon, own.norm_offset, True)
        super().__init__(model, own.layers[0], loader.within("layers.0"))
        self.taps, self._eagle, width = taps, spec, len(taps) * spec.state_size
        self._fc = loader.matrix(Stack({"fc": hidden}, width), int8_form="int16")  # a residual stream has outliers
        self._fc_norm = loader.norm("input_norm", width) if spec.norm_before_fc else None
        self._tap_norms = [loader.norm(f"fc_norm.{tap}", spec.state_size) for tap in range(len(taps)) if spec.fc_norm]
        self._state_norm = loader.norm("layers.0.hidden_norm", hidden)
        self.output = loader.matrix(Stack({"lm_head": spec.draft_vocabulary_size}, hidden)), loader.norm("norm", hidden)
        self._tokens = _draft_vocabulary(weights, spec)
        if TABLE in weights or hidden != spec.state_size:
            self.embedding = backend.weights.table(loader.weight("embed_tokens", own.vocabulary_size, hidden))
        else:
            self.embedding = model.embedding

    def predict(self, results: Activations) -> list[int]:
        return [self._tokens[index] for index in super().predict(results)]

    def _model_states(self, source: Step, cache: LayerCache, inputs: AttentionInputs) -> Activations:
        ops, x, size = self._ops, self._model.tapped(source), self._eagle.state_size
        x = ops.normalise(x, self._fc_norm) if self._fc_norm else x
        if norms := self._tap_norms:
            x = ops.join([ops.normalise(x[:, tap * size : (tap + 1) * size], norm) for tap, norm in enumerate(norms)])
        return ops.linear(x, self._fc)

    def _join(self, embedded: Activations, states: Activations) -> tuple[Project, Activations]:
        ops = self._ops
        normalised = ops.normalise(states, self._state_norm)
        joined = ops.join([ops.normalise(embedded, self._mixer_norm), normalised])
        return partial(ops.linear, joined), normalised if self._eagle.norm_before_residual else states

    def _fed_back(self, results: Activations) -> Activations:
        return super()._fed_back(results) if self._eagle.norm_output else results


def _draft_vocabulary(weights: Weights, spec: EagleSpec) -> list[int]:
    """The model's token id for each of the head's outputs. The weight `d2t` stores the id minus the index."""
    tokens, size = torch.arange(spec.draft_vocabulary_size), spec.architecture.vocabulary_size
    if OFFSETS not in weights and len(tokens) == size:
        return tokens.tolist()
    if weights.shape(OFFSETS) != tokens.shape:
        raise Refusal(f"It needs a weight d2t, with an entry for each of its {len(tokens):,} draft tokens.")
    tokens += weights.read(OFFSETS).long()
    if tokens.min() < 0 or tokens.max() >= size:
        raise Refusal(f"Its weight d2t leads to tokens outside the vocabulary of {size:,}.")
    return tokens.tolist()


def _with_stored_names(message: str, weights: Weights) -> str:
    """Undo `RENAMES` in a message, so that it names a weight as the head's file does."""
    if any(name.startswith("midlayer.") for name in weights.shapes):
        message = message.replace("weight model.layers.0.", "weight midlayer.")
    has_prefix = any(name.startswith("model.") for name in weights.shapes)
    return message if has_prefix else message.replace("weight model.", "weight ")


class StoredEagle:
    """A `StoredHead`: an EAGLE-3 head in a folder or on the hub, checked against the model."""

    def __init__(self, name: str, option: str, checkpoint: Checkpoint) -> None:
        self._folder, self._subject = HeadFolder(name, option, RENAMES), f"{option}={name}"
        self._spec = spec = read_eagle(self._subject, self._folder.config)
        model, count = checkpoint.architecture, len(checkpoint.architecture.layers)
        unsuited = f"{self._subject} was not trained for {checkpoint.name}"
        for what, expected, found in [
            ("hidden size", spec.state_size, model.hidden_size),
            ("vocabulary", spec.architecture.vocabulary_size, model.vocabulary_size),
        ]:
            if expected != found:
                raise Refusal(f"{unsuited}: it needs a {what} of {expected:,}, and the model's is {found:,}.")
        self._taps = tuple(sorted(spec.taps or (2, count // 2, count - 3)))
        last = max(index for index, layer in enumerate(model.layers) if layer.mixer.cache)
        if self._taps[0] < 0 or self._taps[-1] > last:
            raise Refusal(
                f"{self._subject} reads the inputs of layers {list(self._taps)}, "
                f"but in {checkpoint.name} a head can read only layers 0 to {last}."
            )

    def fetch(self) -> int:
        return sum(math.prod(shape) for shape in self._folder.weights.shapes.values())

    def load(self, model: Decoder) -> EagleHead:
        weights = self._folder.weights
        progress = weights.restart_progress()
        try:
            head = EagleHead(model, self._spec, self._taps, weights)
        except Refusal as refusal:
            raise Refusal(f"Cannot load {self._subject}. {_with_stored_names(str(refusal), weights)}") from None
        if unknown := progress.unread - FOR_TRAINING:
            name = weights.tensors[min(unknown)].name
            raise Refusal(f"{self._subject} has a weight {name}, so it is a variant of EAGLE-3 that is not supported.")
        return head
