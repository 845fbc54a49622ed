"""Undoes what mlx-lm and mlx-vlm do to the names and shapes of a family's weights, quantised or not.

Their config.json does not tell of it, so each change is known by a name or a shape that transformers never saves.
"""

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from pipeline.backends.quantised.blocks import Weight, joined
from pipeline.errors import Refusal
from pipeline.models.architecture import Architecture
from pipeline.models.layers.names import WeightNames
from pipeline.models.loading.sources import StoredTensor, WeightSource

Tensors = dict[str, StoredTensor]

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
# Gemma 4 has `switch_glu`, gpt-oss and Llama 4 have `experts`, and the rest `switch_mlp`.
EXPERTS = re.compile(r"(.*)\.(switch_mlp|experts\.switch_glu|experts)\.gate_proj\.weight")
MLP = re.compile(r"((?:language_model\.)?model\.layers\.\d+)\.(mlp|feed_forward)\.gate_proj\.weight")
ABSORBED_KEYS = re.compile(r"(.*)\.embed_q\.weight")
CONVOLUTION = re.compile(
    r".*\.(linear_attn\.conv1d|mamba\.conv1d|\d+\.conv\.conv"  # in hybrids
    r"|patch_embedding|patch_embed\.proj|subsample_conv_projection\.\w+\.conv|depthwise_conv1d)\.weight"  # in encoders
)
DELTA_CONVOLUTION = ".linear_attn.conv1d.weight"
SHIFTED_NORM = re.compile(r".*(\.input_layernorm|\.post_attention_layernorm|\.q_norm|\.k_norm|model\.norm)\.weight")


class MlxLayouts(NamedTuple):
    """A source's weights as transformers would save them, but for their prefixes. Those that already are pass by."""

    source: WeightSource
    architecture: Architecture

    @property
    def files(self) -> list[Path]:
        return self.source.files

    def open(self) -> Tensors:
        tensors, names = self.source.open(), self.architecture.names
        if not self.architecture.layers:  # not the shared decoder
            return tensors
        _unshift_norms(tensors)
        for name in list(tensors):
            if name not in tensors:
                continue
            if (found := EXPERTS.fullmatch(name)) and len(tensors[name].shape) == 3:
                _unstack_experts(tensors, found[1], found[2], names)
            elif (found := MLP.fullmatch(name)) and names.gate_up != PROJECTIONS[:2]:
                matrices = [_take(tensors, f"{found[1]}.{found[2]}.{part}.weight") for part in PROJECTIONS]
                _put_mlp(tensors, f"{found[1]}.{names.mlp}", matrices, names)
            elif found := ABSORBED_KEYS.fullmatch(name):
                _join_absorbed(tensors, found[1])
            elif CONVOLUTION.fullmatch(name) and _has_channels_last(shape := tensors[name].shape):
                moved = (shape[0], shape[-1], *shape[1:-1])
                _put(tensors, name, moved, lambda weight: weight.movedim(-1, 1).contiguous(), tensors[name])
        return tensors


def _unshift_norms(tensors: Tensors) -> None:
    """Qwen's hybrids store a norm's weight less one. MLX adds the one when it turns their convolutions."""
    if any(name.endswith(DELTA_CONVOLUTION) and _has_channels_last(one.shape) for name, one in tensors.items()):
        for name in filter(SHIFTED_NORM.fullmatch, list(tensors)):
            _put(tensors, name, tensors[name].shape, lambda weight: weight.float() - 1, tensors[name])


def _has_channels_last(shape: tuple[int, ...]) -> bool:
    """Whether a convolution's kernel comes before its input channels. Ours are depthwise, or have square kernels."""
    if len(shape) == 3:
        return shape[1] > shape[2] == 1
    return len(shape) > 3 and shape[-3] == shape[-2] != shape[-1]


def _unstack_experts(tensors: Tensors, moe: str, module: str, names: WeightNames) -> None:
    gates, ups, downs = stacks = [_take(tensors, f"{moe}.{module}.{part}.weight") for part in PROJECTIONS]
    _check(ups, gates.shape, gates)
    _check(downs, (gates.shape[0], gates.shape[2], gates.shape[1]), gates)
    for number, matrices in enumerate(zip(*(stack.slices() for stack in stacks), strict=True)):
        _put_mlp(tensors, f"{moe}.experts.{number}", list(matrices), names)
    if f"{moe}.{module}.gate_proj.bias" in tensors:  # gpt-oss, whose gate and up take turns
        gate, up, down = (_take(tensors, f"{moe}.{module}.{part}.bias") for part in PROJECTIONS)
        for bias in (gate, up):
            _check(bias, gates.shape[:2], gates)
        gate_up_name, down_name = (f"{moe}.{name}_bias" for name in names.fused_experts)
        shape = gate.shape[0], 2 * gate.shape[1]
        _put(tensors, gate_up_name, shape, lambda *both: torch.stack(both, 2).flatten(1), gate, up)
        tensors[down_name] = down._replace(name=down_name)


def _put_mlp(tensors: Tensors, module: str, matrices: list[StoredTensor], names: WeightNames) -> None:
    """MLX has the usual three matrices where Mixtral and LFM2 have other names, and where Granite fuses two."""
    gate, up, down = matrices
    if len(names.gate_up) == 1:
        matrices = [_fused(gate, up), down]
    for part, matrix in zip((*names.gate_up, names.down), matrices, strict=True):
        tensors[f"{module}.{part}.weight"] = matrix._replace(name=f"{module}.{part}.weight")


def _fused(gate: StoredTensor, up: StoredTensor) -> StoredTensor:
    def read() -> Weight:
        whole, *others = joined([gate.read(), up.read()])
        if others:
            fix = "Use a conversion that quantises the two alike."
            raise Refusal(f"{gate.name} and {up.name} differ in format, and this family fuses them. {fix}")
        return whole

    _check(up, gate.shape, gate)
    return StoredTensor(gate.name, (2 * gate.shape[0], *gate.shape[1:]), gate.dtype, gate.nbytes + up.nbytes, read)


def _join_absorbed(tensors: Tensors, attention: str) -> None:
    """DeepSeek's `kv_b_proj` is cut into each head's keys, transposed, and its values."""

    def join(keys: Tensor, values: Tensor) -> Tensor:
        return torch.cat([keys.mT, values], 1).flatten(0, 1)

    keys, values = (_take(tensors, f"{attention}.{part}.weight") for part in ("embed_q", "unembed_out"))
    if not (len(keys.shape) == len(values.shape) == 3 and keys.shape[:2] == values.shape[::2]):
        raise _mismatch(values, keys)
    heads, rank, size = keys.shape
    _put(tensors, f"{attention}.kv_b_proj.weight", (heads * (size + values.shape[1]), rank), join, keys, values)


def _take(tensors: Tensors, name: str) -> StoredTensor:
    if name not in tensors:
        raise Refusal(f"The checkpoint has MLX's names for its weights, and lacks {name}. Copy or download it again.")
    return tensors.pop(name)


def _put(
    tensors: Tensors, name: str, shape: tuple[int, ...], make: Callable[..., Tensor], *parts: StoredTensor
) -> None:
    """Add a plain tensor that is made from others when it is read."""
    dtype = parts[0].dtype or torch.float32
    tensors[name] = StoredTensor.plain(name, shape, dtype, lambda: make(*(part.read() for part in parts)))


def _check(stored: StoredTensor, shape: tuple[int, ...], other: StoredTensor) -> None:
    if stored.shape != shape:
        raise _mismatch(stored, other)


def _mismatch(stored: StoredTensor, other: StoredTensor) -> Refusal:
    return Refusal(
        f"The weight {stored.name} has shape {stored.shape}, which does not go with the {other.shape} of {other.name}."
    )
