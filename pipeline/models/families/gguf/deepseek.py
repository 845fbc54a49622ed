"""DeepSeek V2 and V3, which GGUF tells apart only by how they route."""

import torch

from pipeline.models.families.gguf.family import Config, GgufFamily
from pipeline.models.families.gguf.metadata import Metadata
from pipeline.models.families.gguf.rope import rope_parameters
from pipeline.models.families.gguf.tensors import Named, Tensors, computed, within
from pipeline.models.loading.sources import StoredTensor

SOFTMAX, SIGMOID = 1, 2  # as `expert_gating_func`
TYPES = {SOFTMAX: "deepseek_v2", SIGMOID: "deepseek_v3"}
# Most files of V2 and V3 are older than the keys for the groups of experts, and those used. By width and experts.
GROUPS = {(5120, 160): (8, 3), (7168, 256): (8, 4)}


class DeepSeek(GgufFamily):
    attention_bias_signs = ("attn_output.bias",)

    def __init__(self, metadata: Metadata, tensors: Tensors) -> None:
        super().__init__(metadata, tensors)
        gating = SIGMOID if self.any_layer_has("exp_probs_b.bias") else SOFTMAX
        self.model_type = metadata.choice("expert_gating_func", TYPES, gating)
        self.is_v3 = self.model_type == TYPES[SIGMOID]
        self.query_rank, self.rank = (
            metadata.count("attention.q_lora_rank", 0),
            metadata.count("attention.kv_lora_rank"),
        )
        # Newer files give the latent's sizes in the usual keys, and a head's in these.
        self.head_size = metadata.count("attention.key_length_mla", self.head_size)
        self.value_size = metadata.count("attention.value_length_mla", metadata.count("attention.value_length"))
        self.rope_size = metadata.count("rope.dimension_count")
        self.nope_size = self.head_size - self.rope_size
        if self.nope_size < 1 or self.rope_size % 2:
            raise metadata.refusal("rope.dimension_count")
        self.dense_layers = metadata.count("leading_dense_block_count", 0)
        self.shared_experts = metadata.count("expert_shared_count", 0)

    def attention_config(self) -> Config:
        if self.kv_heads not in (1, self.heads):
            raise self.metadata.refusal("attention.head_count_kv")
        return {
            "num_key_value_heads": self.heads,
            "q_lora_rank": self.query_rank or None,
            "kv_lora_rank": self.rank,
            "qk_nope_head_dim": self.nope_size,
            "qk_rope_head_dim": self.rope_size,
            "v_head_dim": self.value_size,
            "attention_bias": self.attention_bias,
            "rope_parameters": self.rope(),
        }

    def mlp_config(self) -> Config:
        metadata = self.metadata
        config = super().mlp_config() | {
            "first_k_dense_replace": self.dense_layers,
            "moe_intermediate_size": self.expert_size,
            "n_shared_experts": self.shared_experts,
            "routed_scaling_factor": metadata.number("expert_weights_scale", 1),
        }
        if self.dense_layers >= self.layers and not metadata.count("expert_count", 0):
            return config
        groups, kept = GROUPS.get((self.hidden, self.experts), (1, 1))
        groups, kept = metadata.count("expert_group_count", groups), metadata.count("expert_group_used_count", kept)
        if self.experts % groups or kept > groups:
            raise metadata.refusal("expert_group_count")
        config |= {"n_routed_experts": self.experts, "num_experts_per_tok": self.active_experts}
        config |= {"n_group": groups, "topk_group": kept}
        if self.is_v3:
            return config | {"norm_topk_prob": metadata.flag("expert_weights_norm", False)}
        return config | {"topk_method": "greedy" if groups == 1 else "group_limited_greedy"}

    def rope(self) -> Config:
        rope = rope_parameters(self.metadata, self.tensors, self.rope_size)
        # The key holds a tenth of `mscale_all_dim`. The published models' `mscale` is the same, and has no key.
        scale = 10 * self.metadata.number("rope.scaling.yarn_log_multiplier", 0)
        return rope | {"mscale": scale, "mscale_all_dim": scale} if scale else rope

    def mixer(self, tensors: Tensors, index: int) -> Named:
        hidden, bias, queries = self.hidden, self.attention_bias, self.heads * self.head_size
        weights = {
            **self.linear(tensors, "attn_kv_a_mqa", "kv_a_proj_with_mqa", self.rank + self.rope_size, hidden, bias),
            **self.norms(tensors, {"attn_kv_a_norm": "kv_a_layernorm"}, self.rank),
            **self.linear(tensors, "attn_output", "o_proj", hidden, self.heads * self.value_size, bias),
            "kv_b_proj.weight": self._kv_b(tensors),
        }
        if self.query_rank:
            weights |= self.linear(tensors, "attn_q_a", "q_a_proj", self.query_rank, hidden, bias)
            weights |= self.norms(tensors, {"attn_q_a_norm": "q_a_layernorm"}, self.query_rank)
            weights |= self.linear(tensors, "attn_q_b", "q_b_proj", queries, self.query_rank)
        else:
            weights |= self.linear(tensors, "attn_q", "q_proj", queries, hidden)
        return within("self_attn", weights)

    def mlp(self, tensors: Tensors, index: int) -> Named:
        if index < self.dense_layers:
            return super().mlp(tensors, index)
        weights = self.moe(tensors, self.expert_size)
        if self.shared_experts:
            shared = self.dense(tensors, self.shared_experts * self.expert_size, "_shexp")
            weights |= within("mlp.shared_experts", shared)
        if self.is_v3:
            weights["mlp.gate.e_score_correction_bias"] = tensors.take("exp_probs_b.bias", self.experts)
        return weights

    def _kv_b(self, tensors: Tensors) -> StoredTensor:
        """Newer files split it by head into the keys' part, transposed, and the values'. Some have both forms."""
        shape = self.heads * (self.nope_size + self.value_size), self.rank
        if "attn_kv_b.weight" in tensors:
            tensors.drop("attn_k_b.", "attn_v_b.")
            return tensors.take("attn_kv_b.weight", *shape)
        keys = tensors.take("attn_k_b.weight", self.heads, self.rank, self.nope_size)
        values = tensors.take("attn_v_b.weight", self.heads, self.value_size, self.rank)
        return computed(lambda key, value: torch.cat([key.mT, value], 1).flatten(0, 1), shape, keys, values)
