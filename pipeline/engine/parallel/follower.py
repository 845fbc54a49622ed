"""The program of every rank but the first. It loads its part of the model, and then makes the calls that it is sent."""

import os
import queue
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, Protocol

from pipeline.backends.torch.group import Group, join_store
from pipeline.errors import first_line

ACKNOWLEDGE = "acknowledge"  # a call that is answered once those before it are done


class Link(NamedTuple):
    """A follower's end of its pipe to rank 0."""

    receive: Callable[[], Any]
    send: Callable[[Any], None]


class Rank(Protocol):
    """One rank's part of a model. A call is the name of one of its methods, and the arguments."""

    def join(self, store: Any) -> Group:
        """Join the process group, once all ranks have loaded."""


def follow(link: Link) -> None:
    open_rank, port = link.receive()
    rank: Rank = open_rank(link)
    link.send("loaded")
    link.receive()
    rank.join(join_store(port))
    while True:
        method, *arguments = link.receive()
        if method == ACKNOWLEDGE:
            link.send("done")
        else:
            getattr(rank, method)(*arguments)


def portable(error: Exception) -> Exception:
    """What rank 0 needs of an error: its first line, and whether memory ran out."""
    kind = MemoryError if isinstance(error, MemoryError) else RuntimeError
    return kind(first_line(error).rstrip("."))


def _main(pipe: Connection, lifeline: Connection) -> None:
    calls: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def listen() -> None:
        """This runs in a thread, so that the leader's death ends this process even during a collective."""
        with suppress(EOFError, OSError):
            while True:
                calls.put(pipe.recv())
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    try:
        follow(Link(calls.get, pipe.send))
    except Exception as error:  # the leader reports it
        with suppress(OSError):
            lifeline.send(portable(error))
        os._exit(1)


if __name__ == "__main__":
    _main(*(Connection(int(descriptor)) for descriptor in sys.argv[1:]))
