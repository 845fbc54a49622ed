"""Gemma 4. The usual keys describe its full-attention layers, and those that end in `_swa` the others."""

from pipeline.errors import Refusal
from pipeline.models.families.gemma4_text import Gemma4Text
from pipeline.models.families.gguf.family import Config
from pipeline.models.families.gguf.gemma import Gemma
from pipeline.models.families.gguf.metadata import ORIGINAL, Metadata
from pipeline.models.families.gguf.rope import rope_factors
from pipeline.models.families.gguf.tensors import Named, Tensors, within

UNROTATED = 1e20  # a larger factor stands for a pair that RoPE leaves alone
MOE_NORMS = {
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
}


class Gemma4(Gemma):
    model_type = "gemma4_text"
    names = Gemma4Text.names
    has_qk_norm = True

    def __init__(self, metadata: Metadata, tensors: Tensors) -> None:
        super().__init__(metadata, tensors)
        self.slides = metadata.pattern("attention.sliding_window_pattern", self.layers, 6)
        if self.slides[-1]:  # transformers would change it
            raise metadata.refusal("attention.sliding_window_pattern")
        self.writers = self.layers - metadata.count("attention.shared_kv_layers", 0)
        if self.writers < 1:
            raise metadata.refusal("attention.shared_kv_layers")
        self.sliding_head_size = metadata.count("attention.key_length_swa")
        self.layer_kv_heads = metadata.counts("attention.head_count_kv", self.layers)
        self.mlp_sizes = metadata.counts("feed_forward_length", self.layers)
        self.per_layer_size = metadata.count("embedding_length_per_layer_input", 0)
        self.has_experts = metadata.count("expert_count", 0) > 0
        first_full = tensors.layer(self.slides.index(False))
        self.keys_as_values = "attn_k.weight" in first_full and "attn_v.weight" not in first_full

    def config(self) -> Config:
        per_layer = {"hidden_size_per_layer_input": self.per_layer_size, "vocab_size_per_layer_input": self.vocabulary}
        return super().config() | self.window_config(6) | per_layer

    def attention_config(self) -> Config:
        self.metadata.expect("attention.value_length_swa", self.sliding_head_size)
        self.metadata.expect("rope.dimension_count_swa", self.sliding_head_size)
        full_kv_heads = self._kv_heads(sliding=False)
        if not self.keys_as_values and full_kv_heads != self.kv_heads:
            raise self.metadata.refusal("attention.head_count_kv")
        return super().attention_config() | {
            "head_dim": self.sliding_head_size,
            "global_head_dim": self.head_size,
            "num_global_key_value_heads": full_kv_heads,
            "attention_k_eq_v": self.keys_as_values,
            "num_kv_shared_layers": self.layers - self.writers,
        }

    def mlp_config(self) -> Config:
        size = self.metadata.one_of("feed_forward_length", self.mlp_sizes[: self.writers])
        shared_size = self.metadata.one_of("feed_forward_length", self.mlp_sizes[self.writers :] or [size])
        if shared_size not in (size, 2 * size):
            raise self.metadata.refusal("feed_forward_length")
        config = {"intermediate_size": size, "use_double_wide_mlp": shared_size != size}
        if not self.has_experts:
            self.metadata.count("expert_feed_forward_length", 0)
            return config
        sizes = {"num_experts": self.experts, "moe_intermediate_size": self.expert_size}
        return config | sizes | {"enable_moe_block": True, "top_k_experts": self.active_experts}

    def rope(self) -> Config:
        factors = rope_factors(self.tensors, "rope_freqs.weight", self.head_size)
        pairs = factors.count(1)
        if any(factor < UNROTATED for factor in factors[pairs:]):
            raise Refusal(f"The GGUF file's tensor rope_freqs.weight is not that of proportional RoPE. {ORIGINAL}")
        self.metadata.expect("rope.dimension_count", self.head_size)
        full = {"rope_type": "proportional", "rope_theta": self.metadata.number("rope.freq_base")}
        full["partial_rotary_factor"] = self.share(2 * pairs)
        return {"full_attention": full, "sliding_attention": self.sliding_rope()}

    @property
    def kv_heads(self) -> int:
        return self._kv_heads(sliding=any(self.slides))

    def weights(self) -> Named:
        weights, tensors, width = super().weights(), self.tensors, self.layers * self.per_layer_size
        if not width:
            return weights
        own = {"embed_tokens_per_layer.weight": tensors.take("per_layer_token_embd.weight", self.vocabulary, width)}
        own |= self.linear(tensors, "per_layer_model_proj", "per_layer_model_projection", width, self.hidden)
        own |= self.norms(tensors, {"per_layer_proj_norm": "per_layer_projection_norm"}, self.per_layer_size)
        return weights | within("model", own)

    def layer(self, tensors: Tensors, index: int) -> Named:
        weights = super().layer(tensors, index) | {"layer_scalar": tensors.take("layer_output_scale.weight", 1)}
        if size := self.per_layer_size:
            weights |= self.linear(tensors, "inp_gate", "per_layer_input_gate", size, self.hidden)
            weights |= self.linear(tensors, "proj", "per_layer_projection", self.hidden, size)
            weights |= self.norms(tensors, {"post_norm": "post_per_layer_input_norm"})
        return weights

    def mixer(self, tensors: Tensors, index: int) -> Named:
        head_size = self.sliding_head_size if self.slides[index] else self.head_size
        rows, keys = {"q": self.heads * head_size}, self.layer_kv_heads[index] * head_size
        if index < self.writers:
            rows |= {"k": keys} if self.keys_as_values and not self.slides[index] else {"k": keys, "v": keys}
        else:  # the published checkpoints have these even in a layer that reads another's KV
            tensors.drop("attn_k.", "attn_v.", "attn_k_norm.")
        return self.attention(tensors, rows, head_size)

    def mlp(self, tensors: Tensors, index: int) -> Named:
        weights = within(self.names.mlp, self.dense(tensors, self.mlp_sizes[index]))
        if self.has_experts:
            weights |= self.moe(tensors, self.expert_size) | self.norms(tensors, MOE_NORMS)
            weights["router.scale"] = tensors.take("ffn_gate_inp.scale", self.hidden)
            weights["router.per_expert_scale"] = tensors.take("ffn_down_exps.scale", self.experts)
        return weights

    def _kv_heads(self, sliding: bool) -> int:
        heads = [heads for heads, slides in zip(self.layer_kv_heads, self.slides, strict=True) if slides == sliding]
        return self.metadata.one_of("attention.head_count_kv", heads)
