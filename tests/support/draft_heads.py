"""Tiny checkpoints with trained draft heads in their published layouts, and plain references for the heads' logits.

A head's entry joins the target's state at one position with the next token, and predicts the token after that.
"""

import json
import re
from copy import deepcopy

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.llama import modeling_llama as llama
from transformers.models.qwen3.modeling_qwen3 import Qwen3DecoderLayer

from tests.support.checkpoints import VOCABULARY, reference_model
from tests.support.hybrids import FULL, HYBRIDS, LINEAR, edit_config, edit_weights, save_hybrid
from tests.support.parity import save_named

# Targets and heads both prefer these, so that some drafts are accepted and some are not.
FAVOURITES = [70, 140]
HIDDEN_SIZE = 72  # of every target
MTP = {
    "qwen3_5": {},
    "qwen3_5_moe": {},
    "qwen3_5_text": {},
    "qwen3_5_text tied": {"tie_word_embeddings": True},
    "qwen3_5_moe_text": {},
    "qwen3_5_moe_text fused": {},
    "qwen3_next": {"mlp_only_layers": [], "attention_bias": False},
    "deepseek_v3": {"attention_bias": False},
}
# With eight layers, the three that EAGLE-3 reads by default are 2, 4 and 5.
EAGLE_TARGETS = {
    "qwen3": {"num_hidden_layers": 8},
    "qwen3_5_text": {"num_hidden_layers": 8, "layer_types": [LINEAR, LINEAR, LINEAR, FULL] * 2},
    "gpt_oss": {"num_hidden_layers": 8, "layer_types": ["sliding_attention", FULL] * 4},
    "deepseek_v3": {"num_hidden_layers": 8},
}
SPECULATORS = {"speculators_model_type": "eagle3", "norm_before_residual": True, "target_hidden_size": None}
WINDOW = {"use_sliding_window": True, "sliding_window": 11, "max_window_layers": 0}
EAGLE = {
    "original": {},
    "window": WINDOW,
    "window switched off": WINDOW | {"use_sliding_window": False},
    "whole vocabulary": {"draft_vocab_size": VOCABULARY},
    "chosen outputs": {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 2, 5], "use_aux_hidden_state": True}},
    "speculators": SPECULATORS,
    "speculators chosen inputs": SPECULATORS | {"eagle_aux_hidden_state_layer_ids": [1, 3, 7]},
    "speculators norm before fc": SPECULATORS | {"norm_before_fc": True},
    "speculators qwen3 window": SPECULATORS | {"transformer_layer_config": {"model_type": "qwen3"} | WINDOW},
    "3.1": {"fc_norm": True, "norm_output": True},
}


def save_mtp(name, folder, **settings):
    """A checkpoint that carries its own head. Qwen3.5 without `_text` has its vision tower."""
    model_type, settings = name.split()[0], MTP[name] | settings
    if model_type in ("qwen3_5", "qwen3_5_moe"):
        _save_with_vision_tower(model_type, folder)
    else:
        _save_target(model_type, folder, settings)
    _favour(folder)
    config = json.loads((folder / "config.json").read_text())
    head = _randomised(_MtpHead(_skeleton(folder)))
    tensors = {head.published(key): tensor for key, tensor in head.state_dict().items()}
    if "fused" not in name:
        tensors = _expert_by_expert(tensors)
    if model_type == "deepseek_v3":
        trunk, layer = load_file(folder / "model.safetensors"), f"model.layers.{config['num_hidden_layers']}"
        tensors[f"{layer}.embed_tokens.weight"] = trunk["model.embed_tokens.weight"].clone()
        tensors[f"{layer}.shared_head.head.weight"] = trunk["lm_head.weight"].clone()
        edit_config(folder, ["num_mtp_layers"], num_nextn_predict_layers=1)
    elif model_type != "qwen3_next":  # whose config does not mention its head
        keys = {"mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False}
        edit_config(folder, **({"text_config": config["text_config"] | keys} if "text_config" in config else keys))
    edit_weights(folder, lambda trunk: trunk | tensors)
    if model_type != "deepseek_v3":
        edit_weights(folder, _zero_centred)
    return folder


def save_eagle_target(name, folder, **settings):
    return _favour(_save_target(name, folder, EAGLE_TARGETS[name] | settings))


def save_eagle(name, folder, **settings):
    """A head for any of the targets. Its attention has other sizes than theirs, and another RoPE."""
    layer = {"model_type": "llama", "num_hidden_layers": 1, "hidden_size": HIDDEN_SIZE, "vocab_size": VOCABULARY}
    layer |= {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 16, "intermediate_size": 88}
    layer |= {"hidden_act": "silu", "rms_norm_eps": 1e-2, "rope_theta": 70.0, "max_position_embeddings": 32}
    config = {"draft_vocab_size": 150, "tie_word_embeddings": False} | EAGLE[name] | settings
    if nested := "speculators_model_type" in config:
        verifier = {"name_or_path": "tiny", "architectures": []}
        config |= {"architectures": ["Eagle3Speculator"], "auto_map": {"": "eagle3.Eagle3SpeculatorConfig"}}
        config |= {"speculators_config": {"algorithm": "eagle3", "verifier": verifier}}
        config |= {"transformer_layer_config": layer | config.get("transformer_layer_config", {})}
    else:
        config = {"architectures": ["LlamaForCausalLMEagle3"]} | layer | config
    head = _randomised(_EagleHead(config))
    tensors = {head.published(key): tensor for key, tensor in head.state_dict().items()}
    others = [token for token in torch.randperm(VOCABULARY).tolist() if token not in FAVOURITES]
    kept = sorted((FAVOURITES + others)[: config["draft_vocab_size"]])
    _favour_rows(tensors["lm_head.weight"], [kept.index(token) for token in FAVOURITES])
    if len(kept) < VOCABULARY:
        tensors["d2t"] = torch.tensor(kept) - torch.arange(len(kept))
        tensors["t2d"] = torch.isin(torch.arange(VOCABULARY), torch.tensor(kept))
    if nested:
        tensors["embed_tokens.weight"] = torch.randn(VOCABULARY, HIDDEN_SIZE) * 0.2
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


class Reference:
    """The target's own head, or the EAGLE-3 head in another folder, in float32 and with no cache."""

    def __init__(self, target, eagle=None):
        self._target = reference_model(target)
        tensors = load_file((eagle or target) / "model.safetensors")
        head = _EagleHead(json.loads((eagle / "config.json").read_text())) if eagle else _MtpHead(self._target)
        head.load_state_dict({key: _read(tensors, head.published(key)) for key in head.state_dict()})
        self._head, self._output = head.eval(), head.lm_head if eagle else self._target.lm_head
        own = tensors.get("embed_tokens.weight")
        self._embeddings = self._target.model.embed_tokens.weight if own is None else own.float()
        self._tokens = torch.arange(self._output.out_features) + tensors.get("d2t", 0)

    @torch.inference_mode()
    def states(self, tokens):
        """What the head takes from the target at each position."""
        output = self._target.model(torch.tensor([tokens]), output_hidden_states=True, use_cache=False)
        return self._head.take(output)[0]

    @torch.inference_mode()
    def logits(self, tokens, drafts=(), states=None, positions=None):
        """Over the target's vocabulary, for the token after `tokens` and for the one after each of `drafts`.

        `states` spares the target's pass. They, and the `positions` of M-RoPE, may be those of a longer text.
        """
        states, rows = (self.states(tokens) if states is None else states)[: len(tokens) - 1], []
        for count in range(len(drafts) + 1):
            embeddings = self._embeddings[[*tokens[1:], *drafts[:count]]]
            own = torch.arange(len(states))[None] if positions is None else positions[..., : len(states)]
            attention = {"position_embeddings": self._head.rotary(states, own)}
            hidden = torch.full((1, 1, len(states), len(states)), -torch.inf)
            attention["attention_mask"] = hidden.triu(1) + hidden.tril(-(self._head.window or len(states)))
            output, fed_back = self._head(embeddings[None], states[None], **attention)
            rows.append(self._output(output[0, -1]))
            states = torch.cat([states, fed_back[0, -1:]])
        logits = torch.full((len(rows), len(self._embeddings)), -torch.inf)
        return logits.index_copy(1, self._tokens, torch.stack(rows))


class _MtpHead(nn.Module):
    """One more layer of the target's kind, with full attention. It takes and feeds back normalised states."""

    window = None

    def __init__(self, target):
        super().__init__()
        config, trunk = deepcopy(target.config), target.model
        self._index, self._latent = config.num_hidden_layers, config.model_type == "deepseek_v3"
        if not self._latent:
            config.layer_types = [*config.layer_types, FULL]
        config.num_hidden_layers += 1
        self.layer = type(trunk.layers[0])(config, self._index)
        self.rotary = type(trunk.rotary_emb)(config)
        self.enorm, self.hnorm, self.norm = (
            type(trunk.norm)(config.hidden_size, config.rms_norm_eps) for _ in range(3)
        )
        self.eh_proj = nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)

    def published(self, key):
        part, rest = key.split(".", 1)
        if self._latent:
            inside = {"layer": rest, "norm": f"shared_head.{key}"}.get(part, key)
            return f"model.layers.{self._index}.{inside}"
        names = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "eh_proj": "fc", "layer": "layers.0"}
        return f"mtp.{names.get(part, part)}.{rest}"

    def take(self, output):
        return output.last_hidden_state

    def forward(self, embeddings, states, **attention):
        joined = self.eh_proj(torch.cat([self.enorm(embeddings), self.hnorm(states)], -1))
        output = self.norm(self.layer(joined, **attention))
        return output, output


class _EagleHead(nn.Module):
    """A Llama layer whose attention sees the embedding beside the state, and whose residual is the state alone."""

    def __init__(self, settings):
        super().__init__()
        config = AutoConfig.for_model(**settings.get("transformer_layer_config", settings), attn_implementation="eager")
        self._settings, size, eps = settings, config.hidden_size, config.rms_norm_eps
        layer = Qwen3DecoderLayer if config.model_type == "qwen3" else llama.LlamaDecoderLayer
        self.rotary, self.midlayer = llama.LlamaRotaryEmbedding(config), layer(config, 0)
        self.window = config.sliding_window if getattr(config, "use_sliding_window", False) else None
        for name in ("q_proj", "k_proj", "v_proj"):
            rows = getattr(self.midlayer.self_attn, name).out_features
            setattr(self.midlayer.self_attn, name, nn.Linear(2 * size, rows, bias=config.attention_bias))
        self.midlayer.hidden_norm, self.norm = llama.LlamaRMSNorm(size, eps), llama.LlamaRMSNorm(size, eps)
        self.input_norm = llama.LlamaRMSNorm(3 * size, eps) if settings.get("norm_before_fc") else nn.Identity()
        self.fc_norm = nn.ModuleList(
            llama.LlamaRMSNorm(size, eps) if settings.get("fc_norm") else nn.Identity() for _ in range(3)
        )
        self.fc = nn.Linear(3 * size, size, bias=False)
        self.lm_head = nn.Linear(size, settings["draft_vocab_size"], bias=False)

    def published(self, key):
        return key.replace("midlayer.", "layers.0.") if "speculators_model_type" in self._settings else key

    def take(self, output):
        """`hidden_states[k]` enters layer k. The ids under `eagle_config` count the layer that a state leaves."""
        key, count = "eagle_aux_hidden_state_layer_ids", len(output.hidden_states) - 1
        left = self._settings.get("eagle_config", {}).get(key, ())
        entered = self._settings.get(key) or [layer + 1 for layer in left] or [2, count // 2, count - 3]
        states = [norm(output.hidden_states[layer]) for norm, layer in zip(self.fc_norm, entered, strict=True)]
        return self.fc(self.input_norm(torch.cat(states, -1)))

    def forward(self, embeddings, states, **attention):
        layer, normalised = self.midlayer, self.midlayer.hidden_norm(states)
        attended, _ = layer.self_attn(torch.cat([layer.input_layernorm(embeddings), normalised], -1), **attention)
        states = attended + (normalised if self._settings.get("norm_before_residual") else states)
        states = states + layer.mlp(layer.post_attention_layernorm(states))
        return self.norm(states), self.norm(states) if self._settings.get("norm_output") else states


def _save_target(model_type, folder, settings):
    return (save_hybrid if model_type in HYBRIDS else save_named)(model_type, folder, **settings)


def _save_with_vision_tower(model_type, folder):
    """The last two layers change places, as a published model ends with full attention."""
    from tests.support.multimodal import save_multimodal  # its imports take a second

    def moved(name):
        return re.sub(r"(?<=language_model\.layers\.)[12]", lambda layer: str(3 - int(layer[0])), name)

    text_config = json.loads((save_multimodal(model_type, folder) / "config.json").read_text())["text_config"]
    edit_config(folder, text_config=text_config | {"layer_types": [LINEAR, LINEAR, FULL]})
    edit_weights(folder, lambda tensors: {moved(name): tensor for name, tensor in tensors.items()})


def _skeleton(folder):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder).get_text_config())


def _randomised(head):
    torch.manual_seed(1)
    for name, tensor in head.state_dict().items():
        nn.init.normal_(tensor, mean=float("norm" in name), std=0.2)
    return head


def _zero_centred(tensors):
    """Qwen's norms add one to their weights. At twice the scale, a head magnifies rounding errors hundreds of times."""
    adds_one = re.compile(r"(?!.*(visual|linear_attn)).*norm")
    return {name: tensor - 1 if adds_one.match(name) else tensor for name, tensor in tensors.items()}


def _favour(folder):
    def change(tensors):
        _favour_rows(tensors.get("lm_head.weight", tensors.get("model.embed_tokens.weight")), FAVOURITES)
        return tensors

    edit_weights(folder, change)
    return folder


def _favour_rows(weight, rows):
    """Two long rows that point opposite ways, so that one of them nearly always wins."""
    weight[rows] = torch.stack([weight[rows[0]], -weight[rows[0]]]) * 10


def _expert_by_expert(tensors):
    found = {}
    for name, tensor in tensors.items():
        if not (match := re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", name)):
            found[name] = tensor
            continue
        parts = match[2].split("_")
        for expert, matrix in enumerate(tensor):
            for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                found[f"{match[1]}.{expert}.{part}_proj.weight"] = rows.clone()
    return found


def _read(tensors, name):
    """Experts that are stored one by one are stacked, as transformers holds them."""
    if name in tensors:
        return tensors[name]
    prefix, parts = re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", name).groups()
    experts = range(len(tensors[prefix.replace(".experts", ".gate.weight")]))
    matrices = ([tensors[f"{prefix}.{expert}.{part}_proj.weight"] for part in parts.split("_")] for expert in experts)
    return torch.stack([torch.cat(rows) for rows in matrices])
