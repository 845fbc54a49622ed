"""The processes of the ranks other than rank 0, which starts them, calls them and notices if one dies."""

import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, cast

from pipeline.backends.torch.group import TIMEOUT, Group, host_store
from pipeline.engine.parallel import follower
from pipeline.engine.parallel.follower import ACKNOWLEDGE, Link, Rank
from pipeline.errors import BrokenRun, Refusal, first_line

GRACE_SECONDS = 2  # for a rank's death to be reported, after the error that it caused
INTERFACE = "NCCL_SOCKET_IFNAME"


class Followers:
    """The follower processes. Each has a pipe for calls and replies, and a lifeline pipe for its fatal error."""

    def __init__(self, option: str) -> None:
        """`option` is the one that asked for the ranks, for messages."""
        self.processes: list[subprocess.Popen[bytes]] = []
        self._option, self._store = option, host_store()
        self._sets_interface = INTERFACE not in os.environ
        self._pipes: list[Connection] = []
        self._lifelines: list[Connection] = []
        self._death, self._has_died = "", threading.Event()
        self._died_of_memory = False

    @contextmanager
    def loading(self, ranks: Sequence[Callable[[Link], Rank]], join: Callable[[Any], Group]) -> Iterator[None]:
        """Start a process for each of `ranks`. They load while rank 0 does, and then all join one process group."""
        os.environ.setdefault(INTERFACE, "lo")
        try:
            for open_rank in ranks:
                self._start().send((open_rank, self._store.port))
            yield
            for rank, pipe in enumerate(self._pipes, 1):
                try:
                    pipe.recv()
                except (EOFError, OSError):
                    raise Refusal(f"Rank {rank} cannot load its part of the model: {self._cause(rank)}.") from None
            self.broadcast("join")
            group = join(self._store)
        except BaseException:
            self.close()
            raise
        threading.Thread(target=self._watch, args=[group], name="ranks", daemon=True).start()

    def send(self, rank: int, *call: object) -> None:
        self._pipes[rank - 1].send(call)

    def broadcast(self, *call: object) -> None:
        for pipe in self._pipes:
            pipe.send(call)

    def receive(self, rank: int) -> Any:
        if not self._pipes[rank - 1].poll(TIMEOUT.total_seconds()):
            raise TimeoutError(f"rank {rank} has not answered for {TIMEOUT.total_seconds():.0f} seconds")
        return self._pipes[rank - 1].recv()

    @contextmanager
    def together(self, *call: object) -> Iterator[None]:
        """Send this call, if any, to all of them. If one dies within the block, raise, so that no result is used.

        If rank 0 breaks off, the others are stopped, since they may be inside a collective that it will never join.
        """
        try:
            if call:
                self.broadcast(*call)
            yield
        except (RuntimeError, OSError, EOFError) as error:
            if not self._has_died.wait(GRACE_SECONDS):
                self.close()
                raise BrokenRun(f"The ranks of {self._option} failed: {first_line(error)}") from None
        except BaseException:
            self.close()
            raise
        if self._has_died.is_set():
            raise BrokenRun(self._death)

    @contextmanager
    def allocating(self, *call: object) -> Iterator[None]:
        """As `together`, but wait until all have made the call. One that runs out of memory raises that here."""
        try:
            with self.together(*call):
                yield
                self.broadcast(ACKNOWLEDGE)
                for rank in range(1, len(self._pipes) + 1):
                    self.receive(rank)
        except BrokenRun:
            if self._died_of_memory:
                raise MemoryError(self._death) from None
            raise

    def close(self) -> None:
        if self._sets_interface:
            os.environ.pop(INTERFACE, None)
        for process in self.processes:
            process.kill()
            process.wait()

    def _start(self) -> Connection:
        (pipe, their_pipe), (lifeline, their_lifeline) = Pipe(), Pipe()
        self.processes.append(start_process(their_pipe, their_lifeline))
        self._pipes.append(pipe)
        self._lifelines.append(lifeline)
        return pipe

    def _cause(self, rank: int) -> Exception:
        """Wait for this rank to die, and say why it did."""
        try:
            return cast(Exception, self._lifelines[rank - 1].recv())
        except (EOFError, OSError):
            return RuntimeError(f"its process ended with code {self.processes[rank - 1].wait()}")

    def _watch(self, group: Group) -> None:
        """Wait for a rank to die, and stop the others."""
        ready: Any = wait(self._lifelines)[0]
        rank = self._lifelines.index(ready) + 1
        cause = self._cause(rank)
        self._death = f"Rank {rank} of {self._option} stopped: {cause}."
        self._died_of_memory = isinstance(cause, MemoryError)
        self._has_died.set()
        self.close()
        group.abort()


def start_process(pipe: Connection, lifeline: Connection) -> subprocess.Popen[bytes]:
    """Start a follower, which takes over both pipes. It has its own session, so Ctrl-C reaches only rank 0."""
    with pipe, lifeline:
        descriptors = [pipe.fileno(), lifeline.fileno()]
        command = [sys.executable, "-m", follower.__name__, *map(str, descriptors)]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        return subprocess.Popen(command, pass_fds=descriptors, env=environment, start_new_session=True)
