"""ModernBERT: norms before each branch, a gated MLP, and local and global layers, each kind with its own RoPE."""

from dataclasses import replace

from pipeline.models.families.encoders.family import RopeEncoderFamily
from pipeline.models.layers.rope import read_rope
from pipeline.models.text_encoder.spec import BranchNorms, EncoderMlpSpec, EncoderSpec, SelfAttentionSpec


class ModernBert(RopeEncoderFamily):
    activation_key = "hidden_activation"

    @property
    def norm_epsilon(self) -> float:
        return float(self.config.norm_eps)

    def encoder(self) -> EncoderSpec:
        return EncoderSpec(
            tokens="embeddings.tok_embeddings",
            layer_list="layers",
            layers=self.layers,
            norm="layer" if self.config.norm_bias else "layer_without_bias",
            embedding_norm="embeddings.norm",
            final_norm="final_norm",
        )

    def attention(self, index: int) -> SelfAttentionSpec:
        config, kind = self.config, self.config.layer_types[index]
        radius = config.local_attention // 2 if kind == "sliding_attention" else None
        rope = read_rope(config, self.full_attention.head_size, kind)
        norms = BranchNorms(before="attn_norm" if index else None)  # the embedding has just had one
        attention = replace(self.full_attention, radius=radius, rope=rope)
        return SelfAttentionSpec(attention, ("attn.Wqkv",), "attn.Wo", norms, config.attention_bias)

    def mlp(self) -> EncoderMlpSpec:
        size, norms = self.config.intermediate_size, BranchNorms(before="mlp_norm")
        return EncoderMlpSpec(size, self.activation, ("mlp.Wi",), "mlp.Wo", norms, self.config.mlp_bias, gated=True)
