"""Keeps float32 from being rounded to TF32, as cuDNN's convolutions are by default and products are on request."""

import threading
from typing import Any, NamedTuple

import torch


class Switch(NamedTuple):
    owner: Any
    name: str
    on: object
    off: object


def switches() -> list[Switch]:
    """Those of torch 2.9 and later, if it has them: it refuses to read the older ones once a program sets the newer."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    if hasattr(cudnn, "conv"):
        return [Switch(owner, "fp32_precision", "tf32", "ieee") for owner in (matmul, cudnn.conv)]
    return [Switch(owner, "allow_tf32", True, False) for owner in (matmul, cudnn)]


class _WithoutTf32:
    """The switches belong to the process. They are put back when the last thread leaves this context."""

    def __init__(self) -> None:
        self._lock, self._depth = threading.Lock(), 0
        self._switches, self._turned_off = switches(), list[Switch]()

    def __enter__(self) -> None:
        with self._lock:
            if not self._depth:
                self._turned_off = [one for one in self._switches if getattr(one.owner, one.name) == one.on]
                for switch in self._turned_off:
                    setattr(switch.owner, switch.name, switch.off)
            self._depth += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._depth -= 1
            if not self._depth:
                for switch in self._turned_off:
                    setattr(switch.owner, switch.name, switch.on)


without_tf32 = _WithoutTf32()
