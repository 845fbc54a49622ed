"""What most of GGUF's architectures have in common: the usual keys, and a layer of attention and an MLP."""

from collections.abc import Iterable
from typing import Any

from pipeline.models.families.gguf.metadata import Metadata
from pipeline.models.families.gguf.rope import rope_parameters
from pipeline.models.families.gguf.tensors import Named, Tensors, computed, rows_of, transposed_order, within
from pipeline.models.layers.names import WeightNames
from pipeline.models.loading.sources import StoredTensor

Config = dict[str, Any]


class GgufFamily:
    """Reads the config, and then takes the tensors that it calls for. A family overrides what differs.

    The methods for a part of a layer take that layer's tensors, and name their weights within the layer.
    """

    model_type: str
    names = WeightNames()
    final_norm, mlp_norm = "output_norm", "ffn_norm"  # GGUF's names
    norm_offset = 0  # which the converter has added to the norms' weights
    # The tensors that show a model to have biases. There are none if the family cannot have them.
    attention_bias_signs: tuple[str, ...] = ("attn_q.bias", "attn_qkv.bias")
    mlp_bias_signs: tuple[str, ...] = ()
    has_output_bias = True  # if the attention's other projections have biases
    has_qk_norm = False
    has_interleaved_rope = False  # whether the converter has put the two outputs of each of RoPE's pairs side by side

    def __init__(self, metadata: Metadata, tensors: Tensors) -> None:
        self.metadata, self.tensors = metadata, tensors
        self.blocks = metadata.count("block_count")
        self.layers = self.blocks - metadata.count("nextn_predict_layers", 0)
        if self.layers < 1 or self.blocks > len(tensors.left):
            raise metadata.refusal("block_count")
        self.hidden, self.heads = metadata.count("embedding_length"), metadata.count("attention.head_count")
        self.head_size = metadata.count("attention.key_length", self.hidden // self.heads)
        if not self.head_size:
            raise metadata.refusal("attention.head_count")
        self.vocabulary = max(tensors.shape("token_embd.weight")[:1], default=0)
        self.is_tied = "output.weight" not in tensors
        self.attention_bias = any(map(self.any_layer_has, self.attention_bias_signs))
        self.output_bias = self.attention_bias and self.has_output_bias
        self.mlp_bias = any(map(self.any_layer_has, self.mlp_bias_signs))

    def config(self) -> Config:
        metadata = self.metadata
        metadata.expect("attention.causal", True)
        return {
            "model_type": self.model_type,
            "vocab_size": self.vocabulary,
            "hidden_size": self.hidden,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "max_position_embeddings": metadata.count("context_length"),
            "rms_norm_eps": metadata.number("attention.layer_norm_rms_epsilon"),
            "tie_word_embeddings": self.is_tied,
            "bos_token_id": metadata.token("bos"),
            "eos_token_id": metadata.token("eos"),
            "pad_token_id": metadata.token("padding"),
            **self.attention_config(),
            **self.mlp_config(),
        }

    def attention_config(self) -> Config:
        self.metadata.expect("attention.value_length", self.head_size)
        return {
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_size,
            "attention_bias": self.attention_bias,
            "rope_parameters": self.rope(),
        }

    def mlp_config(self) -> Config:
        return {"intermediate_size": self.mlp_size}

    def rope(self) -> Config:
        self.metadata.expect("rope.dimension_count", self.head_size)
        return rope_parameters(self.metadata, self.tensors, self.head_size)

    def partial_rope(self) -> Config:
        size = self.metadata.count("rope.dimension_count", self.head_size)
        if size % 2 or size > self.head_size:
            raise self.metadata.refusal("rope.dimension_count")
        return rope_parameters(self.metadata, self.tensors, size) | {"partial_rotary_factor": self.share(size)}

    def share(self, size: int) -> float:
        """The share of a head that gives this size, though transformers rounds the product down."""
        share = size / self.head_size
        return share if int(share * self.head_size) == size else (size + 0.5) / self.head_size

    def window_config(self, period: int, default: int | None = None) -> Config:
        """For a family whose layers have a sliding window, but for the last of each period."""
        window = self.metadata.count("attention.sliding_window", default)
        slides = self.metadata.pattern("attention.sliding_window_pattern", self.layers, period)
        types = ["sliding_attention" if window and sliding else "full_attention" for sliding in slides]
        return {"sliding_window": window or None, "layer_types": types}

    @property
    def kv_heads(self) -> int:
        return self.metadata.count("attention.head_count_kv", self.heads)

    @property
    def mlp_size(self) -> int:
        return self.metadata.count("feed_forward_length")

    @property
    def experts(self) -> int:
        return self.metadata.count("expert_count")

    @property
    def active_experts(self) -> int:
        if (active := self.metadata.count("expert_used_count")) > self.experts:
            raise self.metadata.refusal("expert_used_count")
        return active

    @property
    def expert_size(self) -> int:
        return self.metadata.count("expert_feed_forward_length")

    def any_layer_has(self, name: str) -> bool:
        return any(name in self.tensors.layer(index) for index in range(self.layers))

    def weights(self) -> Named:
        tensors, shape = self.tensors, (self.vocabulary, self.hidden)
        weights = {"model.embed_tokens.weight": tensors.take("token_embd.weight", *shape)}
        for index in range(self.layers):
            weights |= within(f"model.layers.{index}", self.layer(tensors.layer(index), index))
        weights |= self.norms(tensors, {self.final_norm: f"model.{self.names.final_norm}"})
        # Layers past the last predict further tokens, for llama.cpp's speculative decoding.
        tensors.drop(*(f"blk.{index}." for index in range(self.layers, self.blocks)))
        return weights if self.is_tied else weights | {"lm_head.weight": tensors.take("output.weight", *shape)}

    def layer(self, tensors: Tensors, index: int) -> Named:
        norms = self.norms(tensors, {"attn_norm": self.names.mixer_norm, self.mlp_norm: self.names.mlp_norm})
        return norms | self.mixer(tensors, index) | self.mlp(tensors, index)

    def mixer(self, tensors: Tensors, index: int) -> Named:
        keys = self.kv_heads * self.head_size
        return self.attention(tensors, {"q": self.heads * self.head_size, "k": keys, "v": keys}, self.head_size)

    def mlp(self, tensors: Tensors, index: int) -> Named:
        return within(self.names.mlp, self.dense(tensors, self.mlp_size))

    def attention(self, tensors: Tensors, rows: dict[str, int], head_size: int) -> Named:
        """`rows` has those of the projections q, k and v that the layer has."""
        names, weights = self.names, Named()
        for end, shape in _ends(self.hidden, self.attention_bias):
            parts = tensors.take_fused("attn_qkv", {f"attn_{name}": rows[name] for name in rows}, end, *shape)
            for name, part in zip(rows, parts, strict=True):
                is_permuted = self.has_interleaved_rope and name != "v"
                weights[f"{name}_proj.{end}"] = self._in_halves(part) if is_permuted else part
        output = names.attention_output, self.hidden, self.heads * head_size
        weights |= self.linear(tensors, "attn_output", *output, self.output_bias)
        if self.has_qk_norm:
            norms = {f"attn_{name}_norm": norm for name, norm in zip("qk", names.qk_norms, strict=True) if name in rows}
            weights |= self.norms(tensors, norms, head_size)
        return within("self_attn", weights)

    def dense(self, tensors: Tensors, size: int, kind: str = "") -> Named:
        """An MLP's weights. `kind` follows GGUF's names for them."""
        weights = self.linear(tensors, f"ffn_down{kind}", self.names.down, self.hidden, size, self.mlp_bias)
        for end, shape in _ends(self.hidden, self.mlp_bias):
            gate_and_up = (tensors.take(f"ffn_{name}{kind}.{end}", size, *shape) for name in ("gate", "up"))
            weights |= self._gate_and_up(gate_and_up, end)
        return weights

    def moe(self, tensors: Tensors, size: int) -> Named:
        """The router and the routed experts."""
        weights = {f"{self.names.router}.weight": tensors.take("ffn_gate_inp.weight", self.experts, self.hidden)}
        for number in range(self.experts):
            # The first files of Mixtral have a tensor for each expert.
            kind, end = (
                (f".{number}", "weight") if f"ffn_down.{number}.weight" in tensors else ("_exps", f"weight.{number}")
            )
            rows = {f"ffn_gate{kind}": size, f"ffn_up{kind}": size}
            expert = self._gate_and_up(tensors.take_fused("ffn_gate_up_exps", rows, end, self.hidden), "weight")
            expert[f"{self.names.down}.weight"] = tensors.take(f"ffn_down{kind}.{end}", self.hidden, size)
            weights |= within(f"experts.{number}", expert)
        return within(self.names.moe, weights)

    def linear(self, tensors: Tensors, name: str, module: str, rows: int, inputs: int, bias: bool = False) -> Named:
        return {f"{module}.{end}": tensors.take(f"{name}.{end}", rows, *shape) for end, shape in _ends(inputs, bias)}

    def norms(self, tensors: Tensors, modules: dict[str, str], size: int | None = None) -> Named:
        """`modules` has transformers' name for each of GGUF's."""
        weights, offset = Named(), self.norm_offset
        for name, module in modules.items():
            stored = tensors.take(f"{name}.weight", size or self.hidden)
            weights[f"{module}.weight"] = computed(lambda weight: weight - offset, stored.shape, stored)
        return weights

    def _gate_and_up(self, parts: Iterable[StoredTensor], end: str) -> Named:
        """Where transformers fuses the two, they stay apart as its pieces, since their types may differ."""
        gate, *up = self.names.gate_up
        names = [f"{gate}.{end}", f"{up[0]}.{end}"] if up else [f"{gate}.{end}.0", f"{gate}.{end}.1"]
        return dict(zip(names, parts, strict=True))

    def _in_halves(self, stored: StoredTensor) -> StoredTensor:
        if self.head_size % 2:
            raise self.metadata.refusal("attention.key_length")
        return rows_of(stored, transposed_order(stored.shape[0] // self.head_size, self.head_size // 2, 2))


def _ends(inputs: int, bias: bool) -> list[tuple[str, tuple[int, ...]]]:
    """The ends of a projection's names, each with the shape of a row."""
    return [("weight", (inputs,)), ("bias", ())] if bias else [("weight", (inputs,))]
