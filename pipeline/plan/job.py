"""What the stages of one run share."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from pipeline.backends.protocol import Backend
from pipeline.core import machine
from pipeline.core.options import Options
from pipeline.errors import Refusal
from pipeline.inputs.dataset import Dataset
from pipeline.inputs.reader import Chunk
from pipeline.plan.model_host import ModelHost, model_key
from pipeline.plan.task import Task
from pipeline.prompts.media_columns import FOLDER, MediaColumns
from pipeline.prompts.thinking_notes import surprises
from pipeline.report.metrics import Metrics
from pipeline.results.identity import MAX_TOKENS, Identity
from pipeline.results.job_record import JobRecord
from pipeline.tables.columns import ResultLayout, chunk_cells

# Every option of these groups is part of a job's identity, but for those that are covered by content, or that only
# decide where and whether a row is answered.
SHAPING_GROUPS = ("dataset", "model", "prompt", "media", "sampling", "classify", "embed", "evaluate", "output")
NOT_SHAPING = {
    *(
        "dataset.path",
        "model.path",
        "model.revision",
        "model.adapter",
        "model.trust_remote_code",
        "prompt.template",
        "prompt.file",
        "prompt.chat_template",
        "prompt.tools",
    ),
    *("sampling.json_schema", "sampling.json_whitespace", "classify.choices"),
    *("dataset.limit", "output.path", "output.overwrite", "output.retry_failed"),
    *("media.allow_remote", "media.max_pixels", "media.max_size", "media.max_seconds", "media.cache_size"),
}
# The groups that a step may have no use for.
STEP_GROUPS = ("prompt", "media", "sampling", "classify", "embed", "speculation")


class Job:
    layout: ResultLayout  # set by the stage that writes

    def __init__(self, options: Options, dataset: Dataset, metrics: Metrics, kept: ModelHost | None = None) -> None:
        prefix = dataset.prefix if options.output.prefix is None else options.output.prefix or None
        self.options = replace(options, output=replace(options.output, prefix=prefix))
        if options.media.enabled:
            self.options = replace(self.options, dataset=dataset.with_media_columns(options.dataset))
        self.dataset = dataset
        self.metrics = metrics
        self.steps: list[Task] = []
        self.facts: dict[str, Any] = {}  # what stages know to shape the table, beyond the options
        self.notes: list[str] = []  # what planning has to tell the user
        self.warnings: list[str] = []  # the same, where the result is probably wrong
        self.answer: str | None = None  # the column to show when the job ends
        self.lines: Callable[[], Iterable[bytes]] | None = None  # of `data.jsonl`, from the finished table
        self._hosts: dict[object, ModelHost] = {}
        self._kept = kept

    @property
    def backends(self) -> list[Backend]:
        return [host.backend for host in self._hosts.values()]

    def host(self, options: Options) -> ModelHost:
        key, kept = model_key(options), self._kept
        if key not in self._hosts:
            if kept and key[0].path == model_key(kept.options)[0].path:
                kept.check_serves(options)
                self._hosts[key] = kept.begin(options)
            else:
                self._hosts[key] = ModelHost(options)
        return self._hosts[key]

    def check_steps(self) -> None:
        """Once the DAG is planned. An option that no step will read is refused."""
        if not self.steps:
            raise Refusal("The DAG has no model step.")
        for step in reversed(self.steps):
            step.open_prompts()
            self.notes += surprises(step.chat)
        if not any(step.options.media.enabled for step in self.steps):  # so media would be lost on all of them
            dataset = self.dataset
            media = MediaColumns(self.options, dataset.schema.names, dataset.folder, dataset.is_media)
            media.check(self.steps[0].checkpoint, (file.path for file in dataset.files))
        model = self.options.model
        for key in ("adapter", "adapter_column"):
            if getattr(model, key) and all(
                getattr(step.options.model, key) != getattr(model, key) for step in self.steps
            ):
                raise Refusal(f"model.{key} is set, and no step of this DAG uses it. Leave it out.")
        unread = dict(given := _step_settings(self.options))
        for step in self.steps:
            for key, value in _step_settings(step.options).items():
                is_the_jobs = given.get(key) == value
                if step.reads(key) and is_the_jobs:
                    unread.pop(key, None)
                elif not (step.reads(key) or is_the_jobs):
                    unread[f"dag.{step.name}.{key}"] = value
        for key in unread:
            raise Refusal(
                f"{key} is set, and no step of this DAG reads it. Leave it out, or undo a preset with ~{key}."
            )

    def load_models(self) -> None:
        if self.metrics.ready_at is None:
            engines = []
            for host in self._hosts.values():
                steps = [step for step in self.steps if step.host is host]
                decodes = any(step.reads("speculation") for step in steps)
                engines.append(host.load([step.options for step in steps], len(self._hosts), decodes))
            self.begin()
            self.metrics.models_are_ready(engines, self.backends)

    def begin(self) -> None:
        """Only once the models are loaded, so that a refused one costs no earlier result."""
        self.record.start()

    def close(self) -> None:
        for host in reversed(self._hosts.values()):
            host.end()

    @cached_property
    def record(self) -> JobRecord:
        config, backend = asdict(self.options), self.backends[0]
        config["hardware"]["dtype"], config["cache"]["dtype"] = backend.dtype, backend.cache_dtype
        return JobRecord(self.options, config, self.identity, self.dataset, self.layout, self._hash_files())

    @cached_property
    def identity(self) -> Identity:
        config, backend = asdict(self.options), self.backends[0]
        facts = {key: value for key, value in _changed(config, SHAPING_GROUPS).items() if key not in NOT_SHAPING}
        facts |= {
            "dataset content": self.dataset.fingerprint,
            "hardware": backend.name,
            "hardware.dtype": backend.dtype,
            "cache.dtype": backend.cache_dtype,
            "dag": {name: _less_max_tokens(node) for name, node in config["dag"].items()},
            MAX_TOKENS: self.options.sampling.max_tokens,
        }
        for step in self.steps:
            content = {"model content": step.checkpoint.fingerprint, "prompt.template": step.prompts.source}
            content |= {"prompt column": step.prompts.column}
            content |= {"model.adapter": step.adapters.usual.digest} if step.adapters and step.adapters.usual else {}
            if step.prefix or step.options.sampling != self.options.sampling:
                facts[f"dag.{step.name}.{MAX_TOKENS}"] = step.options.sampling.max_tokens
            facts |= step.facts(content) | step.facts({"classify.choices": step.choices} if step.choices else {})
        return Identity(facts | self.facts)

    def _hash_files(self) -> NDArray[np.uint64] | None:
        """For each row, of the files that it names. So a failed row's file may be mended, and no other's may change."""
        loaders = [(step, step.loader) for step in self.steps if step.loader]
        adapters = [step.adapters for step in self.steps if step.adapters and step.adapters.columns]
        if not loaders and not adapters:
            return None
        names = [name for name in self.dataset.schema.names if any(name in step.prompts.columns for step, _ in loaders)]
        names += [name for each in adapters for name in each.columns]

        def digest(cells: dict[str, Any]) -> int:
            each = (map(loader.fingerprint, step.media_sources(cells)) for step, loader in loaders)
            digests = *map("".join, each), *(each.digest_of(cells) for each in adapters)
            return xxhash.xxh3_64_intdigest("".join(digests).encode())

        def rows_of(chunk: Chunk) -> list[dict[str, Any]]:
            folder = {FOLDER: self.dataset.folder_of(chunk)}
            return [cells | folder for cells in chunk_cells(chunk.rows, chunk.originals, names)]

        with ThreadPoolExecutor(machine.usable_cores(), "hash") as threads:
            hashes = (each for chunk in self.dataset.chunks() for each in threads.map(digest, rows_of(chunk)))
            return np.fromiter(hashes, np.uint64)


def _less_max_tokens(node: dict[str, Any]) -> dict[str, Any]:
    """Each step's is a fact of its own, since a retry may raise it."""
    if not isinstance(node.get("sampling"), dict) or not str(node.get("_target_")).startswith("stages."):
        return node
    sampling = {key: value for key, value in node["sampling"].items() if key != "max_tokens"}
    return {key: value for key, value in (node | {"sampling": sampling}).items() if key != "sampling" or value}


def _step_settings(options: Options) -> dict[str, Any]:
    return _changed(asdict(options), STEP_GROUPS)


def _changed(config: dict[str, Any], groups: Iterable[str]) -> dict[str, Any]:
    """The options of these groups that are not at their defaults."""
    defaults = asdict(Options())
    return {
        f"{group}.{key}": value
        for group in groups
        for key, value in config[group].items()
        if value != defaults[group][key]
    }
