"""MPNet: RoBERTa with no token types, and with a learnt bias of the scores by the distance between two tokens."""

from dataclasses import replace

import torch
from transformers.models.mpnet.modeling_mpnet import MPNetEncoder

from pipeline.errors import Refusal
from pipeline.models.families.encoders.bert import Roberta
from pipeline.models.text_encoder.spec import BranchNorms, EncoderSpec, SelfAttentionSpec, TableSpec


class MPNet(Roberta):
    has_token_types = False
    padding_token = 1  # whatever the config says

    def encoder(self) -> EncoderSpec:
        distances = torch.arange(1 - self.context_length, self.context_length)
        buckets, rows = MPNetEncoder.relative_position_bucket(distances), self.config.relative_attention_num_buckets
        if buckets.max() >= rows:
            raise Refusal(f"The encoder's relative_attention_num_buckets is {rows}, and its distances need more.")
        bias = TableSpec("encoder.relative_attention_bias", rows)
        return replace(super().encoder(), distance_bias=bias, distance_buckets=tuple(buckets.tolist()))

    def attention(self, index: int) -> SelfAttentionSpec:
        qkv = "attention.attn.q", "attention.attn.k", "attention.attn.v"
        norms = BranchNorms(of_sum="attention.LayerNorm")
        return SelfAttentionSpec(self.full_attention, qkv, "attention.attn.o", norms)
