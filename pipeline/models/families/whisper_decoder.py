"""Whisper's decoder, on the same scheduler and pages as any other model.

A request's first positions stand for its audio. Their slots hold the KV of cross-attention, so samples, repeated rows
and language detection share them as they would any prefix. The text tokens follow, from the start of a page.
"""

from array import array
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from pipeline.backends.protocols import Activations, AttentionPlan, Backend, Batch, Buffer, Matrix, Norm, RopeTable
from pipeline.backends.specs import CacheSpec
from pipeline.core.step import PendingOutputs, Step, packed_integers
from pipeline.models.architecture import Architecture
from pipeline.models.layers.rope import no_rope
from pipeline.models.loading.weights import Weights
from pipeline.models.paged import PagedModel


class WhisperLayer(NamedTuple):
    cache: CacheSpec
    attention_norm: Norm
    qkv: Matrix
    attention_output: Matrix
    cross_norm: Norm
    cross_query: Matrix
    audio_kv: Matrix
    cross_output: Matrix
    mlp_norm: Norm
    up: Matrix
    down: Matrix


class TextInputs(NamedTuple):
    """The text tokens of a step, prepared: all that the forward pass reads."""

    batch: Batch
    tokens: Buffer
    rope: RopeTable
    positions: Buffer  # counted from the end of the audio
    self_attention: AttentionPlan
    cross_attention: AttentionPlan
    logits_indexes: Buffer | None


class WhisperDecoder(PagedModel):
    layers: Sequence[WhisperLayer]

    def __init__(self, architecture: Architecture, weights: Weights, backend: Backend, config: Any) -> None:
        super().__init__(architecture, backend)
        self._weights, self._config, (self._attention,) = weights, config, architecture.attentions
        self._rope = no_rope(self._attention.cache.head_size)  # Whisper adds learnt positions to its input
        with backend.active():
            self._load_vocabulary(weights)
            positions = weights.get("model.embed_positions.weight", config.max_target_positions, config.d_model)
            self._positions = backend.weights.table(positions)
            self._final_norm = self._layer_norm("model.layer_norm")
            self.layers = [self._layer(f"model.layers.{index}") for index in range(config.decoder_layers)]

    def prepare(self, step: Step) -> TextInputs:
        attention, upload = self.backend.attention, self.backend.ops.upload
        first_text = self.architecture.encoder_positions
        positions = packed_integers([position - first_text for position in step.positions])
        text_tables = packed_integers([start + first_text // step.page_size for start in step.table_starts])
        last_audio = packed_integers([self._config.max_source_positions - 1] * len(positions))
        # Self-attention skips the audio's pages. Cross-attention puts every query at the audio's last position.
        views = replace(step, positions=positions, table_starts=text_tables), replace(step, positions=last_audio)
        own, cross = (attention.plan(attention.prepare(view), self._attention) for view in views)
        batch, tokens = attention.prepare(step), self.backend.sampler.input_tokens(step)
        rope = attention.rope_table(batch, self._rope)
        wanted = upload(np.array(step.logits_indexes, np.int64)) if step.logits_indexes else None
        return TextInputs(batch, tokens, rope, upload(np.array(positions)), own, cross, wanted)

    def forward(self, text: TextInputs) -> Activations | None:
        ops, attention = self.backend.ops, self.backend.attention
        x = ops.embed(self.embedding, text.tokens) + ops.embed(self._positions, text.positions)
        for layer, cache in self._loaded_layers(text.batch):
            queries = attention.write_kv(cache, ops.linear(x, layer.qkv, layer.attention_norm), text.batch, text.rope)
            x = ops.linear(attention.attend(cache, queries, text.self_attention), layer.attention_output, add_to=x)
            queries = ops.linear(x, layer.cross_query, layer.cross_norm)
            x = ops.linear(attention.attend(cache, queries, text.cross_attention), layer.cross_output, add_to=x)
            x = ops.linear(ops.gelu(ops.linear(x, layer.up, layer.mlp_norm)), layer.down, add_to=x)
        return None if text.logits_indexes is None else x[text.logits_indexes]

    def _execute(self, step: Step) -> PendingOutputs:
        """Split the step in two passes. The first one loads from the lower tiers, and the last makes the copies."""
        is_audio = np.array(step.positions) < self.architecture.encoder_positions
        audio, text = _only(step, is_audio), _only(step, ~is_audio)
        if audio.tokens and text.tokens:
            audio, text = replace(audio, copy_from=array("i"), copy_to=array("i")), replace(text, wait_for_layer=None)
        pending = [self._store_audio(audio)] if audio.tokens else []
        if text.tokens:
            inputs, head = self.prepare(text), (self.head, self._final_norm)
            pending.append(self.backend.sampler.submit(inputs.batch, self.forward(inputs), head, None))
        return lambda: [output for wait in pending for output in wait()]

    def _store_audio(self, step: Step) -> PendingOutputs:
        attention, sampler, batch = self.backend.attention, self.backend.sampler, self.backend.attention.prepare(step)
        states, rope = self._embed(batch, sampler.input_tokens(step)), attention.rope_table(batch, self._rope)
        for layer, cache in self._loaded_layers(batch):
            attention.write_kv(cache, self.backend.ops.linear(states, layer.audio_kv), batch, rope)
        return sampler.submit(batch, None, None, None)

    def _profiled_layers(self) -> Sequence[WhisperLayer]:
        return self.layers[-2:]

    def _layer(self, name: str) -> WhisperLayer:
        width, mlp = self._config.d_model, self._config.decoder_ffn_dim
        own, cross = f"{name}.self_attn", f"{name}.encoder_attn"
        return WhisperLayer(
            cache=self._attention.cache,
            attention_norm=self._layer_norm(f"{own}_layer_norm"),
            qkv=self._matrix([f"{own}.{letter}_proj" for letter in "qkv"], width, width),
            attention_output=self._matrix([f"{own}.out_proj"], width, width),
            cross_norm=self._layer_norm(f"{cross}_layer_norm"),
            cross_query=self._matrix([f"{cross}.q_proj"], width, width),
            audio_kv=self._matrix([f"{cross}.{letter}_proj" for letter in "kv"], width, width),
            cross_output=self._matrix([f"{cross}.out_proj"], width, width),
            mlp_norm=self._layer_norm(f"{name}.final_layer_norm"),
            up=self._matrix([f"{name}.fc1"], mlp, width),
            down=self._matrix([f"{name}.fc2"], width, mlp),
        )

    def _matrix(self, modules: list[str], rows: int, inputs: int) -> Matrix:
        get = self._weights.get
        biases = [torch.zeros(rows) if name.endswith("k_proj") else get(f"{name}.bias", rows) for name in modules]
        return self.backend.weights.matrix([self._weights.matrix(name, rows, inputs) for name in modules], biases)

    def _layer_norm(self, module: str) -> Norm:
        weight, bias = (self._weights.get(f"{module}.{name}", self._config.d_model) for name in ("weight", "bias"))
        return self.backend.weights.norm(weight, self.architecture.norm_epsilon, bias)


def _only(step: Step, is_kept: NDArray[np.bool_]) -> Step:
    """The part of a step that concerns these of its tokens."""
    if is_kept.all():
        return step

    def kept(values: "array[int]") -> "array[int]":
        return array("i", np.array(values, np.int32)[is_kept].tobytes())

    moved = np.cumsum(is_kept) - 1
    return replace(
        step,
        tokens=kept(step.tokens),
        positions=kept(step.positions),
        slots=kept(step.slots),
        table_starts=kept(step.table_starts),
        logits_indexes=packed_integers([moved[at] for at in step.logits_indexes if is_kept[at]]),
        sampling=[metadata for at, metadata in zip(step.logits_indexes, step.sampling, strict=True) if is_kept[at]],
        uniforms=array("d", (u for at, u in zip(step.logits_indexes, step.uniforms, strict=False) if is_kept[at])),
        embeddings=[span._replace(at=int(moved[span.at])) for span in step.embeddings if is_kept[span.at]],
    )
