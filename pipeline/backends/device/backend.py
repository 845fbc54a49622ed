"""The operations that are the same on torch and MLX. Nothing here waits for the device but a step's outcome."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from itertools import islice
from math import inf, prod
from typing import Any, NamedTuple

import numpy as np
import prefold_native as native
import torch
from numpy.typing import NDArray
from torch import nn

from pipeline.backends import host_sampling
from pipeline.backends.device.arrays import Array, Arrays
from pipeline.backends.device.mla import attend_latent
from pipeline.backends.device.non_finite_slots import Quarantine
from pipeline.backends.device.queries import Integers, Queries
from pipeline.backends.device.sampler import sample
from pipeline.backends.moe_routing import route
from pipeline.backends.positions import positions_by_axis
from pipeline.backends.protocol import GELU_TANH, Activation, Attention, MoeRouting, Rope
from pipeline.core.options import Options
from pipeline.core.step import PendingOutputs, Step, TokenOutput

LOGITS_BYTES = 128 * 2**20


class Norm(NamedTuple):
    weight: Array
    epsilon: float
    bias: Array | None


class Matrix(NamedTuple):
    weights: Any
    outputs: int
    bias: Array | None
    gated: bool
    is_wide: bool = False  # float32, whatever the activations


@dataclass
class Pool:
    """One layer's cache."""

    attention: Attention
    rows: Array  # [slots, key heads then value heads, head size], or with one latent row for the heads


@dataclass(frozen=True)
class Batch:
    step: Step
    queries: Queries
    tokens: Array
    slots: Array
    loaded: Array | None
    copies: tuple[Array, Array] | None
    rotation: Any
    finite: list[Array] = field(default_factory=list)  # for each layer, a flag for each token's keys and values
    plans: dict[Attention, Any] = field(default_factory=dict)


def move_modules(modules: nn.Module, device: torch.device, dtype: str) -> tuple[torch.device, torch.dtype]:
    """Buffers keep their type, since rotary frequencies must not be rounded."""
    wide = getattr(modules, "_keep_in_fp32_modules_strict", None) or ()
    for name, parameter in modules.named_parameters():
        kind = "float32" if any(part in name for part in wide) else dtype
        parameter.data = parameter.data.to(device, getattr(torch, kind), copy=True)
    modules.to(device)
    return device, getattr(torch, dtype)


def _drawn(columns: dict[str, NDArray[Any]]) -> list[TokenOutput]:
    tokens = np.where(columns["finite"], columns["tokens"], -1).ravel().tolist()
    if "logprobs" not in columns:
        return [TokenOutput(token) for token in tokens]
    tops = map(host_sampling.top_list, columns["top"].tolist(), columns["top_logprobs"].tolist())
    return [*map(TokenOutput, tokens, columns["logprobs"].ravel().tolist(), tops)]


class DeviceBackend(ABC):
    name: str
    has_own_memory = False
    memory_bound_rows = 8
    overlap_scheduling = True

    def __init__(self, options: Options, arrays: Arrays, dtype: str) -> None:
        self.dtype = dtype
        self.cache_dtype = options.cache.dtype or dtype
        self.arithmetic = f"{self.name} {dtype}"
        self._xp = arrays
        self._share_attention = options.scheduler.share_attention
        self._memory_share = options.hardware.memory_share
        self._quarantine = Quarantine()
        self._host = native.Device(1)
        self._last_tokens: Array | None = None

    def speed_up(self, encoder: nn.Module) -> None:  # noqa: B027
        """torch's own kernels are the fastest here."""

    def slot_bytes(self, attention: Attention) -> int:
        return prod(attention.row_shape) * (4 if self.cache_dtype == "float32" else 2)

    def batch(self, step: Step, rotary: Rope) -> Batch:
        queries, upload = Queries.of(step), self._xp.upload
        slots, copy_from, copy_to = (np.array(each, np.int64) for each in (step.slots, step.copy_from, step.copy_to))
        return Batch(
            step=step,
            queries=queries,
            tokens=self._upload_tokens(np.array(step.tokens, np.int64)),
            slots=upload(slots),
            loaded=upload(np.array(step.load_slots, np.int64)) if step.load_slots else None,
            copies=(upload(copy_from), upload(copy_to)) if step.copy_to else None,
            rotation=self._turns(step, queries, rotary),
        )

    def turned(self, batch: Batch, step: Step, rotary: Rope) -> Batch:
        return replace(batch, rotation=self._turns(step, batch.queries, rotary))

    def linear(self, x: Array, matrix: Matrix, norm: Norm | None = None, add_to: Array | None = None) -> Array:
        x = self.normalise(x, norm)
        y = self._multiply(self._xp.cast(x, "float32") if matrix.is_wide else x, matrix.weights)
        if matrix.bias is not None:
            y = y + matrix.bias
        y = self.gate(y, "silu") if matrix.gated else y
        return y if add_to is None else add_to + y

    def gate(self, x: Array, activation: Activation) -> Array:
        xp, first, second = self._xp, x[:, : x.shape[1] // 2], x[:, x.shape[1] // 2 :]
        if activation == "silu":
            return xp.silu(first) * second
        wide = xp.cast(first, "float32")
        return xp.cast(wide / (1 + xp.exp(-wide * (GELU_TANH[0] + GELU_TANH[1] * wide * wide))), self.dtype) * second

    def multiply_heads(self, x: Array, matrices: Array) -> Array:
        by_head = x.reshape(x.shape[0], matrices.shape[0], -1).swapaxes(0, 1)
        return (by_head @ matrices.swapaxes(1, 2)).swapaxes(0, 1).reshape(x.shape[0], -1)

    def scale_rows(self, x: Array, factors: NDArray[np.float32]) -> Array:
        return self._xp.cast(x * self._xp.upload(factors.reshape(-1, *[1] * (x.ndim - 1))), self.dtype)

    def mix(self, x: Array, logits: Array, routing: MoeRouting, experts: tuple[Any, Any]) -> Array:
        """The pairs of a row and an expert are sorted by expert, and each matrix is one grouped product."""
        xp, (gate_up, down) = self._xp, experts
        chosen, weights = route(xp, xp.cast(logits, "float32"), routing)
        order = xp.argsort(-chosen.reshape(1, -1))
        groups, rows = chosen.reshape(-1)[order[0]], x[order[0] // chosen.shape[1]]
        weights = xp.cast(weights, self.dtype).reshape(-1, 1)[order[0]]
        rows = rows * weights if routing.weighs_inputs else rows
        y = self._multiply_groups(self.gate(self._multiply_groups(rows, gate_up, groups), "silu"), down, groups)
        y = y if routing.weighs_inputs else y * weights
        return y[xp.argsort(-order)[0]].reshape(*chosen.shape, -1).sum(1)

    def indexes(self, rows: Sequence[int]) -> Array:
        return self._xp.upload(np.array(rows, np.int64))

    def normalise(self, x: Array, norm: Norm | None) -> Array:
        if norm is None:
            return x
        return self._xp.rms_norm(x, norm.weight, norm.epsilon) if norm.bias is None else self._xp.layer_norm(x, *norm)

    def write_cache(
        self, cache: Pool, qkv: Array, batch: Batch, query_norm: Norm | None, key_norm: Norm | None
    ) -> Array:
        xp, heads, tokens = self._xp, cache.attention.heads, qkv.shape[0]
        qkv = qkv.reshape(tokens, -1, cache.attention.head_size)
        rotated, values = qkv[:, : -cache.attention.key_heads], qkv[:, -cache.attention.key_heads :]
        if query_norm or key_norm:
            normalised = self.normalise(rotated[:, :heads], query_norm), self.normalise(rotated[:, heads:], key_norm)
            rotated = xp.concatenate(normalised, 1)
        rotated = self._rotate(rotated, batch.rotation)
        self._store_finite(cache, xp.concatenate([rotated[:, heads:], values], 1), batch)
        return rotated[:, :heads]

    def write_latent(
        self, cache: Pool, latent: Array, key: Array, absorbed: Array, turning: Array, batch: Batch
    ) -> Array:
        xp, heads, tokens = self._xp, cache.attention.heads, key.shape[0]
        turned = self._rotate(xp.concatenate([turning, key], 1).reshape(tokens, heads + 1, -1), batch.rotation)
        self._store_finite(cache, xp.concatenate([latent[:, None], turned[:, heads:]], 2), batch)
        return xp.concatenate([absorbed.reshape(tokens, heads, -1), turned[:, :heads]], 2)

    def attend(self, cache: Pool, queries: Array, batch: Batch, attention: Attention) -> Array:
        if attention not in batch.plans:
            batch.plans[attention] = self._plan(batch, attention)
        queries = queries.reshape(queries.shape[0], attention.heads, attention.head_size)
        if attention.latent:
            attended = attend_latent(self._xp, cache.rows, queries, batch.plans[attention], attention, self.dtype)
        else:
            # The kernels divide by the root of the head's size.
            queries = queries * (attention.scale * attention.head_size**0.5) if attention.scale else queries
            attended = self._attend(cache, queries, batch.plans[attention])
        return attended.reshape(queries.shape[0], -1)

    def keep_outputs(self, batch: Batch, *activations: Array) -> tuple[Batch, list[Array]]:
        outputs = np.array(batch.step.output_indexes, np.int64)
        if np.array_equal(outputs, np.arange(len(batch.step.tokens))):
            return batch, list(activations)
        rows = self._xp.upload(outputs)
        return replace(batch, queries=batch.queries.only(outputs), plans={}), [each[rows] for each in activations]

    def choose(self, x: Array, head: Matrix | None, norm: Norm | None, step: Step) -> dict[str, Array]:
        xp, rows = self._xp, max(1, LOGITS_BYTES // (4 * (head.outputs if head else x.shape[1])))
        parts: dict[str, list[Array]] = {}
        columns: dict[str, Array] = {}
        for start in range(0, x.shape[0], rows):
            piece = xp.after(x[start : start + rows], [*columns.values()])
            logits = xp.cast(self.linear(piece, head, norm) if head else piece, "float32")
            columns = sample(xp, logits, step.sampling[start : start + rows], step.top_logprobs, self._upload_tokens)
            for name, column in columns.items():
                parts.setdefault(name, []).append(column)
        return {name: xp.concatenate(column, 0) for name, column in parts.items()}

    def submit(self, batch: Batch, chosen: dict[str, Array] | None, states: Array | None = None) -> PendingOutputs:
        step, columns = batch.step, dict(chosen or {})
        if batch.finite:
            columns["finite_keys"] = self._xp.concatenate(batch.finite, 1).all(-1)
        if states is not None:
            columns["states"] = self._xp.cast(states, "float32")
        self._last_tokens = chosen["tokens"] if chosen else self._last_tokens
        names, arrays = [*columns], [*columns.values()]
        self._launch(arrays)
        wait = self._xp.download(arrays)

        def outcome() -> list[TokenOutput]:
            with self.active():
                return self._choices(step, dict(zip(names, wait(), strict=True)))

        return outcome

    def kernel_seconds(self) -> dict[str, float]:
        return {}  # timing a kernel would mean waiting for it

    def _store_finite(self, cache: Pool, rows: Array, batch: Batch) -> None:
        rows = self._xp.cast(rows, self.cache_dtype)
        finite = (abs(rows) < inf).reshape(rows.shape[0], 1, -1).all(-1)
        batch.finite.append(finite)
        self._store(cache, self._xp.where(finite[:, None], rows, 0.0), batch)

    def _choices(self, step: Step, columns: dict[str, NDArray[Any]]) -> list[TokenOutput]:
        choices = _drawn(columns) if step.logits_indexes else []
        if "states" in columns:
            choices += host_sampling.of_states(columns["states"])
        if "finite_keys" in columns:
            for index in self._quarantine.spoilt_outputs(step, columns["finite_keys"]):
                choices[index] = TokenOutput(-1)
        if "read" in columns:
            read = iter(columns["read"].tolist())
            for index, draw in enumerate(step.sampling):
                if draw.logprob_tokens:
                    choices[index] = choices[index]._replace(values=[*islice(read, len(draw.logprob_tokens))])
        if "logits" in columns:
            indexes = [index for index, draw in enumerate(step.sampling) if draw.processor]
            for index, logits in zip(indexes, columns["logits"], strict=True):
                if choices[index].token >= 0:
                    choices[index] = host_sampling.process(self._host, logits, step.sampling[index], step.top_logprobs)
        return choices

    def _turns(self, step: Step, queries: Queries, rotary: Rope) -> Any:
        # One column; or with several axes, one for each frequency.
        positions = positions_by_axis(step)[:, rotary.axes] if step.mrope_positions else queries.positions[:, None]
        return self._rotation(self._xp.upload(positions), rotary)

    def _upload_tokens(self, tokens: Integers) -> Array:
        """Those that the host does not know yet come from the last step, without leaving the device."""
        xp, awaited = self._xp, tokens < 0
        if not awaited.any():
            return xp.upload(tokens)
        assert self._last_tokens is not None
        chosen = self._last_tokens.reshape(-1)[xp.upload(np.where(awaited, ~tokens, 0))]
        return xp.where(xp.upload(awaited), chosen, xp.upload(tokens))

    @abstractmethod
    def active(self) -> AbstractContextManager[None]: ...

    @abstractmethod
    def _multiply(self, x: Array, weights: Any) -> Array: ...

    @abstractmethod
    def _multiply_groups(self, x: Array, weights: Any, groups: Array) -> Array:
        """`groups` names each row's matrix, and ascends."""

    @abstractmethod
    def _rotation(self, positions: Array, rotary: Rope) -> Any: ...

    @abstractmethod
    def _rotate(self, heads: Array, rotation: Any) -> Array: ...

    @abstractmethod
    def _store(self, cache: Any, rows: Array, batch: Batch) -> None: ...

    @abstractmethod
    def _plan(self, batch: Batch, attention: Attention) -> Any:
        """What every layer of this kind needs to know for its attention."""

    @abstractmethod
    def _attend(self, cache: Pool, queries: Array, plan: Any) -> Array: ...

    @abstractmethod
    def _launch(self, results: list[Array]) -> None: ...
