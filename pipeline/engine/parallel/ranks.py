"""Tensor parallelism. This process is rank 0: it schedules, and sends each step to a process for every other rank."""

import os
import queue
import subprocess
import sys
import threading
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

import torch

from pipeline.backends.protocols import Backend
from pipeline.backends.select import open_backend
from pipeline.backends.torch.group import Group, host_store, join_store
from pipeline.core import machine
from pipeline.core.options import Options
from pipeline.core.step import PendingOutputs, Step, TokenOutput
from pipeline.errors import BrokenRun, Refusal, first_line
from pipeline.models.architecture import Architecture
from pipeline.models.loading.weights import Weights
from pipeline.models.shard import Shard, divided

GRACE_SECONDS = 2  # for a rank's death to be reported, after the error that it caused
INTERFACE = "NCCL_SOCKET_IFNAME"


def check_ranks(options: Options, architecture: Architecture) -> None:
    """Refuse a job that tensor parallelism cannot run."""
    ranks, cache = options.hardware.tensor_parallel, options.cache
    obstacles = {
        "a model on the general route": architecture.is_fallback,
        "an encoder-decoder model, such as Whisper": architecture.encoder_positions,
        "a text encoder": architecture.is_bidirectional,
        "adapters": options.model.is_adapted,
        "cache.storage or cache.host_size": cache.storage or cache.host_size,
        "cache.write_policy": cache.write_policy != type(cache)().write_policy,
    }
    if obstacle := next(filter(obstacles.get, obstacles), None):
        raise Refusal(f"hardware.tensor_parallel does not work with {obstacle}. Leave one out.")
    divided(architecture, ranks)
    if options.hardware.device != "cpu" and (found := torch.cuda.device_count() - _first_gpu(options)) < ranks:
        raise Refusal(
            f"hardware.tensor_parallel={ranks} needs that many GPUs from hardware.device on, and has {found}."
        )


def rank_options(options: Options, rank: int) -> Options:
    hardware = options.hardware
    if hardware.device != "cpu":
        return replace(options, hardware=replace(hardware, device=f"cuda:{_first_gpu(options) + rank}"))
    threads = max((hardware.threads or machine.usable_cores()) // hardware.tensor_parallel, 1)
    return replace(options, hardware=replace(hardware, threads=threads))


def _first_gpu(options: Options) -> int:
    return int((options.hardware.device or "").partition(":")[2] or 0)


class Leader(Shard):
    """Rank 0. It starts the other ranks, and has them repeat each call that the engine makes."""

    def __init__(self, whole: Architecture, weights: Weights, backend: Backend, options: Options) -> None:
        ranks, self._store = options.hardware.tensor_parallel, host_store()
        self._sets_interface = INTERFACE not in os.environ
        os.environ.setdefault(INTERFACE, "lo")
        self._pipes: list[Connection] = []
        self.processes: list[subprocess.Popen[bytes]] = []
        self._death, self._has_died = "", threading.Event()
        try:
            for rank in range(1, ranks):
                self._start().send((rank_options(options, rank), whole, weights, rank, self._store.port))
            super().__init__(whole, weights, backend, 0, ranks)
            for rank in range(1, ranks):
                if fault := self._receive(rank):
                    raise Refusal(f"Rank {rank} cannot load its part of the model: {fault}")
            self._broadcast("join")
            with backend.active():
                self.group = Group(self._store, 0, ranks, backend.has_own_memory)
        except BaseException:
            self.close()
            raise
        threading.Thread(target=self._watch, name="ranks", daemon=True).start()

    def allocate_cache(self, slots: int, states: int = 0, window_slots: int = 0) -> None:
        with self._together("allocate_cache", slots, states, window_slots):
            super().allocate_cache(slots, states, window_slots)

    def profile_run(self, steps: Iterable[Step], slots: int, states: int = 0) -> None:
        steps = list(steps)
        with self._together("profile_run", list(map(_for_followers, steps)), slots, states):
            super().profile_run(steps, slots, states)

    def run(self, step: Step) -> PendingOutputs:
        with self._together("run", _for_followers(step)):
            result = super().run(step)

        def outputs() -> Sequence[TokenOutput]:
            with self._together():
                return result()

        return outputs

    def close(self) -> None:
        if self._sets_interface:
            os.environ.pop(INTERFACE, None)
        for process in self.processes:
            process.kill()
            process.wait()

    def _start(self) -> Connection:
        ours, theirs = Pipe()
        command = [sys.executable, "-m", __name__, str(theirs.fileno())]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        with theirs:  # in a session of its own, so that Ctrl-C reaches only us
            process = subprocess.Popen(command, pass_fds=[theirs.fileno()], env=environment, start_new_session=True)
        self.processes.append(process)
        self._pipes.append(ours)
        return ours

    def _receive(self, rank: int) -> str:
        try:
            return str(self._pipes[rank - 1].recv())
        except (EOFError, OSError):
            return f"its process ended with code {self.processes[rank - 1].wait()}"

    def _watch(self) -> None:
        """Wait for a rank to die, and stop the others. After loading, a rank sends nothing but its last error."""
        ready: Any = wait(self._pipes)[0]
        rank = self._pipes.index(ready) + 1
        self._death = f"Rank {rank} of hardware.tensor_parallel stopped: {self._receive(rank)}."
        self._has_died.set()
        self.close()
        self.group.abort()

    def _broadcast(self, *call: object) -> None:
        for pipe in self._pipes:
            pipe.send(call)

    @contextmanager
    def _together(self, *call: object) -> Iterator[None]:
        """Send a method's name and arguments to the other ranks. If any dies, raise, so that no result is used."""
        try:
            if call:
                self._broadcast(*call)
            yield
        except (RuntimeError, OSError) as error:
            if not self._has_died.wait(GRACE_SECONDS):
                raise BrokenRun(f"The ranks of hardware.tensor_parallel failed: {first_line(error)}") from None
        if self._has_died.is_set():
            raise BrokenRun(self._death)


def _for_followers(step: Step) -> Step:
    return replace(step, tokens=array("i", [0]) * len(step.tokens), embeddings=[], sampling=[], catch_up=None)


def _follow(leader: Connection) -> None:
    """The main loop of every rank but the first."""
    calls: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def listen() -> None:
        """This runs in a thread, so that the leader's death ends this process even during an all-reduce."""
        with suppress(EOFError, OSError):
            while True:
                calls.put(leader.recv())
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    options, whole, weights, rank, port = calls.get()
    ranks = options.hardware.tensor_parallel
    backend = open_backend(options, divided(whole, ranks).attentions)
    shard = Shard(whole, weights, backend, rank, ranks)
    leader.send("")
    calls.get()
    with backend.active():
        shard.group = Group(join_store(port), rank, ranks, backend.has_own_memory)
    while True:
        method, *arguments = calls.get()
        getattr(shard, method)(*arguments)


if __name__ == "__main__":
    connection = Connection(int(sys.argv[1]))
    try:
        _follow(connection)
    except Exception as error:  # the leader reports it
        with suppress(OSError):
            connection.send(first_line(error).rstrip("."))
        os._exit(1)
