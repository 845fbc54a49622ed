"""Recurrent layers whose decoding rows go through Triton's kernels, if those pass their trial on every layer."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pipeline.backends.device.recurrence import Pool, Qkv
from pipeline.backends.device.waves import Waves, plan_waves
from pipeline.backends.recurrence import Convolution, Scan, StateSpec
from pipeline.backends.torch.arrays import TorchArrays
from pipeline.backends.torch.chains import plan_chains
from pipeline.backends.torch.recurrence import TorchRecurrence, TorchStates
from pipeline.backends.torch.trials import Trials, agree, noise
from pipeline.core.step import NO_STATE, RecurrentSpan, Step

# The source and target of each: in place, a fork whose source is then overwritten, a first token, and padding.
TRIAL_SLOTS = (0, 0), (1, 2), (1, 1), (NO_STATE, 3), (NO_STATE, NO_STATE)
TRIAL_POOL = 4


class Plan(NamedTuple):
    """The kernels take the spans in `table`. Any other tokens, such as those of prompts, go through `waves`."""

    table: Tensor
    others: Tensor | slice | None = None
    waves: Waves | None = None


class FusedRecurrence(TorchRecurrence):
    _xp: TorchArrays

    def __init__(self, xp: TorchArrays, dtype: str, trials: Trials) -> None:
        super().__init__(xp, dtype)
        self._trials = trials
        self._verdicts: set[bool] = set()  # layers share a step's plan, so the kernels serve all of them or none

    def expect_layer(self, spec: StateSpec, columns: int, mix: Callable[[Any, Any, Any], Any]) -> None:
        def agrees() -> bool:
            spans = [RecurrentSpan(token, token + 1, *slots) for token, slots in enumerate(TRIAL_SLOTS)]
            device, dtype, outcomes = self._xp.device, getattr(torch, self._dtype), []
            for plan in (Plan(self._xp.upload(plan_chains(spans).table)), self._waves(spans)):
                pool = [TorchStates(noise((TRIAL_POOL, *shape), device, torch.float32)) for shape in spec.shapes]
                y = mix(noise((len(spans), columns), device, dtype), pool, plan)
                outcomes.append([y, *(states.rows for states in pool)])
            return all(agree(found, expected, dtype) for found, expected in zip(*outcomes, strict=True))

        if self._trials.tries_triton:
            self._verdicts.add(self._trials.passes("Triton's recurrent step", (spec.shapes, columns), agrees))

    def plan(self, step: Step) -> Any:
        chains = plan_chains(step.recurrent_spans) if self._verdicts == {True} else None
        if chains and not chains.other_spans:
            return Plan(self._xp.upload(chains.table))
        self._xp.step_is_eager("its recurrent layers are stock PyTorch's")
        if not chains or not len(chains.table):
            return self._waves(step.recurrent_spans)
        tokens = chains.other_tokens
        first, end = int(tokens[0]), int(tokens[-1]) + 1
        others = slice(first, end) if end - first == len(tokens) else self._xp.upload(tokens)  # a slice copies nothing
        return Plan(self._xp.upload(chains.table), others, self._waves(chains.other_spans))

    def convolve(
        self, pool: Pool, x: Tensor, convolution: Convolution, plan: Any, gates: tuple[Tensor, Tensor] | None = None
    ) -> Any:
        if isinstance(plan, Waves):
            return super().convolve(pool, x, convolution, plan, gates)
        from pipeline.backends.torch.kernels.recurrence import convolve

        y, others = convolve(pool[0].rows, x, convolution, plan.table, gates), plan.others
        if plan.waves:
            own_gates = (gates[0][others], gates[1][others]) if gates else None
            y[others] = super().convolve(pool, x[others], convolution, plan.waves, own_gates)
        return y

    def gated_delta(
        self, pool: Pool, qkv: Qkv, steps: Tensor, strengths: Tensor, gate: Tensor, scan: Scan, plan: Any
    ) -> Any:
        if isinstance(plan, Waves):
            return super().gated_delta(pool, qkv, steps, strengths, gate, scan, plan)
        from pipeline.backends.torch.kernels.recurrence import scan_step

        y, others = scan_step(pool[1].rows, qkv, steps, gate, scan, plan.table, strengths=strengths), plan.others
        if plan.waves:
            own = _rows_of(qkv, others), steps[others], strengths[others], gate[others]
            y[others] = super().gated_delta(pool, *own, scan, plan.waves)
        return y

    def mamba2(self, pool: Pool, qkv: Qkv, steps: Tensor, skip: Tensor, gate: Tensor, scan: Scan, plan: Any) -> Any:
        if isinstance(plan, Waves):
            return super().mamba2(pool, qkv, steps, skip, gate, scan, plan)
        from pipeline.backends.torch.kernels.recurrence import scan_step

        y, others = scan_step(pool[1].rows, qkv, steps, gate, scan, plan.table, skip=skip), plan.others
        if plan.waves:
            y[others] = super().mamba2(pool, _rows_of(qkv, others), steps[others], skip, gate[others], scan, plan.waves)
        return y

    def _waves(self, spans: list[RecurrentSpan]) -> Waves:
        return plan_waves(spans, self.round_spans, self._xp.upload)


def _rows_of(qkv: Qkv, tokens: Tensor | slice | None) -> Qkv:
    return qkv[0][tokens], qkv[1][tokens], qkv[2][tokens]
