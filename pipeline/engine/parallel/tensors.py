"""Tensor parallelism. This process is rank 0: it schedules, and has every other rank run the same steps."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

from pipeline.backends.protocols import Backend
from pipeline.backends.select import open_backend
from pipeline.core.options import Options
from pipeline.core.step import PendingOutputs, Step, TokenOutput
from pipeline.engine.parallel.follower import Link
from pipeline.engine.parallel.processes import Followers
from pipeline.engine.parallel.ranks import check_gpus, check_ranks, rank_options
from pipeline.models.architecture import Architecture
from pipeline.models.loading.weights import Weights
from pipeline.models.shard import Shard, divided

OPTION = "hardware.tensor_parallel"


def check_tensor_parallel(options: Options, architecture: Architecture) -> None:
    check_ranks(OPTION, options, architecture, {"adapters": options.model.is_adapted})
    divided(architecture, options.hardware.ranks)
    check_gpus(OPTION, options)


def open_shard_backend(options: Options, whole: Architecture, rank: int) -> Backend:
    return open_backend(rank_options(options, rank), divided(whole, options.hardware.ranks).attentions)


class TensorLeader(Shard):
    """Rank 0. It starts the other ranks, and has them repeat each call that the engine makes."""

    def __init__(self, whole: Architecture, weights: Weights, backend: Backend, options: Options) -> None:
        check_tensor_parallel(options, whole)  # again, since one task alone may have adapters
        self.followers, ranks = Followers(OPTION), options.hardware.ranks
        others = [partial(_open_follower, options, whole, weights, rank) for rank in range(1, ranks)]
        with self.followers.loading(others, self.join):
            super().__init__(whole, weights, backend, 0, ranks)

    def allocate_cache(self, slots: int, states: int = 0, window_slots: int = 0) -> None:
        with self.followers.allocating("allocate_cache", slots, states, window_slots):
            super().allocate_cache(slots, states, window_slots)

    def profile_run(self, steps: Iterable[Step], slots: int, states: int = 0) -> None:
        steps = list(steps)
        with self.followers.allocating("profile_run", list(map(_for_followers, steps)), slots, states):
            super().profile_run(steps, slots, states)

    def run(self, step: Step) -> PendingOutputs:
        with self.followers.together("run", _for_followers(step)):
            result = super().run(step)

        def outputs() -> Sequence[TokenOutput]:
            with self.followers.together():
                return result()

        return outputs

    def close(self) -> None:
        self.followers.close()


def _open_follower(options: Options, whole: Architecture, weights: Weights, rank: int, link: Link) -> Shard:
    return Shard(whole, weights, open_shard_backend(options, whole, rank), rank, options.hardware.ranks)


def _for_followers(step: Step) -> Step:
    return replace(step, tokens=array("i", [0]) * len(step.tokens), embeddings=[], sampling=[], catch_up=None)
