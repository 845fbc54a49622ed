"""EmbeddingGemma: Gemma 3's layers with bidirectional attention."""

from dataclasses import replace
from functools import cached_property

from pipeline.backends.specs import TextAttention
from pipeline.errors import Refusal
from pipeline.models.architecture import Architecture
from pipeline.models.families.encoders.family import RopeEncoderFamily
from pipeline.models.layers.rope import read_rope
from pipeline.models.text_encoder.spec import BranchNorms, EncoderMlpSpec, EncoderSpec, SelfAttentionSpec


class EmbeddingGemma(RopeEncoderFamily):
    activation_key = "hidden_activation"

    @property
    def norm_epsilon(self) -> float:
        return float(self.config.rms_norm_eps)

    @cached_property
    def radius(self) -> int:
        """Half of the window in config.json. transformers halves it on loading, and its earlier versions add one."""
        added = type(self.config)(use_bidirectional_attention=True, sliding_window=2).sliding_window - 1
        return int(self.config.sliding_window - added)

    def architecture(self) -> Architecture:
        if self.config.attn_logit_softcapping:
            raise Refusal("The encoder sets attn_logit_softcapping, which is not supported.")
        return replace(super().architecture(), norm_offset=1, embedding_scale=self.config.hidden_size**0.5)

    def encoder(self) -> EncoderSpec:
        return EncoderSpec("embed_tokens", "layers", self.layers, "rms", final_norm="norm")

    def attention(self, index: int) -> SelfAttentionSpec:
        config, kind = self.config, self.config.layer_types[index]
        attention = TextAttention(
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_size=config.head_dim,
            scale=config.query_pre_attn_scalar**-0.5,
            radius=self.radius if kind == "sliding_attention" else None,
            rope=read_rope(config, config.head_dim, kind),
        )
        return SelfAttentionSpec(
            attention,
            qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
            output="self_attn.o_proj",
            norms=BranchNorms("input_layernorm", "post_attention_layernorm"),
            bias=config.attention_bias,
            qk_norms=("self_attn.q_norm", "self_attn.k_norm"),
        )

    def mlp(self) -> EncoderMlpSpec:
        return EncoderMlpSpec(
            self.config.intermediate_size,
            self.activation,
            up=("mlp.gate_proj", "mlp.up_proj"),
            down="mlp.down_proj",
            norms=BranchNorms("pre_feedforward_layernorm", "post_feedforward_layernorm"),
            bias=False,
            gated=True,
        )
