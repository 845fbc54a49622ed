"""Chooses what stands in for each module of an encoder."""

import prefold_native as native
from torch import nn
from transformers import activations

from pipeline.backends.cpu.media_encoder.attention import ATTENTION_NAME, Attention
from pipeline.backends.cpu.media_encoder.bands import Bands
from pipeline.backends.cpu.media_encoder.modules import (
    Convolution,
    InBands,
    LayerNorm,
    Linear,
    Pack,
    Patches,
    WholeLayer,
)
from pipeline.backends.specs import EncoderActivation, EncoderLayers, PreNormLayer

KERNEL_ACTIVATIONS: dict[type[nn.Module], EncoderActivation] = {
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
    activations.SiLUActivation: "silu",
}
ACTIVATIONS = {*KERNEL_ACTIVATIONS, activations.QuickGELUActivation, nn.GELU}


class Swapper:
    """Replaces an encoder's modules. Norms and activations keep torch's bits, unless the model is `in_integers`."""

    def __init__(
        self, kernels: native.Device, pack: Pack, threads: int, in_integers: bool, layers: EncoderLayers
    ) -> None:
        self._kernels, self._pack, self._in_integers, self._layers = kernels, pack, in_integers, layers
        self._attention, self._bands = Attention(kernels, "k16v8" if in_integers else "float32"), Bands(threads)

    def swap_within(self, module: nn.Module) -> None:
        module.native_attention = self._attention  # type: ignore[assignment]
        if getattr(config := getattr(module, "config", None), "_attn_implementation", None) == "sdpa":
            config._attn_implementation_internal = ATTENTION_NAME  # type: ignore[union-attr]
        for name, child in module.named_children():
            setattr(module, name, self._replacement(child))

    def _replacement(self, module: nn.Module) -> nn.Module:
        """What stands in for a module. Types must match exactly, since a subclass may compute something else."""
        if module in self._layers:
            return self._whole(self._layers[module])
        if type(module) is nn.Linear:
            return Linear(self._kernels, self._pack, module)
        if type(module) is nn.LayerNorm and len(module.normalized_shape) == 1:
            has_kernel = self._in_integers and module.bias is not None
            return LayerNorm(self._kernels, module) if has_kernel else InBands(self._bands, module)
        if type(module) in ACTIVATIONS or _is_rms_norm(module):
            return InBands(self._bands, module)
        if self._in_integers and (type(module) is nn.Conv2d or type(module) is nn.Conv3d) and _cuts_patches(module):
            return Patches(self._kernels, self._pack, module)
        if self._in_integers and type(module) is nn.Conv1d and _is_plain(module):
            return Convolution(self._kernels, self._pack, module)
        self.swap_within(module)
        return module

    def _whole(self, parts: PreNormLayer) -> WholeLayer:
        norms = [self._replacement(norm) for norm in (parts.attention_norm, parts.mlp_norm)]
        kernel = KERNEL_ACTIVATIONS.get(type(parts.activation)) if self._in_integers else None
        activation = kernel or InBands(self._bands, parts.activation)
        return WholeLayer(self._kernels, self._pack, self._attention, parts, norms, activation)


def _is_rms_norm(module: nn.Module) -> bool:
    """Whether the module is an RMS norm. Each of transformers' models has its own class for that."""
    kind = type(module)
    return kind.__module__.startswith("transformers.") and kind.__name__.endswith("RMSNorm")


def _is_plain(layer: nn.Conv1d) -> bool:
    pads_zeros = layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
    return layer.groups == max(layer.dilation) == 1 and pads_zeros


def _cuts_patches(layer: nn.Conv2d | nn.Conv3d) -> bool:
    is_padded = layer.padding != "valid" and any(layer.padding)
    return layer.stride == layer.kernel_size and layer.groups == max(layer.dilation) == 1 and not is_padded
