"""Ends a step on torch or MLX: samples on the device, and reads the outputs back only when they are asked for."""

from collections.abc import Callable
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
from pipeline.backends.device.queries import Integers, Queries
from pipeline.backends.device.sampling import sample
from pipeline.backends.specs import LogitTransform
from pipeline.core.step import PendingOutputs, Step, TokenOutput

LOGITS_BYTES = 128 * 2**20  # the most logits held at once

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

    def input_tokens(self, step: Step) -> Array:
        return self._upload_tokens(np.array(step.tokens, np.int64))

    def submit(
        self,
        batch: Batch,
        x: Array | None,
        head: Head | None,
        states: Array | None,
        transform: LogitTransform | None = None,
    ) -> PendingOutputs:
        step, columns = batch.step, {}
        if x is not None:
            columns = self._sample(x, head, transform, step)
            self.last_tokens = columns["tokens"]
        if batch.finite:
            columns["finite_kv"] = self._xp.concatenate(batch.finite, 1).all(-1)
        if states is not None:
            columns["states"] = self._xp.cast(states, "float32")
        names, wait = list(columns), self._xp.download(list(columns.values()))

        def outputs() -> list[TokenOutput]:
            with self._active():
                return self._outputs(step, dict(zip(names, wait(), strict=True)))

        return outputs

    def _sample(self, x: Array, head: Head | None, transform: LogitTransform | None, step: Step) -> dict[str, Array]:
        """Sample a slice of rows at a time. Masks are as wide as the logits, so they too are uploaded by the slice."""
        xp, size = self._xp, max(1, LOGITS_BYTES // (4 * (head[0].outputs if head else x.shape[1])))
        parts: dict[str, list[Array]] = {}
        columns: dict[str, Array] = {}
        for start in range(0, x.shape[0], size):
            rows = xp.after(x[start : start + size], [*columns.values()])
            logits = xp.cast(self._ops.linear(rows, *head) if head else rows, "float32")
            logits = self._transformed(logits, transform) if transform else logits
            columns = sample(xp, logits, step.sampling[start : start + size], step.top_logprobs, self._upload_tokens)
            for name, column in columns.items():
                parts.setdefault(name, []).append(column)
        return {name: xp.concatenate(column, 0) for name, column in parts.items()}

    def _transformed(self, logits: Array, transform: LogitTransform) -> Array:
        if transform.soft_cap:
            return self._xp.tanh(logits * (transform.scale / transform.soft_cap)) * transform.soft_cap
        return logits * transform.scale

    def _upload_tokens(self, tokens: Integers) -> Array:
        """Output placeholders are filled from the last step's samples, which never leave the device for this."""
        xp, is_placeholder = self._xp, tokens < 0
        if not is_placeholder.any():
            return xp.upload(tokens)
        sampled = self.last_tokens.reshape(-1)[xp.upload(np.where(is_placeholder, ~tokens, 0))]
        return xp.where(xp.upload(is_placeholder), sampled, xp.upload(tokens))

    def _outputs(self, step: Step, columns: dict[str, NDArray[Any]]) -> list[TokenOutput]:
        outputs = _sampled(columns) if step.logits_indexes else []
        if "states" in columns:
            outputs += host_sampling.of_states(columns["states"])
        if "finite_kv" in columns:
            for index in self._non_finite_slots.failed_outputs(step, columns["finite_kv"]):
                outputs[index] = TokenOutput(-1)
        if "asked_logprobs" in columns:
            logprobs = iter(columns["asked_logprobs"].tolist())
            for index, metadata in enumerate(step.sampling):
                if metadata.logprob_tokens:
                    outputs[index] = outputs[index]._replace(values=[*islice(logprobs, len(metadata.logprob_tokens))])
        if "logits" in columns:
            with_processor = [(index, metadata) for index, metadata in enumerate(step.sampling) if metadata.processor]
            for (index, metadata), logits in zip(with_processor, columns["logits"], strict=True):
                if outputs[index].token >= 0:
                    outputs[index] = host_sampling.process(self._host_kernels, logits, metadata, step.top_logprobs)
        return outputs


def _sampled(columns: dict[str, NDArray[Any]]) -> list[TokenOutput]:
    tokens = np.where(columns["finite"], columns["tokens"], -1).ravel().tolist()
    if "logprobs" not in columns:
        return [TokenOutput(token) for token in tokens]
    tops = map(host_sampling.top_list, columns["top"].tolist(), columns["top_logprobs"].tolist())
    return [*map(TokenOutput, tokens, columns["logprobs"].ravel().tolist(), tops)]
