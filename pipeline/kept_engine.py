"""An engine that outlives its jobs."""

import os
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Self

import safetensors.torch
import torch

from pipeline.config.compose import load_options
from pipeline.errors import Refusal, suggestion
from pipeline.from_python import Folder, importable, listed, run_quietly
from pipeline.model_host import ModelHost
from pipeline.models.checkpoint import Checkpoint
from pipeline.models.weights import FLOAT_TYPES, Weights
from pipeline.runner import Result

HEAD = "lm_head.weight"


class KeptEngine:
    def __init__(self, overrides: Iterable[str], config_dir: Folder) -> None:
        self._arguments, self._config_dir = listed(overrides), config_dir
        with importable(config_dir) as folder:
            self._host = ModelHost(load_options(self._arguments, folder), is_kept=True)
        self._scratch, self._numbers = tempfile.TemporaryDirectory(prefix="prefold-weights-"), count()
        self._lock, self._is_closed = threading.Lock(), False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run(self, dataset: object = None, overrides: Iterable[str] = ()) -> Result:
        """As `pipeline.run`. `overrides` come after the engine's own."""
        with self._alone():
            arguments = [*self._arguments, *listed(overrides)]
            return run_quietly(dataset, arguments, self._config_dir, time.perf_counter(), self._host)

    def replace_weights(self, source: str | os.PathLike[str] | Mapping[str, torch.Tensor]) -> None:
        """From a checkpoint of the same architecture, or from some or all of the tensors, named as they are on disk.

        Nothing computed with the old weights is used again. A refusal leaves them in place.
        """
        with self._alone():
            files = self._with_tensors(source) if isinstance(source, Mapping) else self._of_checkpoint(source)
            self._host.unload()  # first, so that the two are never in memory together
            self._host.checkpoint.use_weights(files)
            for stale in set(Path(self._scratch.name).iterdir()) - set(files):
                stale.unlink()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._host.close()
            self._scratch.cleanup()

    @contextmanager
    def _alone(self) -> Iterator[None]:
        with self._lock:
            if self._is_closed:
                raise Refusal("This engine is closed.")
            yield

    def _of_checkpoint(self, path: str | os.PathLike[str]) -> list[Path]:
        options, ours = self._host.options, self._host.checkpoint
        other = Checkpoint(replace(options.model, path=os.fspath(path), revision=None), options.media)
        if other.architecture != ours.architecture or other.weights.shapes != ours.weights.shapes:
            raise Refusal(f"{other.name} does not have the architecture and the tensors of {ours.name}.")
        return other.weights.files

    def _with_tensors(self, given: Mapping[str, torch.Tensor]) -> list[Path]:
        weights = self._host.checkpoint.weights
        # A state dict repeats a tied head, which a checkpoint leaves out.
        tensors = dict(given)
        if HEAD not in weights.shapes and any(
            _are_same(each, given.get(HEAD)) for name, each in given.items() if name != HEAD
        ):
            del tensors[HEAD]
        for name, tensor in tensors.items():
            if name not in weights.shapes:
                raise Refusal(f"The checkpoint has no weight {name}.{suggestion(str(name), weights.shapes)}")
            is_float = isinstance(tensor, torch.Tensor) and tensor.dtype in FLOAT_TYPES
            if not is_float or tensor.shape != weights.shapes[name]:
                raise Refusal(f"{name} must be a float32, float16 or bfloat16 tensor of shape {weights.shapes[name]}.")
        # Copies, since the caller may go on training them, and a file is what the engine loads and hashes.
        file = Path(self._scratch.name, f"{next(self._numbers)}.safetensors")
        copies = {name: each.detach().to("cpu", copy=True).contiguous() for name, each in tensors.items()}
        safetensors.torch.save_file(copies, file)
        return [*(each for each in weights.files if Weights([each], {}).shapes.keys() - tensors.keys()), file]


def _are_same(first: object, second: object) -> bool:
    return isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor) and torch.equal(first, second)
