"""Reads a transformers config into the few facts that our decoder needs."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from pipeline.backends.protocol import Activation, Attention, Rope
from pipeline.errors import NotBuiltIn, Refusal
from pipeline.models.layers.mla import LatentShape, read_latent
from pipeline.models.layers.moe import Mixture, read_mixture
from pipeline.models.layers.rope import no_rotary, read_rotary, usable_context

PLAIN_TYPES = ("llama", "mistral", "qwen2", "qwen3")
MODEL_TYPES = (*PLAIN_TYPES, "qwen3_moe", "mixtral", "gemma3_text", "deepseek_v2", "deepseek_v3", "llama4_text")
ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu_tanh"}
CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "context_length")
UNSTATED_CONTEXT = 2**17


@dataclass(frozen=True)
class Llama4:
    """Its layers that turn do so in neighbouring pairs. The others sharpen their queries as the context grows."""

    norms_heads: bool  # in the layers that turn, without weights
    sharpening: float
    sharpening_tokens: int


@dataclass(frozen=True)
class Architecture:
    vocabulary_size: int
    hidden_size: int
    context_length: int
    layers: tuple[Attention, ...]
    is_general: bool = False  # transformers' modules run it. `layers` is then a guess, and the rest is unused
    mlp_size: int = 0
    rotary: Rope = field(default_factory=lambda: no_rotary(2))
    own_rotary: Mapping[int, Rope] = field(default_factory=dict)  # of the layers that have another
    norm_epsilon: float = 1e-5
    tied_head: bool = False
    head_norms: bool = False
    biased: frozenset[str] = frozenset()  # the projections that have a bias
    quantised: bool = False  # by MLX
    activation: Activation = "silu"
    mixture: Mixture | None = None
    latent: LatentShape | None = None
    llama4: Llama4 | None = None
    # Gemma scales its embeddings, stores each norm less one, and norms each branch's output too.
    is_gemma: bool = False
    # Of a speech model: the positions that come before a request's tokens, and how many of those hold sound.
    sound_positions: int = 0
    heard_positions: int = 0

    @property
    def takes_adapters(self) -> bool:
        return not (self.sound_positions or self.latent or self.llama4 or self.is_general)


def read_architecture(whole: Any) -> Architecture:
    """Raises `NotBuiltIn` for a model that our decoder cannot run."""
    config = whole.get_text_config()
    quantised = bool(getattr(whole, "quantization", None)) and whole.model_type in PLAIN_TYPES
    if (getattr(whole, "quantization_config", None) or getattr(whole, "quantization", None)) and not quantised:
        raise Refusal(
            "This checkpoint is already quantised, and is not one of MLX's Llama, Mistral or Qwen models. "
            "Use the original, with model.precision=int8 or int4."
        )
    if whole.model_type == "whisper":
        return _speech_architecture(whole)
    if (kind := _kind(config)) not in MODEL_TYPES:
        raise NotBuiltIn(f"The model's decoder is a {kind}. The supported ones are {', '.join(MODEL_TYPES)}.")
    mixture = read_mixture(config)
    activation = ACTIVATIONS.get(name := config.hidden_activation if kind == "gemma3_text" else config.hidden_act)
    if not activation or (mixture and activation != "silu"):
        raise NotBuiltIn(f"The model's activation is {name}, which is not supported.")
    for setting in ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention"):
        if getattr(config, setting, None):
            raise NotBuiltIn(f"The model sets {setting}, which is not supported.")
    attention = _heads(config)
    usual = Architecture(
        vocabulary_size=config.vocab_size,
        hidden_size=config.hidden_size,
        context_length=usable_context(config, config.max_position_embeddings),
        layers=tuple(replace(attention, window=window) for window in _windows(config)),
        mlp_size=config.intermediate_size,
        rotary=read_rotary(config, attention.head_size, "full_attention" if kind == "gemma3_text" else None),
        norm_epsilon=config.rms_norm_eps,
        tied_head=any(getattr(each, "tie_word_embeddings", False) for each in (whole, config)),
        head_norms=kind in ("qwen3", "qwen3_moe", "gemma3_text"),
        biased=_biased(config),
        quantised=quantised,
        activation=activation,
        mixture=mixture,
    )
    return PECULIARITIES[config.model_type](usual, config) if config.model_type in PECULIARITIES else usual


def general_architecture(whole: Any) -> Architecture:
    config = whole.get_text_config()
    stated = next((value for key in CONTEXT_KEYS if (value := getattr(config, key, None)) and value > 0), None)
    context_length = usable_context(config, stated or UNSTATED_CONTEXT)
    layers = (_heads(config),) if getattr(config, "num_attention_heads", None) else ()
    return Architecture(config.vocab_size, config.hidden_size, context_length, layers, is_general=True)


def sound_positions(config: Any) -> int:
    """Rounded up, so that the tokens after them start a page of any usual size."""
    return int(-(-config.max_source_positions // 64) * 64)


def _qwen2_5_vl(usual: Architecture, config: Any) -> Architecture:
    sections = config.rope_parameters.get("mrope_section", [16, 24, 24])
    axes = tuple(index % 3 for index, size in enumerate(sections) for _ in range(size))
    return replace(usual, rotary=replace(usual.rotary, axes=axes))


def _gemma(usual: Architecture, config: Any) -> Architecture:
    local = read_rotary(config, config.head_dim, "sliding_attention")
    layers = tuple(replace(each, scale=config.query_pre_attn_scalar**-0.5) for each in usual.layers)
    own_rotary = {index: local for index, each in enumerate(layers) if each.window}
    return replace(usual, layers=layers, own_rotary=own_rotary, is_gemma=True)


def _deepseek(usual: Architecture, config: Any) -> Architecture:
    latent, attention = read_latent(config)
    return replace(usual, layers=(attention,) * len(usual.layers), latent=latent)


def _llama4(usual: Architecture, config: Any) -> Architecture:
    chunks = [config.attention_chunk_size if kind == "chunked_attention" else None for kind in config.layer_types]
    unturned = no_rotary(config.head_dim)
    return replace(
        usual,
        layers=tuple(replace(each, chunk=chunk) for each, chunk in zip(usual.layers, chunks, strict=False)),
        mlp_size=config.intermediate_size_mlp,
        # Its norm comes after the turn, and undoes the turn's scale.
        rotary=replace(usual.rotary, scale=1.0) if config.use_qk_norm else usual.rotary,
        own_rotary={index: unturned for index, turns in enumerate(config.no_rope_layers) if not turns},
        llama4=Llama4(config.use_qk_norm, config.attn_scale * bool(config.attn_temperature_tuning), config.floor_scale),
    )


PECULIARITIES = {
    "qwen2_5_vl_text": _qwen2_5_vl,
    "gemma3_text": _gemma,
    "deepseek_v2": _deepseek,
    "deepseek_v3": _deepseek,
    "llama4_text": _llama4,
}


def _speech_architecture(config: Any) -> Architecture:
    if config.activation_function != "gelu":
        raise NotBuiltIn(f"The model's activation is {config.activation_function}, and only gelu is supported.")
    heads, head_size = config.decoder_attention_heads, config.d_model // config.decoder_attention_heads
    return Architecture(
        vocabulary_size=config.vocab_size,
        hidden_size=config.d_model,
        context_length=sound_positions(config) + config.max_target_positions,
        layers=(Attention(heads, heads, head_size),) * config.decoder_layers,
        mlp_size=config.decoder_ffn_dim,
        rotary=no_rotary(head_size),  # its positions are learnt, and added to the input
        tied_head=config.tie_word_embeddings,
        sound_positions=sound_positions(config),
        heard_positions=config.max_source_positions,
    )


def _kind(config: Any) -> str:
    return "qwen2" if config.model_type == "qwen2_5_vl_text" else str(config.model_type)


def _heads(config: Any) -> Attention:
    heads = config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    return Attention(heads, getattr(config, "num_key_value_heads", None) or heads, head_size)


def _windows(config: Any) -> list[int | None]:
    if _kind(config) in ("qwen2", "qwen3", "gemma3_text"):
        return [config.sliding_window if kind == "sliding_attention" else None for kind in config.layer_types]
    window: int | None = config.sliding_window if config.model_type in ("mistral", "mixtral", "qwen3_moe") else None
    return [window for _ in range(config.num_hidden_layers)]


def _biased(config: Any) -> frozenset[str]:
    kind = _kind(config)
    names = {"q_proj", "k_proj", "v_proj"} if kind == "qwen2" else set()
    if kind not in ("qwen2", "mistral", "mixtral") and config.attention_bias:
        names |= {"q_proj", "k_proj", "v_proj", "o_proj"}
    if kind in ("llama", "deepseek_v2") and config.mlp_bias:
        names |= {"gate_proj", "up_proj", "down_proj"}
    return frozenset(names)
