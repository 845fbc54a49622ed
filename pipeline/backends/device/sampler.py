"""Ends a step on torch or MLX: samples on the device, and reads the outputs back only when they are asked for."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from itertools import islice
from typing import Any

import numpy as np
import prefold_native as native
from numpy.typing import NDArray

from pipeline.backends import host_sampling
from pipeline.backends.device.arrays import Array
from pipeline.backends.device.attention import Batch
from pipeline.backends.device.operations import DeviceOperations, Matrix, Norm
from pipeline.backends.device.queries import Queries
from pipeline.backends.device.sampling import Columns, SamplingKernel, StockSampling, transformed, upload_tokens
from pipeline.backends.draws import Draws, any_has, draws_of
from pipeline.backends.specs import LogitTransform
from pipeline.core.step import BareTokens, PendingOutputs, Step, TokenOutput

Head = tuple[Matrix, Norm | None]


class NonFiniteSlots:
    """The slots whose keys or values were not finite.

    They hold zeros instead, because a NaN spreads through a mask to other rows. A row that reads one must still fail.
    """

    def __init__(self) -> None:
        self._slots: set[int] = set()

    def failed_outputs(self, step: Step, finite: NDArray[Any]) -> set[int]:
        """Which of `step.output_indexes` must fail. Call it for every step in order, with a flag for each token."""
        if not self._slots and finite.all():
            return set()
        self._slots.difference_update(step.slots, step.copy_to, step.load_slots)
        self._slots.update(np.array(step.slots)[~finite].tolist())
        copies = zip(step.copy_from, step.copy_to, strict=True)
        self._slots.update([target for source, target in copies if source in self._slots])

        queries, slots = Queries.of(step), np.array(list(self._slots), np.int64)
        # Such a slot may stay in the cache for long, so look slot by slot only at the rows that hold its page.
        holding = np.flatnonzero(np.isin(queries.pages, slots // step.page_size))
        outputs = queries.only(np.array(step.output_indexes, np.int64))
        ends = outputs.tables + outputs.positions // step.page_size + 1
        suspects = np.flatnonzero(np.searchsorted(holding, ends) > np.searchsorted(holding, outputs.tables))
        lengths = outputs.positions[suspects] + 1
        is_non_finite = np.isin(queries.slots(outputs.tables[suspects], 0, lengths), slots)
        return set(np.repeat(suspects, lengths)[is_non_finite].tolist())


class DeviceSampler:
    def __init__(self, ops: DeviceOperations, active: Callable[[], AbstractContextManager[None]]) -> None:
        self._xp, self._ops, self._active = ops.xp, ops, active
        self._non_finite_slots = NonFiniteSlots()
        self._host_kernels = native.Device(1)
        self.last_tokens: Array = None  # those that the last step sampled
        self._stock = StockSampling(ops.xp)
        self._kernels: dict[int, SamplingKernel] = {}  # faster ones, by the size of the vocabulary

    def expect(self, vocabulary_size: int, transform: LogitTransform | None) -> None:
        pass

    def input_tokens(self, step: Step) -> Array:
        return upload_tokens(self._xp, np.array(step.tokens, np.int64), self.last_tokens)

    def submit(
        self,
        batch: Batch,
        x: Array | None,
        head: Head | None,
        states: Array | None,
        transform: LogitTransform | None = None,
    ) -> PendingOutputs:
        step, columns, draws = batch.step, dict[str, Array](), None
        kernel: SamplingKernel = self._stock
        if x is not None:
            kernel = self._kernels.get(_vocabulary_size(x, head), kernel)
            columns, draws = self._sample(kernel, x, head, transform, step)
            self.last_tokens = columns["tokens"][:, :1]
        if batch.finite:
            flags = self._xp.concatenate(batch.finite, 1)
            columns["finite_kv"] = flags if len(batch.finite) == 1 else flags.all(-1)[:, None]
        if states is not None:
            columns["states"] = self._xp.cast(states, "float32")
        names, wait = list(columns), self._xp.download(list(columns.values()))

        def outputs() -> Sequence[TokenOutput]:
            with self._active():
                on_host = dict(zip(names, wait(), strict=True))
                return self._outputs(step, draws, kernel.read(on_host, step.top_logprobs))

        return outputs

    def argmax(self, x: Array, head: Head) -> list[int]:
        (indexes,) = self._xp.download([self._xp.argmax(self._ops.linear(x, *head))])()
        tokens: list[int] = indexes.ravel().tolist()
        return tokens

    def _sample(
        self, kernel: SamplingKernel, x: Array, head: Head | None, transform: LogitTransform | None, step: Step
    ) -> tuple[dict[str, Array], Draws]:
        """Sample a slice of rows at a time. The masks are computed while the device works towards the first logits."""
        xp, size = self._xp, kernel.most_rows(_vocabulary_size(x, head))
        parts: dict[str, list[Array]] = {}
        columns: dict[str, Array] = {}
        for start in range(0, x.shape[0], size):
            rows = xp.after(x[start : start + size], [*columns.values()])
            logits = self._ops.linear(rows, *head) if head else rows
            if start == 0:
                if any_has(step.sampling, "settle"):
                    xp.launch([logits])
                draws = draws_of(step, logits.shape[1], kernel.new_masks)
            part = draws.part(start, size)
            columns = kernel.sample(logits, transform, part, step.top_logprobs, self.last_tokens)
            if any_has(part.rows, "processor"):
                processed = xp.upload(np.flatnonzero([bool(row.processor) for row in part.rows]))
                columns["logits"] = transformed(xp, logits[processed], transform)
            for name, column in columns.items():
                parts.setdefault(name, []).append(column)
        return {name: xp.concatenate(column, 0) for name, column in parts.items()}, draws

    def _outputs(self, step: Step, draws: Draws | None, columns: Columns) -> Sequence[TokenOutput]:
        finite = columns.get("finite_kv")
        failed = set() if finite is None else self._non_finite_slots.failed_outputs(step, np.asarray(finite.all(-1)))
        if draws and not failed and columns.keys() <= {"tokens", "finite", "finite_kv"}:
            return BareTokens(_tokens(columns))
        outputs = sampled_outputs(columns, draws) if draws else []
        if "states" in columns:
            outputs += host_sampling.of_states(columns["states"])
        for index in failed:
            outputs[index] = TokenOutput(-1)
        if draws and "logits" in columns:
            with_processor = [index for index, metadata in enumerate(draws.rows) if metadata.processor]
            for index, logits in zip(with_processor, columns["logits"], strict=True):
                if outputs[index].token >= 0:
                    draw = draws.part(index, 1)
                    outputs[index] = host_sampling.process(self._host_kernels, logits, draw, step.top_logprobs)
        return outputs


def _vocabulary_size(x: Array, head: Head | None) -> int:
    return int(head[0].outputs if head else x.shape[1])


def sampled_outputs(columns: Columns, draws: Draws) -> list[TokenOutput]:
    outputs = _sampled(columns)
    if "asked_logprobs" in columns:
        logprobs = iter(columns["asked_logprobs"].tolist())
        for index, metadata in enumerate(draws.rows):
            if metadata.logprob_tokens:
                outputs[index] = outputs[index]._replace(values=[*islice(logprobs, len(metadata.logprob_tokens))])
    return outputs


def _tokens(columns: Columns) -> list[int]:
    tokens: list[int] = np.where(columns["finite"], columns["tokens"], -1).ravel().tolist()
    return tokens


def _sampled(columns: Columns) -> list[TokenOutput]:
    tokens = _tokens(columns)
    if "logprobs" not in columns:
        return [*map(TokenOutput, tokens)]
    tops = map(host_sampling.top_list, columns["top"].tolist(), columns["top_logprobs"].tolist())
    return [*map(TokenOutput, tokens, columns["logprobs"].ravel().tolist(), tops)]
