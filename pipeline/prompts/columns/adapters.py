"""Picks each row's LoRA adapter, from `model.adapter_column` or `model.adapter`."""

import os
import threading
from collections.abc import Sequence
from pathlib import Path

from pipeline.core.options import ModelOptions
from pipeline.errors import Refusal, RowError, suggestion
from pipeline.models.loading.adapter import Adapter
from pipeline.models.loading.checkpoint import Checkpoint
from pipeline.prompts.columns.names import find_column
from pipeline.prompts.media.columns import FOLDER
from pipeline.prompts.tokenized_prompt import Cells
from pipeline.tables.nulls import is_null


class RowAdapters:
    """Opens each adapter once. A cell's relative path starts at its table's folder, or else at `folder`."""

    def __init__(self, options: ModelOptions, checkpoint: Checkpoint, columns: Sequence[str], folder: str) -> None:
        architecture = checkpoint.architecture
        if not architecture.takes_adapters:
            raise Refusal(f"Adapters cannot be applied to {checkpoint.name}. Merge one into it with PEFT.")
        self._architecture, self._folder = architecture, folder
        self._opened: dict[Path, Adapter | str] = {}  # a string says why the adapter cannot be used
        self._opening = threading.Lock()
        self.columns = []
        if name := options.adapter_column:
            if not (column := find_column(name, columns)):
                raise Refusal(f"model.adapter_column={name} is not an input column.{suggestion(name, columns)}")
            self.columns = [column]
        try:
            self.default = self.open(options.adapter) if options.adapter else None
        except RowError as error:
            raise Refusal(f"model.adapter: {error}.") from None

    def of(self, cells: Cells) -> Adapter | None:
        """The row's adapter, or the job's if its cell is empty. Raises `RowError`."""
        cell = cells.get(self.columns[0]) if self.columns else None
        if is_null(cell) or not str(cell).strip():
            return self.default
        return self.open(str(cell).strip(), cells.get(FOLDER) or self._folder)

    def digest_of(self, cells: Cells) -> str:
        try:
            return adapter.digest if (adapter := self.of(cells)) else ""
        except RowError:
            return "unusable"

    def open(self, path: str, start: str = "") -> Adapter:
        folder = Path(start, os.path.expanduser(path)).absolute()  # noqa: PTH111 - pathlib raises for an unknown user
        with self._opening:
            if folder not in self._opened:
                try:
                    self._opened[folder] = Adapter.open(folder, self._architecture)
                except RowError as error:
                    self._opened[folder] = str(error)
        if isinstance(adapter := self._opened[folder], str):
            raise RowError(adapter)
        return adapter
