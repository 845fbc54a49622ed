"""A head that is published apart from its model, in a folder or on the hub. It has a config and no tokenizer."""

import json
import os
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub.utils.tqdm import disable_progress_bars

from pipeline.errors import Refusal, first_line
from pipeline.models.loading import hub
from pipeline.models.loading.gguf.names import files_in
from pipeline.models.loading.safetensors_files import SafetensorsFiles, whole_models
from pipeline.models.loading.weights import Weights

PICKLES = (".bin", ".pt", ".pth")


class HeadFolder:
    def __init__(self, name: str, option: str, renames: Mapping[str, str]) -> None:
        self._name, self._option, self._renames = name, option, renames
        self._folder = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's raises for an unknown user)
        self._on_hub = not os.path.isdir(self._folder)  # noqa: PTH112 (Path's raises for a name that is too long)
        if self._on_hub:
            with disable_progress_bars():
                self._folder = hub.download(name, ["config.json"], None, option)
        try:
            self.config: dict[str, Any] = dict(json.loads((self._folder / "config.json").read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise Refusal(f"Cannot read the config.json of {option}={name}: {first_line(error)}") from None
        present = (hub.listed_files(name, self._folder) if self._on_hub else []) or files_in(self._folder)
        self._files = self._weight_files(present)

    @cached_property
    def weights(self) -> Weights:
        """The head's weights, which are downloaded if they are on the hub."""
        files = [self._folder / name for name in self._files]
        if self._on_hub and not all(map(Path.is_file, files)):
            hub.download(self._name, self._files, self._folder.name, self._option)
        return Weights(SafetensorsFiles(files), self._renames)

    def _weight_files(self, present: list[str]) -> list[str]:
        if files := whole_models(present).get("model"):
            return files
        subject = f"{self._option}={self._name} has no model.safetensors"
        if pickle := next((name for name in sorted(present) if name.endswith(PICKLES)), None):
            raise Refusal(
                f"{subject}, and {pickle} is not read, since a pickle can run code. If you trust it, convert it with "
                f"safetensors.torch.save_file(torch.load('{pickle}', 'cpu', weights_only=True), 'model.safetensors'), "
                "and give a folder with that file and config.json."
            )
        raise Refusal(f"{subject}.")
