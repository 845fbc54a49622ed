"""Collectives between the ranks of one machine. They do not use torch's default process group."""

import socket
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed
from torch import Tensor

distributed: Any = torch.distributed  # its classes are compiled, and absent from some builds
LOOPBACK = "127.0.0.1"
TIMEOUT = timedelta(minutes=5)  # for a rank that lives and does not answer


def host_store() -> Any:
    """Start the rendezvous store on a free port. torch would listen on every interface, so we open its socket."""
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    return distributed.TCPStore(
        LOOPBACK, port, is_master=True, timeout=TIMEOUT, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def join_store(port: int) -> Any:
    return distributed.TCPStore(LOOPBACK, port, timeout=TIMEOUT)


class Group:
    def __init__(self, store: Any, rank: int, size: int, on_gpu: bool) -> None:
        if on_gpu:
            settings = distributed.ProcessGroupNCCL.Options()
        else:
            settings = distributed.ProcessGroupGloo._Options()
            settings._devices = [distributed.ProcessGroupGloo.create_device(hostname=LOOPBACK)]
        settings._timeout = TIMEOUT
        group_type = distributed.ProcessGroupNCCL if on_gpu else distributed.ProcessGroupGloo
        self._group = group_type(store, rank, size, settings)
        self._on_gpu = on_gpu

    def sum(self, x: Tensor) -> Tensor:
        """All-reduce, in place. On a GPU only the stream waits."""
        self._group.allreduce([x := x.contiguous()]).wait()
        return x

    def any(self, flags: Tensor) -> Tensor:
        return self.sum(flags.to(torch.int32)) > 0

    def all_to_all(self, x: Tensor, sent: Sequence[int] = (), received: Sequence[int] = ()) -> Tensor:
        """Send each rank its run of rows, and return those that came. Without counts, all the runs are equal."""
        y = x.new_empty(sum(received) if received else len(x), *x.shape[1:])
        self._group.alltoall_base(y, x.contiguous(), list(received), list(sent), distributed.AllToAllOptions()).wait()
        return y

    def abort(self) -> None:
        """Stop a collective, from any thread. gloo notices a dead rank by itself, and NCCL would wait for it."""
        if self._on_gpu:
            self._group.abort()
