"""Ranks as threads of this process. They meet over gloo as processes do, start at once, and can be looked into."""

import socket
import threading
from contextlib import closing, contextmanager, nullcontext, suppress
from unittest.mock import patch

import pytest
import torch

from pipeline.engine.parallel.follower import Link, follow, portable


class RankThread(threading.Thread):
    """Stands in for a follower's process."""

    def __init__(self, pipe, lifeline):
        super().__init__(daemon=True)
        self.model = None
        self._pipe, self._lifeline, self._socket = (
            pipe,
            lifeline,
            socket.fromfd(pipe.fileno(), socket.AF_UNIX, socket.SOCK_STREAM),
        )
        self.start()

    def run(self):
        with self._pipe, self._lifeline, self._socket, suppress(EOFError, ConnectionError):
            try:
                follow(Link(self._receive, self._pipe.send))
            except Exception as error:
                self._lifeline.send(portable(error))

    def kill(self):
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def wait(self):
        self.join(timeout=10)

    def _receive(self):
        """The first message has the function that loads the rank."""
        message = self._pipe.recv()
        return message if self.model else (lambda link: self._keep(message[0](link)), message[1])

    def _keep(self, model):
        self.model = model
        return model


@contextmanager
def ranks_as_threads():
    """Every backend that is opened meanwhile has one thread, since the ranks' pools would spin against each other."""
    threads = torch.get_num_threads()
    with (
        patch("pipeline.engine.parallel.processes.start_process", RankThread),
        patch("pipeline.core.machine.usable_cores", lambda: 1),
    ):
        try:
            yield
        finally:
            torch.set_num_threads(threads)


def ranks_on(hardware, count):
    """A context in which ranks are threads on the CPU, and processes on GPUs."""
    if hardware.name == "cuda" and torch.cuda.device_count() < count:
        pytest.skip(f"needs {count} GPUs")
    return nullcontext() if hardware.name == "cuda" else ranks_as_threads()


@contextmanager
def expert_ranks(hardware, path, count, *dtype, **groups):
    with (
        ranks_on(hardware, count),
        closing(hardware.engine(path, *dtype, hardware={"expert_parallel": count}, **groups)) as engine,
    ):
        yield engine


def models_of(engine):
    """Each rank's model, if they are threads."""
    return [engine.model, *(thread.model for thread in engine.model.followers.processes)]
