"""A text encoder's attention, norms and activations on torch and MLX.

Their attention takes only rectangles. So texts are cut into slices of queries, and slices of about the same size go
into one call. A slice is filled up with its own tokens, since a NaN of another text would spread through the mask.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from pipeline.backends.device.arrays import Array
from pipeline.backends.device.operations import DeviceOperations, Norm
from pipeline.backends.positions import positions_in
from pipeline.backends.specs import EncoderActivation, Rope, TextAttention

SLICE_QUERIES = 512
LOCAL_SLICE_QUERIES = 128  # with a radius, a longer slice would be mostly masked
MAX_SCORES = 2**26  # in one call


class Slice(NamedTuple):
    """Some queries of one text, and the keys that any of them sees, as indexes into the step's tokens."""

    queries: range
    keys: range


class Call(NamedTuple):
    queries: Array  # [slices, queries], of indexes into the step's tokens
    keys: Array
    mask: Array  # what is added to the scores


class Plan(NamedTuple):
    attention: TextAttention
    calls: list[Call]
    places: Array  # of each token among the calls' results
    rotation: tuple[Array, Array] | None  # RoPE's cosines and sines


class DeviceEncoding:
    def __init__(self, ops: DeviceOperations, active: Callable[[], AbstractContextManager[None]]) -> None:
        self._ops, self._xp, self._active = ops, ops.xp, active

    def distance_bias(self, scores: Tensor) -> Array:
        return self._upload(scores.float().contiguous().numpy())

    def plan(self, lengths: Sequence[int], attention: TextAttention, bias: Array | None) -> Plan:
        calls, places, done = [], np.empty(sum(lengths), np.int64), 0
        for slices in _grouped(_slices(lengths, attention.radius), attention.heads):
            queries, is_query = _filled([part.queries for part in slices])
            places[queries[is_query]] = done + np.flatnonzero(is_query)
            done += queries.size
            calls.append(self._call(queries, *_filled([part.keys for part in slices]), attention.radius, bias))
        rotation = self._rotation(lengths, attention.rope) if attention.rope else None
        return Plan(attention, calls, self._xp.upload(places), rotation)

    def attend(self, qkv: Array, plan: Plan, norms: Sequence[Norm] = ()) -> Array:
        xp, attention = self._xp, plan.attention
        heads, count = qkv.reshape(qkv.shape[0], -1, attention.head_size), attention.kv_heads
        queries, keys, values = heads[:, : -2 * count], heads[:, -2 * count : -count], heads[:, -count:]
        if norms:
            queries, keys = map(self._ops.normalise, (queries, keys), norms)
        if plan.rotation:
            queries, keys = (self._rotate(part, *plan.rotation) for part in (queries, keys))
        results: list[Array] = []
        for call in plan.calls:
            parts = xp.after(queries, results[-1:])[call.queries], keys[call.keys], values[call.keys]
            own_queries, own_keys, own_values = (part.swapaxes(1, 2) for part in parts)
            result = xp.attend(own_queries, own_keys, own_values, call.mask, attention.scale)
            results.append(result.swapaxes(1, 2).reshape(-1, attention.heads * attention.head_size))
        return xp.concatenate(results, 0)[plan.places]

    def normalise(self, x: Array, norm: Norm, add_to: Array | None = None) -> Array:
        return self._ops.normalise(x, norm) if add_to is None else self._ops.add_residual(add_to, x, norm)

    def activate(self, x: Array, activation: EncoderActivation, gated: bool) -> Array:
        return self._ops.gate(x, activation) if gated else self._ops.activate(x, activation)

    def download(self, x: Array) -> Callable[[], NDArray[np.float32]]:
        wait = self._xp.download([self._xp.cast(x, "float32")])

        def values() -> NDArray[np.float32]:
            with self._active():
                return wait()[0]

        return values

    def _upload(self, values: NDArray[Any]) -> Array:
        return self._xp.cast(self._xp.upload(values.astype(np.float32)), self._ops.dtype)

    def _call(
        self, queries: NDArray[Any], keys: NDArray[Any], is_key: NDArray[Any], radius: int | None, bias: Array | None
    ) -> Call:
        xp = self._xp
        call = Call(xp.upload(queries), xp.upload(keys), self._upload(np.where(is_key, 0, -np.inf)[:, None, None]))
        if radius is None and bias is None:
            return call
        mask, distances = call.mask, call.keys[:, None, :] - call.queries[:, :, None]
        if bias is not None:
            mask = mask + bias[:, distances + bias.shape[1] // 2].swapaxes(0, 1)
        if radius is not None:
            mask = xp.where(abs(distances[:, None]) <= radius, mask, -np.inf)
        return call._replace(mask=mask)

    def _rotation(self, lengths: Sequence[int], rope: Rope) -> tuple[Array, Array]:
        angles = positions_in(lengths).astype(np.float32)[:, None, None] * np.array(rope.frequencies, np.float32)
        return self._upload(np.cos(angles) * rope.scale), self._upload(np.sin(angles) * rope.scale)

    def _rotate(self, heads: Array, cosines: Array, sines: Array) -> Array:
        first, second = heads[:, :, : cosines.shape[2]], heads[:, :, cosines.shape[2] :]
        return self._xp.concatenate([first * cosines - second * sines, second * cosines + first * sines], 2)


def _slices(lengths: Sequence[int], radius: int | None) -> Iterator[Slice]:
    start, size = 0, SLICE_QUERIES if radius is None else max(LOCAL_SLICE_QUERIES, radius)
    for length in lengths:
        end, reach = start + length, length if radius is None else radius
        for first in range(start, end, size):
            last = min(first + size, end)
            yield Slice(range(first, last), range(max(first - reach, start), min(last + reach, end)))
        start = end


def _grouped(slices: Iterator[Slice], heads: int) -> Iterator[list[Slice]]:
    """The slices of each call. Their sizes are within a factor of two."""
    groups = defaultdict(list)
    for part in slices:
        groups[(len(part.queries) - 1).bit_length(), (len(part.keys) - 1).bit_length()].append(part)
    for bits, group in groups.items():
        size = max((MAX_SCORES >> sum(bits)) // heads, 1)
        yield from (group[at : at + size] for at in range(0, len(group), size))


def _filled(ranges: Sequence[range]) -> tuple[NDArray[Any], NDArray[Any]]:
    """The ranges as rows of one length, each filled up with its last number, and which entries are their own."""
    starts, ends = np.array([(span.start, span.stop) for span in ranges]).T[:, :, None]
    indexes = starts + np.arange(max(map(len, ranges)))
    return np.minimum(indexes, ends - 1), indexes < ends
