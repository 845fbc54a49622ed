"""Keeps float32 from being rounded to TF32, as cuDNN's convolutions are by default and products are on request."""

import threading
from typing import Any

import torch

_backends: Any = torch.backends
SETTINGS = _backends.cuda.matmul, _backends.cudnn.conv


class _WithoutTf32:
    """The settings belong to the process. They are put back when the last thread leaves this context."""

    def __init__(self) -> None:
        self._lock, self._depth, self._changed = threading.Lock(), 0, list[Any]()

    def __enter__(self) -> None:
        with self._lock:
            if not self._depth:
                self._changed = [setting for setting in SETTINGS if setting.fp32_precision == "tf32"]
                self._set("ieee")
            self._depth += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._depth -= 1
            if not self._depth:
                self._set("tf32")

    def _set(self, precision: str) -> None:
        for setting in self._changed:
            setting.fp32_precision = precision


without_tf32 = _WithoutTf32()
