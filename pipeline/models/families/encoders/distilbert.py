"""DistilBERT: BERT under other names, with no token types."""

from dataclasses import replace

from pipeline.models.families.encoders.bert import Bert
from pipeline.models.text_encoder.spec import BranchNorms, EncoderMlpSpec, EncoderSpec, SelfAttentionSpec


class DistilBert(Bert):
    activation_key = "activation"
    has_token_types = False
    norm_epsilon = 1e-12

    def encoder(self) -> EncoderSpec:
        return replace(super().encoder(), layer_list="transformer.layer")

    def attention(self, index: int) -> SelfAttentionSpec:
        qkv = "attention.q_lin", "attention.k_lin", "attention.v_lin"
        return SelfAttentionSpec(self.full_attention, qkv, "attention.out_lin", BranchNorms(of_sum="sa_layer_norm"))

    def mlp(self) -> EncoderMlpSpec:
        norms = BranchNorms(of_sum="output_layer_norm")
        return EncoderMlpSpec(self.config.hidden_dim, self.activation, ("ffn.lin1",), "ffn.lin2", norms)
