"""Qwen3.5, dense and MoE, and Qwen3-Next."""

import torch
from torch import Tensor

from pipeline.models.families.gguf.family import Config, GgufFamily
from pipeline.models.families.gguf.metadata import Metadata
from pipeline.models.families.gguf.tensors import (
    Named,
    Tensors,
    log_of_rates,
    rows_of,
    transposed_order,
    with_columns,
    within,
)
from pipeline.models.loading.sources import StoredTensor


class Qwen35(GgufFamily):
    model_type = "qwen3_5_text"
    mlp_norm = "post_attention_norm"
    norm_offset = 1
    has_qk_norm = True
    rope = GgufFamily.partial_rope

    def __init__(self, metadata: Metadata, tensors: Tensors) -> None:
        super().__init__(metadata, tensors)
        period = metadata.count("full_attention_interval", 4)
        self.is_recurrent = metadata.pattern("attention.recurrent_layers", self.layers, period)
        self.key_heads, self.value_heads = metadata.count("ssm.group_count"), metadata.count("ssm.time_step_rank")
        self.key_size, self.taps = metadata.count("ssm.state_size"), metadata.count("ssm.conv_kernel")
        self.keys, self.values = self.key_heads * self.key_size, metadata.count("ssm.inner_size")
        if self.value_heads % self.key_heads or self.values % self.value_heads:
            raise metadata.refusal("ssm.time_step_rank")
        self.value_size = self.values // self.value_heads

    def attention_config(self) -> Config:
        return super().attention_config() | {
            "layer_types": ["linear_attention" if recurrent else "full_attention" for recurrent in self.is_recurrent],
            "linear_num_key_heads": self.key_heads,
            "linear_num_value_heads": self.value_heads,
            "linear_key_head_dim": self.key_size,
            "linear_value_head_dim": self.value_size,
            "linear_conv_kernel_dim": self.taps,
        }

    def mixer(self, tensors: Tensors, index: int) -> Named:
        if self.is_recurrent[index]:
            return within("linear_attn", self.gated_delta(tensors))
        keys, gated_queries = self.kv_heads * self.head_size, 2 * self.heads * self.head_size
        return self.attention(tensors, {"q": gated_queries, "k": keys, "v": keys}, self.head_size)

    def gated_delta(self, tensors: Tensors) -> Named:
        (qkv, z), (b, a) = self.qkv_and_z(tensors), self.b_and_a(tensors)
        heads, values = self.value_order(1), self.value_order(self.value_size)
        channels = torch.cat([torch.arange(2 * self.keys), 2 * self.keys + values])
        return {
            "in_proj_qkv.weight": rows_of(qkv, channels),
            "in_proj_z.weight": rows_of(z, values),
            "in_proj_b.weight": rows_of(b, heads),
            "in_proj_a.weight": rows_of(a, heads),
            "conv1d.weight": rows_of(tensors.take("ssm_conv1d.weight", len(channels), 1, self.taps), channels),
            "A_log": rows_of(log_of_rates(tensors.take("ssm_a", self.value_heads)), heads),
            "dt_bias": rows_of(tensors.take("ssm_dt.bias", self.value_heads), heads),
            "norm.weight": tensors.take("ssm_norm.weight", self.value_size),
            "out_proj.weight": with_columns(tensors.take("ssm_out.weight", self.hidden, self.values), values),
        }

    def qkv_and_z(self, tensors: Tensors) -> list[StoredTensor]:
        rows = {"attn_qkv": 2 * self.keys + self.values, "attn_gate": self.values}
        return tensors.take_fused("attn_qkv_gate", rows, "weight", self.hidden)

    def b_and_a(self, tensors: Tensors) -> list[StoredTensor]:
        rows = {"ssm_beta": self.value_heads, "ssm_alpha": self.value_heads}
        return tensors.take_fused("ssm_beta_alpha", rows, "weight", self.hidden)

    def value_order(self, size: int) -> Tensor:
        """In the file, the key heads take turns to have a value head. transformers keeps each one's together."""
        return transposed_order(1, self.value_heads // self.key_heads, self.key_heads, size)


class Qwen35Moe(Qwen35):
    model_type = "qwen3_5_moe_text"

    def mlp_config(self) -> Config:
        return {
            "num_experts": self.experts,
            "num_experts_per_tok": self.active_experts,
            "moe_intermediate_size": self.expert_size,
            "shared_expert_intermediate_size": self._shared_size,
        }

    def mlp(self, tensors: Tensors, index: int) -> Named:
        shared = within("mlp.shared_expert", self.dense(tensors, self._shared_size, "_shexp"))
        gate = self.linear(tensors, "ffn_gate_inp_shexp", "mlp.shared_expert_gate", 1, self.hidden)
        return self.moe(tensors, self.expert_size) | shared | gate

    @property
    def _shared_size(self) -> int:
        return self.metadata.count("expert_shared_feed_forward_length")


class Qwen3Next(Qwen35Moe):
    """Qwen3-Next, read as Qwen3.5. That computes the same, and keeps projections of different types apart."""

    def qkv_and_z(self, tensors: Tensors) -> list[StoredTensor]:
        if "ssm_in.weight" not in tensors:  # only the first files have it
            return super().qkv_and_z(tensors)
        stored = tensors.take("ssm_in.weight", 2 * self.keys + 2 * self.values, self.hidden)
        *qkv, z = self._ungrouped(self.keys, self.keys, self.values, self.values)
        return [rows_of(stored, torch.cat(qkv)), rows_of(stored, z)]

    def b_and_a(self, tensors: Tensors) -> list[StoredTensor]:
        stored = tensors.take("ssm_ba.weight", 2 * self.value_heads, self.hidden)
        return [rows_of(stored, rows) for rows in self._ungrouped(self.value_heads, self.value_heads)]

    def value_order(self, size: int) -> Tensor:
        return torch.arange(self.value_heads * size)

    def _ungrouped(self, *sizes: int) -> list[Tensor]:
        """The rows of each projection, in a matrix that has a share of them all for one key head after another."""
        by_key_head = torch.arange(sum(sizes)).view(self.key_heads, -1)
        return [rows.flatten() for rows in by_key_head.split([size // self.key_heads for size in sizes], 1)]
