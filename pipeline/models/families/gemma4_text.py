"""Gemma 4's decoder. Its full-attention layers have larger heads, which RoPE rotates in part.

The small models have per-layer embeddings, and their last layers read the KV of earlier ones. The large ones make keys
and values with one projection, and one has experts beside each MLP.
"""

from dataclasses import replace

from pipeline.backends.specs import MoeRouting
from pipeline.errors import NotBuiltIn
from pipeline.models.architecture import Architecture, LayerSpec
from pipeline.models.families.text import TextFamily, full_attention
from pipeline.models.layers.attention import AttentionSpec
from pipeline.models.layers.mlp_and_moe import MlpAndMoeSpec
from pipeline.models.layers.names import WeightNames
from pipeline.models.layers.parts import FeedForwardSpec
from pipeline.models.layers.per_layer_embeddings import PerLayerEmbeddingSpec
from pipeline.models.layers.qkv import QkvSpec
from pipeline.models.layers.rope import read_rope


class Gemma4Text(TextFamily):
    names = WeightNames(mlp_norm="pre_feedforward_layernorm", moe="", router="router.proj")
    activation_key = "hidden_activation"
    unsupported_settings = ()
    sandwich_norms = True

    def architecture(self) -> Architecture:
        config = self.config
        return replace(
            super().architecture(),
            embedding_scale=config.hidden_size**0.5,
            logit_soft_cap=config.final_logit_softcapping,
            per_layer_embeddings=self._per_layer_embeddings(),
        )

    def layer(self, index: int) -> LayerSpec:
        return replace(super().layer(index), cache_of=self._cache_of(index), scaled=True)

    def attention(self, index: int) -> AttentionSpec:
        config, layer_type, bias = self.config, self.config.layer_types[index], self.attention_bias
        own_config, window = config.per_layer_config[index], self.window_by_layer_type(index)
        # Only the sliding-window layers let a picture's tokens see each other.
        attention = replace(full_attention(own_config), window=window, scale=1.0, causal=not window)
        projections = QkvSpec(bias, "weighted", only_queries=True)
        if self._cache_of(index) is None:
            keys_as_values = config.attention_k_eq_v and not window
            projections = QkvSpec(bias, "weighted", value_norm=True, keys_as_values=keys_as_values)
        return AttentionSpec(attention, read_rope(own_config, attention.cache.head_size, layer_type), projections, bias)

    def mlp(self, index: int) -> FeedForwardSpec:
        config = self.config
        is_wide = config.use_double_wide_mlp and self._cache_of(index) is not None
        mlp = self.dense(config.intermediate_size * (2 if is_wide else 1))
        if not getattr(config, "enable_moe_block", False):
            return mlp
        routing = MoeRouting(config.top_k_experts, normalised=True)
        return MlpAndMoeSpec(mlp, self.moe(config.num_experts, config.moe_intermediate_size, routing))

    def _cache_of(self, index: int) -> int | None:
        """For a layer that shares KV, the last layer of its type that does not."""
        types, writers = self.config.layer_types, self.config.num_hidden_layers - self.config.num_kv_shared_layers
        if index < writers:
            return None
        if types[index] not in types[:writers]:
            raise NotBuiltIn("The model reads KV that none of its layers writes, so it cannot run by itself.")
        return max(earlier for earlier in range(writers) if types[earlier] == types[index])

    def _per_layer_embeddings(self) -> PerLayerEmbeddingSpec | None:
        config = self.config
        if not (size := getattr(config, "hidden_size_per_layer_input", 0)):
            return None
        if (vocabulary := config.vocab_size_per_layer_input) < config.vocab_size:
            raise NotBuiltIn("Some of the model's tokens have no per-layer embedding, which is not supported.")
        return PerLayerEmbeddingSpec(
            vocabulary, config.num_hidden_layers, size, self.activation, config.pad_token_id or 0
        )
