"""Whisper's decoder, on the same scheduler and pages as any other.

A request's first positions are its sound. Their slots hold the keys and values of cross-attention, so samples, repeats
and the detection of the language share them as they would any prefix. The tokens follow, from the start of a page.
"""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from pipeline.backends.protocol import Attention, LayerCache, Matrix, Norm
from pipeline.core.step import PendingOutputs, Step
from pipeline.models.decoder import Decoder


@dataclass(frozen=True)
class SpeechLayer:
    attention: Attention
    attention_norm: Norm
    qkv: Matrix
    attention_output: Matrix
    cross_norm: Norm
    cross_query: Matrix
    sound_qkv: Matrix  # the cache takes keys and values beside queries, which go unused
    cross_output: Matrix
    mlp_norm: Norm
    up: Matrix
    down: Matrix


class SpeechDecoder(Decoder):
    def _load_layers(self) -> None:
        architecture = self.architecture
        shape = architecture.context_length - architecture.sound_positions, architecture.hidden_size
        self.places = self.backend.table(self._weights.get("model.embed_positions.weight", *shape))
        self.final_norm = self._layer_norm("model.layer_norm")
        self.layers = [self._speech_layer(f"model.layers.{i}", each) for i, each in enumerate(architecture.layers)]

    def _run(self, step: Step, layers: Sequence[Any], caches: Sequence[LayerCache]) -> PendingOutputs:
        is_sound = [position < self.architecture.sound_positions for position in step.positions]
        sound, text = (_only(step, [at for at, each in enumerate(is_sound) if each == kind]) for kind in (True, False))
        if not text.tokens:
            return self._hear(sound, layers, caches)
        if not sound.tokens:
            return self._speak(text, layers, caches)
        heard = self._hear(replace(sound, copy_from=array("i"), copy_to=array("i")), layers, caches)
        spoken = self._speak(replace(text, wait_for_layer=None), layers, caches)
        return lambda: heard() + spoken()

    def _hear(self, step: Step, layers: Sequence[SpeechLayer], caches: Sequence[LayerCache]) -> PendingOutputs:
        ops = self.backend
        batch = ops.batch(step, self.architecture.rotary)
        states = self._embed(step, batch)
        for layer, cache in self._arrived(step, batch, layers, caches):
            ops.write_cache(cache, ops.linear(states, layer.sound_qkv), batch, None, None)
        return ops.submit(batch, None)

    def _speak(self, step: Step, layers: Sequence[SpeechLayer], caches: Sequence[LayerCache]) -> PendingOutputs:
        ops, architecture = self.backend, self.architecture
        places = _integers(position - architecture.sound_positions for position in step.positions)
        tables = _integers(start + architecture.sound_positions // step.page_size for start in step.table_starts)
        last_sound = _integers([architecture.heard_positions - 1] * len(places))
        batch, among_tokens, over_sound = (
            ops.batch(each, architecture.rotary)
            for each in (
                step,
                replace(step, tokens=places, positions=places, table_starts=tables),
                replace(step, positions=last_sound),
            )
        )

        x = self._embed(step, batch) + ops.embed(self.places, among_tokens)
        for layer, cache in self._arrived(step, batch, layers, caches):
            queries = ops.write_cache(cache, ops.linear(x, layer.qkv, layer.attention_norm), batch, None, None)
            x = ops.linear(ops.attend(cache, queries, among_tokens, layer.attention), layer.attention_output, add_to=x)
            queries = ops.linear(x, layer.cross_query, layer.cross_norm)
            x = ops.linear(ops.attend(cache, queries, over_sound, layer.attention), layer.cross_output, add_to=x)
            x = ops.linear(ops.gelu(ops.linear(x, layer.up, layer.mlp_norm)), layer.down, add_to=x)
        if not step.logits_indexes:
            return ops.submit(batch, None)
        batch, (x,) = ops.keep_outputs(batch, x)
        return ops.submit(batch, ops.choose(x, self.head, self.final_norm, step))

    def _speech_layer(self, name: str, attention: Attention) -> SpeechLayer:
        width, mlp = self.architecture.hidden_size, self.architecture.mlp_size
        own, cross = f"{name}.self_attn", f"{name}.encoder_attn"
        return SpeechLayer(
            attention=attention,
            attention_norm=self._layer_norm(f"{own}_layer_norm"),
            qkv=self._biased([f"{own}.{letter}_proj" for letter in "qkv"], width, width),
            attention_output=self._biased([f"{own}.out_proj"], width, width),
            cross_norm=self._layer_norm(f"{cross}_layer_norm"),
            cross_query=self._biased([f"{cross}.q_proj"], width, width),
            sound_qkv=self._biased([f"{cross}.{letter}_proj" for letter in "qkv"], width, width),
            cross_output=self._biased([f"{cross}.out_proj"], width, width),
            mlp_norm=self._layer_norm(f"{name}.final_layer_norm"),
            up=self._biased([f"{name}.fc1"], mlp, width),
            down=self._biased([f"{name}.fc2"], width, mlp),
        )

    def _biased(self, modules: list[str], rows: int, inputs: int) -> Matrix:
        get = self._weights.get
        biases = [torch.zeros(rows) if each.endswith("k_proj") else get(f"{each}.bias", rows) for each in modules]
        return self.backend.matrix([get(f"{each}.weight", rows, inputs) for each in modules], biases)

    def _layer_norm(self, module: str) -> Norm:
        weight, bias = (
            self._weights.get(f"{module}.{name}", self.architecture.hidden_size) for name in ("weight", "bias")
        )
        return self.backend.norm(weight, self.architecture.norm_epsilon, bias)


def _integers(values: Iterable[int]) -> "array[int]":
    return array("i", values)


def _only(step: Step, indexes: list[int]) -> Step:
    """The part of a step that concerns these of its tokens."""
    moved = {old: new for new, old in enumerate(indexes)}
    return replace(
        step,
        tokens=_integers(step.tokens[at] for at in indexes),
        positions=_integers(step.positions[at] for at in indexes),
        slots=_integers(step.slots[at] for at in indexes),
        table_starts=_integers(step.table_starts[at] for at in indexes),
        logits_indexes=_integers(moved[at] for at in step.logits_indexes if at in moved),
        sampling=[draw for at, draw in zip(step.logits_indexes, step.sampling, strict=True) if at in moved],
        embeddings=[each._replace(at=moved[each.at]) for each in step.embeddings if each.at in moved],
    )
