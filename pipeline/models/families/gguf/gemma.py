"""Gemma 2 and Gemma 3."""

from pipeline.models.families import gemma2
from pipeline.models.families.gguf.family import Config, GgufFamily
from pipeline.models.families.gguf.rope import DEFAULT_BASE
from pipeline.models.families.gguf.tensors import Named, Tensors

SANDWICH_NORMS = {"post_attention_norm": "post_attention_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}


class Gemma(GgufFamily):
    """What every Gemma has: sandwich norms, and perhaps a soft cap on its logits."""

    names = gemma2.Gemma2.names

    def config(self) -> Config:
        return super().config() | {
            "final_logit_softcapping": self.metadata.number("final_logit_softcapping", 0) or None
        }

    def layer(self, tensors: Tensors, index: int) -> Named:
        return super().layer(tensors, index) | self.norms(tensors, SANDWICH_NORMS)

    def query_scalar(self, layers_of_27b: int) -> Config:
        """`query_pre_attn_scalar`, which GGUF does not store. It is the head size, except in the largest model."""
        return {"query_pre_attn_scalar": self.hidden // self.heads if self.layers == layers_of_27b else self.head_size}

    def sliding_rope(self) -> Config:
        return {"rope_type": "default", "rope_theta": self.metadata.number("rope.freq_base_swa", DEFAULT_BASE)}


class Gemma2(Gemma):
    model_type = "gemma2"
    norm_offset = 1

    def config(self) -> Config:
        defaults = {"attn_logit_softcapping": 50, "final_logit_softcapping": 30}  # the first files have neither
        caps = {key: self.metadata.number(key, default) for key, default in defaults.items()}
        return super().config() | caps | self.window_config(2, default=4096) | self.query_scalar(46)


class Gemma3(Gemma):
    model_type = "gemma3_text"
    norm_offset = 1
    has_qk_norm = True

    def config(self) -> Config:
        return super().config() | self.window_config(6, default=0) | self.query_scalar(62)

    def rope(self) -> Config:
        return {"full_attention": super().rope(), "sliding_attention": self.sliding_rope()}
