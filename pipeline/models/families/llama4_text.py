"""Llama 4's decoder: MoE, chunked attention in the layers with RoPE, and an attention temperature in those without."""

from dataclasses import replace

from pipeline.backends.specs import MoeRouting
from pipeline.models.families.text import TextFamily
from pipeline.models.layers.attention import AttentionSpec, AttentionTemperature
from pipeline.models.layers.names import WeightNames
from pipeline.models.layers.parts import FeedForwardSpec
from pipeline.models.layers.qkv import QkvSpec
from pipeline.models.layers.rope import no_rope


class Llama4Text(TextFamily):
    names = WeightNames(mlp="feed_forward", moe="feed_forward", router="router", shared_expert="shared_expert")
    # transformers takes the temperature from a token's index in the batch, which the fallback's short trial would miss.
    has_fallback = False

    def attention(self, index: int) -> AttentionSpec:
        config, layer = self.config, super().attention(index)
        if config.layer_types[index] == "chunked_attention":
            layer = replace(layer, attention=replace(layer.attention, chunk=config.attention_chunk_size))
        if not config.no_rope_layers[index]:  # despite its name, this is true for the layers that have RoPE
            temperature = AttentionTemperature(config.attn_scale, config.floor_scale, offset=1)
            layer = replace(layer, rope=no_rope(config.head_dim))
            return replace(layer, temperature=temperature) if config.attn_temperature_tuning else layer
        projections = QkvSpec(self.attention_bias, "unweighted" if config.use_qk_norm else None, interleaved_rope=True)
        # The model normalises after RoPE, which undoes RoPE's scale. We normalise before it.
        rope = replace(self.rope, scale=1.0) if config.use_qk_norm else self.rope
        return replace(layer, projections=projections, rope=rope)

    def mlp(self, index: int) -> FeedForwardSpec:
        config = self.config
        if index not in config.moe_layers:
            return self.dense(config.intermediate_size_mlp)
        routing = MoeRouting(config.num_experts_per_tok, normalised=False, sigmoid=True, shared=1, weighs_inputs=True)
        return self.moe(config.num_local_experts, config.intermediate_size, routing)
