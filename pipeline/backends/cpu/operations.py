"""The CPU's arithmetic on each token, up to sampling. A row's bits never depend on the other rows of its step."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import prefold_native as native
import torch
from numpy.typing import NDArray

from pipeline.backends import host_sampling
from pipeline.backends.cpu import gates
from pipeline.backends.cpu.attention import Batch
from pipeline.backends.cpu.greedy_head import GreedyHead
from pipeline.backends.cpu.weights import Experts, LayerNorm, Norm, Table
from pipeline.backends.draws import all_have, draws_of
from pipeline.backends.host_sampling import Floats
from pipeline.backends.specs import Activation, GateActivation, LogitTransform
from pipeline.core.step import BareTokens, PendingOutputs, Step, TokenOutput

LOGITS_BYTES = 64 * 2**20  # the most logits held at once

Head = tuple[native.Matrix, Norm | None]


def _apply_layer_norm(x: Floats, norm: Norm | None) -> tuple[Floats, native.Norm | None]:
    """Apply a layer norm here, or return an RMS norm for a kernel to fuse."""
    if not isinstance(norm, LayerNorm):
        return x, norm
    centred = x - x.mean(1, keepdims=True)
    deviation = np.sqrt(np.square(centred).mean(1, keepdims=True) + np.float32(norm.epsilon))
    return centred / deviation * norm.weight + norm.bias, None


def _transformed(logits: Floats, transform: LogitTransform | None) -> Floats:
    """Transform the logits in place, and return them."""
    if transform and transform.soft_cap:
        logits *= transform.scale / transform.soft_cap
        np.tanh(logits, out=logits)
        logits *= transform.soft_cap
    elif transform:
        logits *= transform.scale
    return logits


class CpuOperations:
    """`Operations` on the CPU. A model `in_integers` gets faster kernels for layer norms and GELU, with other bits."""

    def __init__(self, kernels: native.Device, in_integers: bool = False) -> None:
        self._kernels, self._in_integers = kernels, in_integers

    def upload(self, values: NDArray[np.generic]) -> NDArray[np.generic]:
        return values

    def from_torch(self, tensor: torch.Tensor) -> Floats:
        return tensor.contiguous().numpy()

    def to_torch(self, x: Floats) -> torch.Tensor:
        return torch.from_numpy(x)

    def embed(self, table: Table | native.Matrix, tokens: NDArray[np.int32]) -> Floats:
        if isinstance(table, Table):
            return self._kernels.widen(table.raw, table.dtype, tokens)
        return self._kernels.dequantise(table, tokens)

    def linear(
        self, x: Floats, matrix: native.Matrix, norm: Norm | None = None, add_to: Floats | None = None
    ) -> Floats:
        if self._in_integers and isinstance(norm, LayerNorm):
            x, norm = self._kernels.normalise(x, norm.weight, norm.epsilon, norm.bias, None), None
        x, rms_norm = _apply_layer_norm(x, norm)
        return self._kernels.linear(x, matrix, rms_norm, add_to)

    def normalise(self, x: Floats, norm: Norm) -> Floats:
        x, rms_norm = _apply_layer_norm(x, norm)
        if rms_norm is None:
            return x
        with np.errstate(all="ignore"):  # a row that is not finite fails later, by itself
            result: Floats = np.square(x)
            np.divide(x, np.sqrt(result.mean(1, keepdims=True) + np.float32(rms_norm.epsilon)), out=result)
            result *= rms_norm.weight
        return result

    def add_residual(self, x: Floats, y: Floats, norm: Norm | None = None, scale: float | None = None) -> Floats:
        y = y if norm is None else self.normalise(y, norm)
        return x + (y * scale if scale else y)

    def expect_gate(self, activation: GateActivation, size: int) -> None:
        pass

    def gate(self, x: Floats, activation: Activation, values: Floats | None = None) -> Floats:
        if values is None:
            x, values = x[:, : x.shape[1] // 2], x[:, x.shape[1] // 2 :]
        return gates.gate(x, activation, values)

    def gelu(self, x: Floats) -> Floats:
        if self._in_integers:
            self._kernels.activate(x, "gelu", False)
        else:
            self._kernels.gelu(x)
        return x

    def join(self, parts: Sequence[Floats]) -> Floats:
        return np.concatenate(parts, 1)

    def multiply_heads(self, x: Floats, matrices: list[native.Matrix]) -> Floats:
        inputs = x.reshape(len(x), len(matrices), -1)
        outputs = np.zeros((len(x), len(matrices), matrices[0].outputs), np.float32)
        for head, matrix in enumerate(matrices):
            self._kernels.linear(inputs[:, head], matrix, None, outputs[:, head])
        return outputs.reshape(len(x), -1)

    def scale_rows(self, x: Floats, factors: Floats) -> Floats:
        return x * factors[:, None]

    def moe(self, x: Floats, experts: Experts, router_input: Floats | None = None) -> Floats:
        """Each expert multiplies all its rows at once. A row adds up its experts in the order of their numbers."""
        total, weighs_inputs = np.zeros_like(x), experts.router.routing.weighs_inputs
        with np.errstate(all="ignore"):
            logits = self.linear(x if router_input is None else router_input, experts.router_matrix)
            picked, weights = experts.router.route(logits)
            order = np.argsort(picked, None, kind="stable")
            used, starts = np.unique(picked.ravel()[order], return_index=True)
            # Indexed once for all, since between two products numpy finds the processor's caches cold.
            all_rows, all_weights = (order // picked.shape[1]).astype(np.int32), weights.ravel()[order]
            for expert, (start, end) in zip(used.tolist(), pairwise([*starts.tolist(), len(order)]), strict=True):
                rows, weight = all_rows[start:end], all_weights[start:end]
                inputs = self._kernels.gather(x, rows)
                gate_up, down = experts.matrices[expert]
                inner = self.linear(inputs * weight[:, None] if weighs_inputs else inputs, gate_up)
                y = self.linear(self.gate(inner, experts.activation) if experts.activation else inner, down)
                self._kernels.scatter_add(y, np.ones_like(weight) if weighs_inputs else weight, rows, total)
        return total


class CpuSampler:
    """`Sampler` on the CPU. Steps never overlap here, so there are no placeholders to fill and nothing to wait for."""

    def __init__(self, kernels: native.Device, memory_share: float) -> None:
        self._kernels, self._memory_share = kernels, memory_share
        self.greedy_heads: dict[native.Matrix, GreedyHead] = {}

    def expect(self, vocabulary_size: int, transform: LogitTransform | None) -> None:
        pass

    def input_tokens(self, step: Step) -> NDArray[np.int32]:
        return np.frombuffer(step.tokens, np.int32)

    def submit(
        self,
        batch: Batch,
        x: Floats | None,
        head: Head | None,
        states: Floats | None,
        transform: LogitTransform | None = None,
    ) -> PendingOutputs:
        outputs = [] if x is None else self._sample(x, head, transform, batch.step)
        if states is not None:
            outputs = [*outputs, *host_sampling.of_states(states)]
        return lambda: outputs

    def argmax(self, x: Floats, head: Head) -> list[int]:
        matrix, norm = head
        if matrix not in self.greedy_heads:  # only now, so that a job with no greedy rows needs no screen
            self.greedy_heads[matrix] = GreedyHead(self._kernels, matrix, self._memory_share)
        tokens: list[int] = self.greedy_heads[matrix].argmax(*_apply_layer_norm(x, norm)).tolist()
        return tokens

    def _sample(
        self, x: Floats, head: Head | None, transform: LogitTransform | None, step: Step
    ) -> Sequence[TokenOutput]:
        kernels, top = self._kernels, step.top_logprobs
        draws = draws_of(step, head[0].outputs if head else x.shape[1])
        if head is None:
            return host_sampling.sample(kernels, _transformed(x, transform), draws, top)
        keeps_argmax = transform is None or transform.keeps_argmax
        if top is None and keeps_argmax and draws.masks is None and all_have(draws.rows, "is_argmax"):
            return BareTokens(self.argmax(x, head))

        matrix, norm = head
        x, rms_norm = _apply_layer_norm(x, norm)
        outputs, rows = [], max(1, LOGITS_BYTES // (4 * matrix.outputs))
        for start in range(0, len(x), rows):
            logits = _transformed(kernels.linear(x[start : start + rows], matrix, rms_norm), transform)
            outputs += host_sampling.sample(kernels, logits, draws.part(start, rows), top)
        return outputs
