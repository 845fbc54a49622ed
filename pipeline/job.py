"""What the stages of one run share."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import cached_property
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from pipeline import machine
from pipeline.engine.assemble import assemble_engine, open_model
from pipeline.engine.engine import Engine
from pipeline.media.loader import MediaLoader
from pipeline.options import Options
from pipeline.prompts.builder import PromptBuilder
from pipeline.prompts.column_names import find_column
from pipeline.prompts.media_columns import FOLDER, MediaColumns
from pipeline.prompts.speech import SpeechPrompts
from pipeline.report.metrics import Metrics
from pipeline.tables.columns import ResultLayout, chunk_cells
from pipeline.tables.dataset import Dataset
from pipeline.tables.identity import MAX_TOKENS, Identity
from pipeline.tables.job_record import JobRecord
from pipeline.tables.reader import Chunk

# Every option of these groups is part of a job's identity, but for those that are covered by content, or that only
# decide where and whether a row is answered.
SHAPING_GROUPS = ("dataset", "model", "prompt", "media", "sampling", "output")
NOT_SHAPING = {
    *("dataset.path", "model.path", "model.revision", "prompt.template", "prompt.file"),
    *("dataset.limit", "output.path", "output.overwrite", "output.retry_failed"),
    *("media.allow_remote", "media.max_pixels", "media.max_size", "media.max_seconds", "media.cache_size"),
}


class Job:
    layout: ResultLayout  # set by the stage that writes

    def __init__(self, options: Options, dataset: Dataset, metrics: Metrics) -> None:
        self.options = options
        self.dataset = dataset
        self.metrics = metrics
        self.checkpoint, self.backend = open_model(options)
        # Hugging Face's folders of media list their files in a table of this name.
        is_listing = bool(self.checkpoint.family) and all(file.name.startswith("metadata.") for file in dataset.files)
        self._media_columns = MediaColumns(options, dataset.schema.names, dataset.folder, dataset.is_media, is_listing)
        self._media_columns.check(self.checkpoint, (file.path for file in dataset.files))
        family = self.checkpoint.family
        has_media = self._media_columns.needs or (
            options.media.enabled and find_column("messages", dataset.schema.names)
        )
        wants_loader = family and (has_media or family.speech)
        self.loader = MediaLoader(options.media, dataset.folder, family.senses) if family and wants_loader else None
        self.prompts = self._open_prompts()
        self._engine: Engine | None = None
        self._loading = threading.Lock()

    def engine(self) -> Engine:
        """Loads the weights on first use."""
        with self._loading:
            if self._engine is None:
                self._engine = assemble_engine(self.checkpoint, self.backend, self.options, self.loader)
                self.record.start()  # only now, so that a refused model costs no earlier result
                self.metrics.model_is_ready(self._engine)
            return self._engine

    def close(self) -> None:
        if self._engine and self._engine.scheduler.embedder:
            self._engine.scheduler.embedder.close()
        self.backend.close()

    @cached_property
    def record(self) -> JobRecord:
        config = asdict(self.options)
        config["hardware"]["dtype"], config["cache"]["dtype"] = self.backend.dtype, self.backend.cache_dtype
        return JobRecord(self.options, config, self._identity(config), self.dataset, self.layout, self._hash_media())

    def _open_prompts(self) -> PromptBuilder | SpeechPrompts:
        family, options = self.checkpoint.family, self.options.prompt
        if family and family.speech and self.loader:
            return SpeechPrompts(options, family, self._media_columns, self.loader)
        media = (self._media_columns, self.loader) if self.loader else None
        columns = self.dataset.schema.names, self.dataset.text_columns
        return PromptBuilder(options, self.checkpoint, *columns, media, answer_tokens=self.options.sampling.max_tokens)

    def _identity(self, config: dict[str, Any]) -> Identity:
        defaults = asdict(Options())
        shaping = {
            f"{group}.{key}": value
            for group in SHAPING_GROUPS
            for key, value in config[group].items()
            if f"{group}.{key}" not in NOT_SHAPING and value != defaults[group][key]
        }
        facts = {
            "dataset content": self.dataset.fingerprint,
            "model content": self.checkpoint.fingerprint,
            "prompt.template": self.prompts.source,
            "prompt column": self.prompts.column,
            "hardware": self.backend.name,
            "hardware.dtype": self.backend.dtype,
            "cache.dtype": self.backend.cache_dtype,
            "dag": config["dag"],
            MAX_TOKENS: self.options.sampling.max_tokens,
        }
        return Identity(facts | shaping)

    def _hash_media(self) -> NDArray[np.uint64] | None:
        """For each row, of the files that it names. So a failed row's file may be mended, and no other's may change."""
        if not (loader := self.loader):
            return None

        def digest(cells: dict[str, Any]) -> int:
            digests = "".join(map(loader.fingerprint, self._media_columns.every_source(cells)))
            return xxhash.xxh3_64_intdigest(digests.encode())

        def rows_of(chunk: Chunk) -> list[dict[str, Any]]:
            folder = {FOLDER: self.dataset.folder_of(chunk)}
            return [cells | folder for cells in chunk_cells(chunk.rows, chunk.originals, self.prompts.columns)]

        with ThreadPoolExecutor(machine.usable_cores(), "hash") as threads:
            hashes = (each for chunk in self.dataset.chunks() for each in threads.map(digest, rows_of(chunk)))
            return np.fromiter(hashes, np.uint64)
