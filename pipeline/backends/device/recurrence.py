"""Recurrent layers for torch and MLX. Their arithmetic is in float32, whatever the type of the activations."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from pipeline.backends.device.arrays import Array, Arrays
from pipeline.backends.device.scan import ChunkedScan, scan_one_token
from pipeline.backends.device.waves import POOL, ZEROS, Block, Waves, plan_waves
from pipeline.backends.recurrence import L2_EPSILON, Convolution, Scan, StateSpec
from pipeline.core.step import StateRows, Step

Qkv = tuple[Array, Array, Array]
Advance = Callable[[Block, Array], tuple[Array, Array]]  # from a block's first states, its results and last states


class States(Protocol):
    """One of the arrays of a `StateSpec`, for every slot."""

    rows: Array

    def store(self, slots: Array, rows: Array) -> None: ...


Pool = Sequence[States]


class DeviceRecurrence(ABC):
    slot_copies = 1
    round_spans: int  # see `plan_waves`

    def __init__(self, xp: Arrays, dtype: str) -> None:
        self._xp, self._dtype, self._zero = xp, dtype, xp.upload(np.zeros(1, np.float32))

    def write(self, pools: Sequence[Pool], slot: int, rows: StateRows) -> None:
        slots = self._xp.upload(np.array([slot]))
        for pool, row in zip(pools, rows, strict=True):
            numbers, start = self._xp.upload(row.copy().view(np.float32)), 0
            for states in pool:
                end = start + int(np.prod(shape := states.rows.shape[1:]))
                states.store(slots, numbers[start:end].reshape(1, *shape))
                start = end

    def constants(self, weight: Tensor) -> Array:
        return self._xp.upload(weight.float().contiguous().numpy())

    def expect_layer(self, spec: StateSpec, columns: int, mix: Callable[[Any, Any, Any], Any]) -> None:  # noqa: B027
        pass

    def plan(self, step: Step) -> Waves:
        return plan_waves(step.recurrent_spans, self.round_spans, self._xp.upload)

    def convolve(
        self, pool: Pool, x: Array, convolution: Convolution, plan: Waves, gates: tuple[Array, Array] | None = None
    ) -> Array:
        xp, (taps, bias) = self._xp, convolution
        inputs = x if gates is None else self._wide(x) * gates[0]

        def advance(block: Block, history: Array) -> tuple[Array, Array]:
            spans, length = block.tokens.shape
            joined = xp.concatenate([history, self._wide(inputs[block.tokens])], 1)
            factors = (part for tap in range(taps.shape[0]) for part in (joined[:, tap : tap + length], taps[tap]))
            total = xp.fused(_add_products, bias, *factors)
            return total, joined[xp.arange(spans)[:, None], block.lengths[:, None] + xp.arange(history.shape[1])]

        y = self._run(pool[0], plan, advance)
        return xp.fused(self._activated, y) if gates is None else xp.cast(y * gates[1], self._dtype)

    def gated_delta(
        self, pool: Pool, qkv: Qkv, steps: Array, strengths: Array, gate: Array, scan: Scan, plan: Waves
    ) -> Array:
        xp, (queries, keys, values) = self._xp, self._by_head(qkv, scan)
        queries, keys = self._of_unit_length(queries), self._of_unit_length(keys)
        queries, strengths = queries * keys.shape[-1] ** -0.5, xp.sigmoid(self._wide(strengths))
        log_decays = self._steps(steps, scan) * scan.rates

        def advance(block: Block, states: Array) -> tuple[Array, Array]:
            padded = queries[block.tokens], keys[block.tokens], values[block.tokens]
            return self._delta_rule(states, padded, self._masked(log_decays, block), self._masked(strengths, block))

        y = self._normalised(self._run(pool[1], plan, advance), scan)
        return xp.fused(self._gated, y, gate, self._dtype)

    def mamba2(self, pool: Pool, qkv: Qkv, steps: Array, skip: Array, gate: Array, scan: Scan, plan: Waves) -> Array:
        xp, (queries, keys, values), steps = self._xp, self._by_head(qkv, scan), self._steps(steps, scan)

        def advance(block: Block, states: Array) -> tuple[Array, Array]:
            tokens, step = block.tokens, self._masked(steps, block)
            writes, log_decays = values[tokens] * step, step * scan.rates[:, None]
            if tokens.shape[1] == 1:
                return scan_one_token(states, queries[tokens], keys[tokens], writes, xp.exp(log_decays))
            chunks = ChunkedScan(xp, queries[tokens], keys[tokens], log_decays)
            return chunks.run(states, chunks.split(writes))

        y = self._run(pool[1], plan, advance) + values * skip[:, None]
        y = xp.fused(self._gated, y, gate.reshape(y.shape), "float32")
        return xp.cast(self._normalised(y.reshape(y.shape[0], scan.key_heads, -1), scan), self._dtype)

    @abstractmethod
    def _delta_rule(self, states: Array, qkv: Qkv, log_decays: Array, strengths: Array) -> tuple[Array, Array]:
        """A block's results and last states. All but the states are [spans, tokens, heads, size or 1]."""

    @abstractmethod
    def _softplus(self, x: Array) -> Array: ...

    def _run(self, pool: States, plan: Waves, advance: Advance) -> Array:
        """Advance every block, and return the result of each token."""
        xp, results = self._xp, []
        for blocks in plan.rounds:
            states = {ZEROS: xp.broadcast_to(self._zero, (1, *pool.rows.shape[1:])), POOL: pool.rows}
            for number, block in enumerate(blocks):
                first = xp.concatenate([states[origin][rows] for origin, rows in block.sources], 0)
                result, states[number] = advance(block, first)
                results.append(result.reshape(-1, *result.shape[2:]))
            for number, block in enumerate(blocks):
                if block.stores:
                    rows, slots = block.stores
                    pool.store(slots, states[number] if rows is None else states[number][rows])
        return xp.concatenate(results, 0)[plan.order]

    def _wide(self, x: Array) -> Array:
        return self._xp.cast(x, "float32")

    def _by_head(self, qkv: Qkv, scan: Scan) -> list[Array]:
        heads = scan.key_heads, scan.key_heads, scan.rates.shape[0]
        return [self._wide(x).reshape(x.shape[0], count, -1) for x, count in zip(qkv, heads, strict=True)]

    def _steps(self, steps: Array, scan: Scan) -> Array:
        return self._xp.fused(self._limited_steps, steps, scan.step_bias, *scan.step_limits)

    def _limited_steps(self, steps: Array, bias: Array, low: float, high: float) -> Array:
        return self._xp.clip(self._softplus(self._wide(steps) + bias), low, high)

    def _activated(self, y: Array) -> Array:
        return self._xp.cast(self._xp.silu(y), self._dtype)

    def _gated(self, y: Array, gate: Array, dtype: str) -> Array:
        return self._xp.cast(y * self._xp.silu(self._wide(gate)), dtype)

    def _of_unit_length(self, x: Array) -> Array:
        return x * ((x * x).sum(-1)[..., None] + L2_EPSILON) ** -0.5

    def _masked(self, factors: Array, block: Block) -> Array:
        """Each head's factor at the block's tokens. It is zero at padding, which then leaves the state as it is."""
        return self._xp.where(block.is_real[..., None], factors[block.tokens], 0.0)[..., None]

    def _normalised(self, groups: Array, scan: Scan) -> Array:
        """The RMS norm of each group of [tokens, groups, size], as rows."""
        scaled = groups * ((groups * groups).mean(-1)[..., None] + scan.norm_epsilon) ** -0.5
        return scaled.reshape(groups.shape[0], -1) * scan.norm_weight


def _add_products(total: Array, *factors: Array) -> Array:
    for left, right in zip(factors[::2], factors[1::2], strict=True):
        total = total + left * right
    return total
