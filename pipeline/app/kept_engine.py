"""What `pipeline.open_engine` returns: a model that stays loaded, with its KV cache, from one job to the next."""

import os
import shutil
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import safetensors.torch
import torch

from pipeline.app.keywords import Keywords, parsed_overrides, read_call
from pipeline.app.last_model import LAST_MODEL
from pipeline.app.python_api import Folder, importable, run_call
from pipeline.app.result import Result
from pipeline.config.compose import load_options
from pipeline.errors import Refusal, suggestion
from pipeline.models.loading.checkpoint import Checkpoint
from pipeline.models.loading.safetensors_files import SafetensorsFiles
from pipeline.models.loading.sources import FLOAT_TYPES
from pipeline.models.loading.transformers_folder import TransformersFolder
from pipeline.plan.model_pool import PooledModel

HEAD = "lm_head.weight"
# Keys of a config that saving and training change, and that say nothing of the architecture.
SAVING_KEYS = {"_name_or_path", "architectures", "dtype", "transformers_version"}
TRAINING_KEY_ENDINGS = ("use_cache", "output_router_logits", "_token_id", "dropout", "_pdrop")


class KeptEngine(AbstractContextManager["KeptEngine"]):
    def __init__(self, overrides: Iterable[str], config_dir: Folder) -> None:
        self._arguments, self._config_dir = parsed_overrides(overrides), config_dir
        with importable(config_dir) as folder:
            self._model = PooledModel(load_options(self._arguments, folder), is_kept=True)
        self._scratch = tempfile.TemporaryDirectory(prefix="prefold-weights-")
        self._lock, self._is_closed = threading.Lock(), False

    def __exit__(self, *_: object) -> None:
        self.close()

    def run(
        self,
        dataset: object = None,
        overrides: Iterable[str] = (),
        *,
        options: Mapping[str, Any] | None = None,
        progress: bool | None = None,
        **keywords: Unpack[Keywords],
    ) -> Result:
        """Run a job, as `pipeline.run` does and with its keywords. They and `overrides` replace the engine's own."""
        with self._locked():
            started_at = time.perf_counter()
            call = read_call(dataset, overrides, keywords, options, progress, self._arguments)
            LAST_MODEL.free_gpu()
            return run_call(call, self._config_dir, started_at, lambda _: nullcontext(self._model))

    def replace_weights(self, source: torch.nn.Module | str | os.PathLike[str] | Mapping[str, torch.Tensor]) -> None:
        """Take new weights from a transformers model, a checkpoint, or some or all tensors by their names on disk.

        They are copied. Nothing computed with the old weights is used again, and a refusal leaves those in place.
        """
        with self._locked():
            folder = Path(tempfile.mkdtemp(dir=self._scratch.name))
            try:
                files = self._copy_weights(source, folder)
                self._model.unload()  # first, so that the two are never in memory together
                self._model.checkpoint.use_weights(files)
            finally:
                in_use = {file.parent for file in self._model.checkpoint.weights.files}
                for stale in set(Path(self._scratch.name).iterdir()) - in_use:
                    shutil.rmtree(stale)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._model.close()
            self._scratch.cleanup()

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with self._lock:
            if self._is_closed:
                raise Refusal("This engine is closed.")
            yield

    def _copy_weights(self, source: Any, folder: Path) -> list[Path]:
        """Check the new weights and save them in `folder`. Returns the files that the model should now load."""
        options, ours = self._model.options, self._model.checkpoint
        if not isinstance(source, str | os.PathLike) and not isinstance(ours.files, TransformersFolder):
            raise Refusal(f"The weights of {ours.name} can be replaced only by those of another GGUF file.")
        if isinstance(source, Mapping):
            return self._save_tensors(source, folder / "model.safetensors")
        if isinstance(source, str | os.PathLike):
            other = Checkpoint(replace(options.model, path=os.fspath(source), revision=None), options.media)
            if not _can_read(ours, other):
                raise Refusal(f"{other.name} is stored in another format than {ours.name}. Open an engine for it.")
            config, files = other.config, [Path(shutil.copy(file, folder)) for file in other.weights.files]
            other.weights.check_unchanged()
        elif hasattr(source, "save_pretrained") and not hasattr(source, "peft_config"):
            source.save_pretrained(folder)  # which gives fused and renamed tensors their names on disk
            config, files = source.config, sorted(folder.glob("*.safetensors"))
        else:
            raise Refusal("Give a model of transformers, with any adapter merged; a checkpoint; or a dict of tensors.")
        mine, theirs = ours.config.to_dict(), config.to_dict()
        if changed := _differences(mine, theirs):
            raise Refusal(f"The new weights are of another architecture than {ours.name}: {changed[0]} differs.")
        shapes = {name: stored.shape for name, stored in ours.files.source(files).open().items()}
        if wrong := [name for name, shape in ours.weights.shapes.items() if shapes.get(name, shape) != shape]:
            raise Refusal(f"{wrong[0]} must have the shape {ours.weights.shapes[wrong[0]]}.")
        return files

    def _save_tensors(self, given: Mapping[str, torch.Tensor], file: Path) -> list[Path]:
        weights = self._model.checkpoint.weights
        plain = {stored.name: stored.shape for stored in weights.tensors.values() if not stored.is_quantised}
        # A state dict repeats a tied head, which a checkpoint leaves out.
        tensors, head = dict(given), None if HEAD in weights.shapes else given.get(HEAD)
        others = (tensor for name, tensor in given.items() if name != HEAD and isinstance(tensor, torch.Tensor))
        if isinstance(head, torch.Tensor) and any(torch.equal(tensor, head) for tensor in others):
            del tensors[HEAD]
        for name, tensor in tensors.items():
            if name not in weights.shapes:
                advice = "If a loaded model calls it that, give the model itself."
                raise Refusal(f"The checkpoint has no weight {name}.{suggestion(str(name), weights.shapes)} {advice}")
            if name not in plain:
                raise Refusal(f"{name} is quantised, so only another checkpoint can replace it.")
            is_float = isinstance(tensor, torch.Tensor) and tensor.dtype in FLOAT_TYPES
            if not is_float or tensor.shape != weights.shapes[name]:
                raise Refusal(f"{name} must be a float32, float16 or bfloat16 tensor of shape {weights.shapes[name]}.")
        copies = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
        safetensors.torch.save_file(copies, file)
        if not weights.shapes.keys() - tensors.keys():
            return [file]
        weights.check_unchanged()
        if plain.items() - _shapes_on_disk(weights.files).items():
            raise Refusal("The checkpoint is in MLX's layout, so give all of its tensors or a checkpoint.")
        return [*(old for old in weights.files if _shapes_on_disk([old]).keys() - tensors.keys()), file]


def _can_read(ours: Checkpoint, other: Checkpoint) -> bool:
    if isinstance(ours.files, TransformersFolder) and isinstance(other.files, TransformersFolder):
        return ours.files.reads_as(other.files)
    return type(other.files) is type(ours.files) and other.is_quantised <= ours.is_quantised


def _shapes_on_disk(files: list[Path]) -> dict[str, tuple[int, ...]]:
    return {name: stored.shape for name, stored in SafetensorsFiles(files).as_stored().items()}


def _differences(mine: dict[str, Any], theirs: dict[str, Any]) -> list[str]:
    found = []
    for key in sorted((mine.keys() & theirs.keys()) - SAVING_KEYS, key=str):
        if isinstance(mine[key], dict) and isinstance(theirs[key], dict):
            found += _differences(mine[key], theirs[key])
        elif mine[key] != theirs[key] and not str(key).endswith(TRAINING_KEY_ENDINGS):
            found.append(key)
    return found
