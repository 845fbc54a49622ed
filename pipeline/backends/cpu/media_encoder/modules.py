"""The modules that stand in for transformers' own."""

from collections.abc import Callable, Sequence
from typing import Any

import prefold_native as native
import torch
from torch import Tensor, nn

from pipeline.backends.cpu.media_encoder.attention import Attention, keys_seen
from pipeline.backends.cpu.media_encoder.bands import Bands
from pipeline.backends.host_sampling import Floats
from pipeline.backends.specs import EncoderActivation, PreNormLayer

Pack = Callable[..., native.Matrix]  # takes a list of weights and a list of biases


def _rows(x: Tensor) -> Floats:
    return x.reshape(-1, x.shape[-1]).float().contiguous().numpy()


def _packed(pack: Pack, *parts: nn.Linear) -> native.Matrix:
    biases = [torch.zeros(part.out_features) if part.bias is None else part.bias for part in parts]
    return pack([part.weight for part in parts], biases)


class Linear(nn.Module):
    def __init__(self, kernels: native.Device, pack: Pack, original: nn.Linear) -> None:
        super().__init__()
        self._kernels, self._matrix = kernels, _packed(pack, original)
        # Some modules ask a layer for its sizes, or its weight for its type.
        self.in_features, self.out_features, self.weight = original.in_features, original.out_features, torch.empty(0)

    def forward(self, x: Tensor) -> Tensor:
        return torch.from_numpy(self._kernels.linear(_rows(x), self._matrix)).reshape(*x.shape[:-1], -1)


class StandIn(nn.Module):
    """Has the attributes of the original, which its owner may read."""

    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        self.original = original

    def __getattr__(self, name: str) -> Any:
        original = super().__getattr__("original")
        return original if name == "original" else getattr(original, name)


class InBands(StandIn):
    """A norm or an activation, by torch's own arithmetic."""

    def __init__(self, bands: Bands, original: nn.Module) -> None:
        super().__init__(original)
        self._bands = bands

    def forward(self, x: Tensor, *more: Any, **named: Any) -> Any:
        if more or named or x.dtype != torch.float32 or x.ndim < 2 or not (x.is_contiguous() and x.numel()):
            return self.original(x, *more, **named)
        out = torch.empty_like(x)
        self._bands.map(self.original, x.flatten(0, -2), out.flatten(0, -2))
        return out

    def in_place(self, x: Tensor) -> None:
        self._bands.map(self.original, x, x)


class LayerNorm(StandIn):
    def __init__(self, kernels: native.Device, original: nn.LayerNorm) -> None:
        super().__init__(original)
        self._kernels = kernels

    def forward(self, x: Tensor) -> Tensor:
        rows = self._kernels.normalise(_rows(x), self.weight.numpy(), self.eps, self.bias.numpy())
        return torch.from_numpy(rows).view(x.shape)


class Patches(StandIn):
    """A convolution whose windows lie side by side, as a matrix product."""

    def __init__(self, kernels: native.Device, pack: Pack, original: nn.Conv2d | nn.Conv3d) -> None:
        super().__init__(original)
        biases = [] if original.bias is None else [original.bias]
        self._kernels, self._matrix = kernels, pack([original.weight.flatten(1)], biases, exact=True)

    def forward(self, x: Tensor) -> Tensor:
        axes = len(self.kernel_size)
        for axis, size in enumerate(self.kernel_size, x.ndim - axes):
            x = x.unfold(axis, size, size)
        patches = x.movedim(-2 * axes - 1, -axes - 1).flatten(-axes - 1)
        product = torch.from_numpy(self._kernels.linear(_rows(patches), self._matrix))
        return product.view(*patches.shape[:-1], -1).movedim(-1, -axes - 1)


class Convolution(StandIn):
    """A convolution over time, as a matrix product. With a row for each frame, a window is a run of numbers."""

    def __init__(self, kernels: native.Device, pack: Pack, original: nn.Conv1d) -> None:
        super().__init__(original)
        biases = [] if original.bias is None else [original.bias]
        is_first = original.in_channels < original.out_channels  # bytes would blur the spectrogram that it reads
        self._kernels, self._matrix = kernels, pack([original.weight.mT.flatten(1)], biases, exact=is_first)

    def forward(self, x: Tensor) -> Tensor:
        (size,), (stride,), (padding,) = self.kernel_size, self.stride, self.padding
        frames = nn.functional.pad(x.mT, (0, 0, padding, padding)).contiguous().flatten(1)
        windows = frames.unfold(1, size * self.in_channels, stride * self.in_channels)
        product = torch.from_numpy(self._kernels.linear(windows.flatten(0, 1).numpy(), self._matrix))
        return product.view(*windows.shape[:2], -1).mT


class WholeLayer(nn.Module):
    """A `PreNormLayer` with one product for queries, keys and values, and its sums within the products.

    It overwrites its input. By itself it changes no bit.
    """

    def __init__(
        self,
        kernels: native.Device,
        pack: Pack,
        attention: Attention,
        parts: PreNormLayer,
        norms: Sequence[nn.Module],
        activation: InBands | EncoderActivation,
    ) -> None:
        super().__init__()
        self._kernels, self._attention, self.norms, self.activation = (
            kernels,
            attention,
            nn.ModuleList(norms),
            activation,
        )
        self._qkv, self._output = _packed(pack, *parts.qkv), _packed(pack, parts.output)
        self._up, self._down = _packed(pack, parts.up), _packed(pack, parts.down)
        self._heads, self._head_size = parts.heads, parts.qkv[0].out_features // parts.heads
        # A power of four has an exact root, which rounds alike wherever it is applied.
        self._scales_queries = parts.scales_queries and self._head_size not in (4, 16, 64, 256)

    def forward(self, hidden_states: Tensor, attention_mask: Tensor | None = None, **_: Any) -> Tensor:
        hidden_states = hidden_states.contiguous()
        seen = keys_seen(attention_mask, *hidden_states.shape[:2])
        if not seen:
            raise ValueError("its mask hides other keys than the last ones")
        for stream, keys in zip(hidden_states, seen, strict=True):
            self._attend(stream, keys)
            self._feed_forward(stream)
        return hidden_states

    def _attend(self, stream: Tensor, seen: int) -> None:
        qkv, scale = self._kernels.linear(self.norms[0](stream).numpy(), self._qkv), self._head_size**-0.5
        if self._scales_queries:
            qkv[:, : self._heads * self._head_size] *= scale
            scale = 1.0
        attended = self._attention(qkv, seen, self._heads, self._head_size, scale)
        self._kernels.linear(attended, self._output, add_to=stream.numpy())

    def _feed_forward(self, stream: Tensor) -> None:
        inner = self._kernels.linear(self.norms[1](stream).numpy(), self._up)
        if isinstance(self.activation, InBands):
            self.activation.in_place(torch.from_numpy(inner))
        else:
            self._kernels.activate(inner, self.activation, False)
        self._kernels.linear(inner, self._down, add_to=stream.numpy())
