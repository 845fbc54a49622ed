"""What the stages of one run share."""

import threading
from dataclasses import asdict
from functools import cached_property
from typing import Any

from pipeline.engine.assemble import assemble_engine, open_model
from pipeline.engine.engine import Engine
from pipeline.options import Options
from pipeline.prompts.builder import PromptBuilder
from pipeline.report.metrics import Metrics
from pipeline.tables.dataset import Dataset
from pipeline.tables.job_record import JobRecord


class Job:
    def __init__(self, options: Options, dataset: Dataset, metrics: Metrics) -> None:
        self.options = options
        self.dataset = dataset
        self.metrics = metrics
        self.checkpoint, self.backend = open_model(options)
        self.prompts = PromptBuilder(options.prompt, self.checkpoint, dataset.schema.names, dataset.text_columns)
        self._engine: Engine | None = None
        self._loading = threading.Lock()

    def engine(self) -> Engine:
        """Loads the weights on first use."""
        with self._loading:
            if self._engine is None:
                self._engine = assemble_engine(self.checkpoint, self.backend, self.options)
                self.record.start()  # only now, so that a refused model costs no earlier result
                self.metrics.model_is_ready(self._engine)
            return self._engine

    @cached_property
    def record(self) -> JobRecord:
        config = asdict(self.options)
        config["hardware"]["dtype"], config["cache"]["dtype"] = self.backend.dtype, self.backend.cache_dtype
        return JobRecord(self.options.output, self.dataset, self._identity(config), config)

    def _identity(self, config: dict[str, Any]) -> dict[str, Any]:
        """Everything that shapes the table, and no setting that only changes the speed."""
        shaping = {
            "dataset": ["limit", "format", "delimiter", "quoted", "encoding"],
            "model": ["precision"],
            "prompt": ["system", "chat", "special_tokens"],
            "sampling": config["sampling"],
            "hardware": ["dtype"],
            "cache": ["dtype"],
            "output": ["format", "keep", "prefix"],
        }
        return {
            "dataset content": self.dataset.fingerprint,
            "model content": self.checkpoint.fingerprint,
            "prompt.template": self.prompts.source,
            "hardware": self.backend.name,
            "dag": config["dag"],
        } | {f"{group}.{key}": config[group][key] for group, keys in shaping.items() for key in keys}
