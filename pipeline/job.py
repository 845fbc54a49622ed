"""What the stages of one run share."""

import threading
from dataclasses import asdict
from functools import cached_property
from typing import Any

import xxhash

from pipeline.engine.assemble import assemble_engine, open_model
from pipeline.engine.engine import Engine
from pipeline.media.loader import MediaLoader
from pipeline.options import Options
from pipeline.prompts.builder import PromptBuilder
from pipeline.prompts.media_columns import MediaColumns
from pipeline.prompts.speech import SpeechPrompts
from pipeline.report.metrics import Metrics
from pipeline.tables.columns import chunk_cells
from pipeline.tables.dataset import Dataset
from pipeline.tables.job_record import JobRecord


class Job:
    def __init__(self, options: Options, dataset: Dataset, metrics: Metrics) -> None:
        self.options = options
        self.dataset = dataset
        self.metrics = metrics
        self.checkpoint, self.backend = open_model(options)
        self._media_columns = MediaColumns(options, dataset.schema.names, dataset.folder, dataset.is_media)
        self._media_columns.check(self.checkpoint, (file.path for file in dataset.files))
        family = self.checkpoint.family
        has_media = self._media_columns.needs or (options.media.enabled and "messages" in dataset.schema.names)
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
        return JobRecord(self.options.output, self.dataset, self._identity(config), config)

    def _open_prompts(self) -> PromptBuilder | SpeechPrompts:
        family, options = self.checkpoint.family, self.options.prompt
        if family and family.speech and self.loader:
            return SpeechPrompts(options, family, self._media_columns, self.loader)
        media = (self._media_columns, self.loader) if self.loader else None
        return PromptBuilder(options, self.checkpoint, self.dataset.schema.names, self.dataset.text_columns, media)

    def _identity(self, config: dict[str, Any]) -> dict[str, Any]:
        """Everything that shapes the table, and no setting that only changes the speed."""
        shaping = {
            "dataset": ["limit", "format", "delimiter", "quoted", "encoding", "media"],
            "model": ["precision"],
            "prompt": ["system", "chat", "special_tokens"],
            "media": [key for key in config["media"] if key != "cache_size"],
            "sampling": config["sampling"],
            "hardware": ["dtype"],
            "cache": ["dtype"],
            "output": ["format", "keep", "prefix"],
        }
        return {
            "dataset content": self.dataset.fingerprint,
            "media content": self._hash_media(),
            "model content": self.checkpoint.fingerprint,
            "prompt.template": self.prompts.source,
            "hardware": self.backend.name,
            "dag": config["dag"],
        } | {f"{group}.{key}": config[group][key] for group, keys in shaping.items() for key in keys}

    def _hash_media(self) -> str | None:
        """Of the files that cells name. A folder's own files are in the dataset's hash."""
        if not self.loader or self.dataset.is_media:
            return None
        digest = xxhash.xxh3_128()
        for chunk in self.dataset.chunks():
            for cells in chunk_cells(chunk.rows, chunk.originals, self.prompts.columns):
                for source in self._media_columns.every_source(cells):
                    digest.update(self.loader.fingerprint(source).encode())
        return digest.hexdigest()
