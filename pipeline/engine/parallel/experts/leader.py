"""Rank 0 of expert parallelism. It sends each other rank a step, runs its own, and gathers the outputs."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import cast

from pipeline.backends.draws import any_has, draws_of
from pipeline.backends.protocols import Backend
from pipeline.core.options import Options
from pipeline.core.step import BareTokens, InputEmbeddings, PendingOutputs, SamplingMetadata, Step, TokenOutput
from pipeline.engine.parallel.experts.follower import ExpertFollower
from pipeline.engine.parallel.experts.scheduler import JointStep
from pipeline.engine.parallel.processes import Followers
from pipeline.engine.parallel.ranks import check_gpus, check_ranks
from pipeline.errors import RowError
from pipeline.models.architecture import Architecture
from pipeline.models.expert_rank import ExpertRank, capacity_for, check_experts
from pipeline.models.loading.weights import Weights

OPTION = "hardware.expert_parallel"


def check_expert_parallel(options: Options, architecture: Architecture) -> None:
    head = f"speculation={options.speculation.method}, whose head would be on one rank"
    check_ranks(OPTION, options, architecture, {head: options.speculation.uses_head})
    check_experts(architecture, options.hardware.ranks)
    check_gpus(OPTION, options)


class ExpertLeader(ExpertRank):
    def __init__(self, whole: Architecture, weights: Weights, backend: Backend, options: Options) -> None:
        check_expert_parallel(options, whole)  # again, since a kept model was opened for another job
        self.followers, ranks = Followers(OPTION), options.hardware.ranks
        others = [partial(ExpertFollower, options, whole, weights, rank) for rank in range(1, ranks)]
        with self.followers.loading(others, self.join):
            super().__init__(whole, weights, backend, 0, options)

    def allocate_cache(self, slots: int, states: int = 0, window_slots: int = 0) -> None:
        with self.followers.allocating("allocate_cache", slots, states, window_slots):
            super().allocate_cache(slots, states, window_slots)

    def profile_run(self, steps: Iterable[Step], slots: int, states: int = 0) -> None:
        steps = list(steps)
        theirs = [replace(step, sampling=[row._replace(processor=None) for row in step.sampling]) for step in steps]
        with self.followers.allocating("profile_run", theirs, slots, states):
            super().profile_run(steps, slots, states)

    def run(self, step: Step) -> PendingOutputs:
        own, *others = steps = cast(JointStep, step).ranks
        capacity = None if step.prompt_tokens else capacity_for(steps)
        constrained = {rank: other for rank, other in enumerate(others, 1) if any_has(other.sampling, "settle")}
        catch_up = cache(step.catch_up) if step.catch_up else None  # whichever rank needs it first calls it
        with self.followers.together():
            for rank, other in enumerate(others, 1):
                is_constrained = rank in constrained
                self.followers.send(rank, "launch", self._portable(other, is_constrained), capacity, is_constrained)
            result = self.run_part(replace(own, catch_up=catch_up), capacity)
            rows = {rank: self._settle(rank, replace(other, catch_up=catch_up)) for rank, other in constrained.items()}

        def outputs() -> Sequence[TokenOutput]:
            with self.followers.together("report"):
                parts = [result(), *(self._outputs_of(rank, rows.get(rank, ())) for rank in range(1, len(steps)))]
            return _joined(parts)

        return outputs

    def close(self) -> None:
        self.followers.close()

    def _portable(self, step: Step, is_constrained: bool) -> Step:
        """The step without what cannot leave this process: its requests' functions, and arrays on this device."""
        on_host = [
            InputEmbeddings(at, self.backend.ops.to_torch(rows[first:end]).cpu().float().numpy(), 0, end - first)
            for at, rows, first, end in step.embeddings
        ]
        return replace(step, embeddings=on_host, sampling=[] if is_constrained else step.sampling)

    def _settle(self, rank: int, step: Step) -> list[SamplingMetadata]:
        """Compute the masks of a rank's rows while its forward pass runs, and send them. Returns their metadata."""
        draws = draws_of(step, self.architecture.vocabulary_size)
        settled = [
            (row._replace(allowed=b"", processor=None, settle=None), draws.mask(index), bool(row.processor))
            for index, row in enumerate(draws.rows)
        ]
        self.followers.send(rank, "settle", settled)
        return draws.rows

    def _outputs_of(self, rank: int, rows: Sequence[SamplingMetadata]) -> Sequence[TokenOutput]:
        """Receive a rank's outputs. First run the logit processors of its rows, on the logits that it sends."""
        while True:
            kind, content = self.followers.receive(rank)
            if kind == "outputs":
                return cast(Sequence[TokenOutput], content)
            index, logits = content
            processor = rows[index].processor
            assert processor
            try:
                self.followers.send(rank, None, processor(logits))
            except RowError as error:
                self.followers.send(rank, str(error), None)


def _joined(parts: Sequence[Sequence[TokenOutput]]) -> Sequence[TokenOutput]:
    if all(isinstance(part, BareTokens) for part in parts if part):
        return BareTokens([token for part in parts if isinstance(part, BareTokens) for token in part.tokens])
    return [output for part in parts for output in part]
