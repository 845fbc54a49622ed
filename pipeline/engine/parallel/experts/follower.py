"""An expert-parallel rank other than rank 0. It samples its own rows, and rank 0 supplies their token masks."""

from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any, cast

from torch import Tensor

from pipeline.backends.select import open_backend
from pipeline.core.options import Options
from pipeline.core.step import PendingOutputs, SamplingMetadata, Step
from pipeline.engine.parallel.follower import Link
from pipeline.engine.parallel.ranks import rank_options
from pipeline.errors import RowError
from pipeline.models.architecture import Architecture
from pipeline.models.expert_rank import ExpertRank
from pipeline.models.loading.weights import Weights

Settled = Sequence[tuple[SamplingMetadata, bytes, bool]]  # each row's metadata and mask, and if it has a processor


class ExpertFollower(ExpertRank):
    def __init__(self, options: Options, whole: Architecture, weights: Weights, rank: int, link: Link) -> None:
        backend = open_backend(rank_options(options, rank), whole.attentions)
        super().__init__(whole, weights, backend, rank, options)
        backend.sampler.expect(whole.vocabulary_size, whole.logit_transform)
        self._link = link
        self._in_flight: deque[PendingOutputs] = deque()
        self._settled: deque[tuple[SamplingMetadata, bytes]] = deque()

    def launch(self, step: Step, capacity: int | None, is_constrained: bool) -> None:
        """Start a step. If it `is_constrained` it has no `sampling` yet, and a call of `settle` follows."""
        ops = self.backend.ops
        with self.backend.active():
            step.embeddings = [
                item._replace(rows=ops.from_torch(cast(Tensor, ops.upload(item.rows)))) for item in step.embeddings
            ]
        if is_constrained:
            unsettled = SamplingMetadata.for_logprobs(())._replace(settle=lambda _: self._settled.popleft())
            step.sampling, step.catch_up = [unsettled] * len(step.logits_indexes), self._wait_for_masks
        self._in_flight.append(self.run_part(step, capacity))

    def settle(self, rows: Settled) -> None:
        for index, (metadata, mask, has_processor) in enumerate(rows):
            processor = partial(self._process, index) if has_processor else None
            self._settled.append((metadata._replace(processor=processor), mask))

    def report(self) -> None:
        """Wait for the oldest step in flight, and send its outputs."""
        self._link.send(("outputs", self._in_flight.popleft()()))

    def _wait_for_masks(self) -> None:
        """Serve rank 0's calls until the masks arrive. Rank 0 may first ask for the previous step's tokens."""
        while not self._settled:
            method, *arguments = self._link.receive()
            getattr(self, method)(*arguments)

    def _process(self, index: int, logits: Any) -> Any:
        self._link.send(("logits", (index, logits)))
        error, processed = self._link.receive()
        if error is not None:
            raise RowError(error)
        return processed
