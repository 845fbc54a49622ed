"""Describes a model by its features. A family's file makes these specs, and the shared decoder is built from them."""

from dataclasses import dataclass, field

from pipeline.backends.recurrence import StateSpec
from pipeline.backends.specs import Attention, LogitTransform
from pipeline.models.draft_heads.specs import MtpSpec
from pipeline.models.layers.attention import AttentionSpec
from pipeline.models.layers.loader import Stack
from pipeline.models.layers.mla import MlaSpec
from pipeline.models.layers.names import WeightNames
from pipeline.models.layers.parts import FeedForwardSpec, MixerSpec
from pipeline.models.layers.per_layer_embeddings import PerLayerEmbeddingSpec
from pipeline.models.text_encoder.spec import EncoderSpec


@dataclass(frozen=True)
class LayerSpec:
    mixer: MixerSpec
    mlp: FeedForwardSpec
    sandwich_norms: bool = False  # the outputs of the mixer and of the MLP are normalised too
    cache_of: int | None = None  # the earlier layer whose cache the mixer reads, if it has none of its own
    scaled: bool = False  # the layer's result is multiplied by a learnt number


@dataclass(frozen=True)
class Architecture:
    vocabulary_size: int
    hidden_size: int
    context_length: int
    tied_head: bool = False
    long_rope_after: int | None = None  # every token of a longer sequence has RoPE's `long_frequencies`

    # For the shared decoder.
    layers: tuple[LayerSpec, ...] = ()
    names: WeightNames = field(default_factory=WeightNames)
    norm_epsilon: float = 1e-5
    norm_offset: int = 0  # added to each norm's stored weight
    embedding_scale: float | None = None
    residual_scale: float | None = None  # of what each mixer and MLP adds to the residual stream
    logit_scale: float = 1.0
    logit_soft_cap: float | None = None
    per_layer_embeddings: PerLayerEmbeddingSpec | None = None
    mtp: MtpSpec | None = None  # the draft head that the family's checkpoints may carry

    # For a model that runs on other code, and so has no `layers`.
    text_encoder: EncoderSpec | None = None
    own_attention: Attention | None = None  # on the fallback, only a guess from the config
    is_fallback: bool = False  # transformers' own modules run it
    encoder_positions: int = 0  # positions before a request's tokens, whose slots hold the KV of cross-attention

    @property
    def attentions(self) -> list[Attention]:
        """The attention of each layer that has a paged cache."""
        if self.own_attention:
            return [self.own_attention]
        return [mixer.attention for mixer in self._attention_specs() if mixer.cache]

    @property
    def is_bidirectional(self) -> bool:
        """Whether it is a text encoder, whose tokens see those after them too. It has no next-token logits."""
        return self.text_encoder is not None

    @property
    def is_recurrent(self) -> bool:
        return any(isinstance(layer.mixer.cache, StateSpec) for layer in self.layers)

    @property
    def logit_transform(self) -> LogitTransform | None:
        transform = LogitTransform(self.logit_scale, self.logit_soft_cap)
        return None if transform == LogitTransform() else transform

    @property
    def takes_adapters(self) -> bool:
        """Whether a LoRA adapter's matrices line up with ours. MLA absorbs some of its own into others."""
        return bool(self.layers) and not any(isinstance(spec.projections, MlaSpec) for spec in self._attention_specs())

    @property
    def projection_shapes(self) -> dict[str, tuple[int, int]]:
        """The outputs and inputs of each projection that an adapter may change, by its name in the checkpoint."""
        hidden, embeddings = self.hidden_size, self.per_layer_embeddings
        stacks: list[Stack] = [embeddings.stack(hidden)] if embeddings else []
        for index, layer in enumerate(self.layers):
            own = [*layer.mixer.stacks(hidden, self.names), *layer.mlp.stacks(hidden, self.names)]
            own += embeddings.layer_stacks(hidden) if embeddings else []
            stacks += [stack.within(f"layers.{index}") for stack in own]
        return {module: shape for stack in stacks for module, shape in stack.within("model").shapes.items()}

    @property
    def flops_per_token(self) -> int:
        """Those of the layers' matrix products, without attention's own. Zero if the model runs on other code."""
        routed = 3 * self.hidden_size * sum(layer.mlp.routed_size for layer in self.layers)  # gate, up and down
        return 2 * (sum(outputs * inputs for outputs, inputs in self.projection_shapes.values()) + routed)

    def _attention_specs(self) -> list[AttentionSpec]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, AttentionSpec)]
