"""What makes two runs the same job, as a pure function of the plan. A result folder is resumed only by its own job."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from pipeline.core import machine
from pipeline.core.options import Options
from pipeline.inputs.reader import Chunk
from pipeline.plan.plan import Plan
from pipeline.plan.tasks import media_of
from pipeline.prompts.media.columns import FOLDER
from pipeline.results.identity import DATASET, MAX_TOKENS, Identity
from pipeline.tables.columns import chunk_cells
from pipeline.tasks.decoding.logit_processors import source_hash

FINGERPRINTED_GROUPS = (
    "dataset",
    "model",
    "prompt",
    "media",
    "sampling",
    "classify",
    "embed",
    "rerank",
    "split",
    "evaluate",
    "output",
)
# Options that are fingerprinted by what they resolve to, or that only decide where and whether a row is answered.
LEFT_OUT = {
    *("dataset.path", "model.path", "model.revision", "model.adapter", "model.trust_remote_code"),
    *("prompt.template", "prompt.file", "prompt.chat_template", "prompt.tools"),
    *("sampling.json_schema", "sampling.json_whitespace", "classify.choices"),
    *("dataset.key", "output.update"),
    *("dataset.limit", "output.path", "output.overwrite", "output.retry_failed", "output.export"),
    *("media.allow_remote", "media.max_pixels", "media.max_size", "media.max_seconds", "media.cache_size"),
}

# The defaults from before a checkpoint could set these options. A task on such a model records the values in use.
FORMER_DEFAULTS = {"prompt.overflow": "error", "embed.pooling": "last", "embed.normalize": False}


def identity_of(plan: Plan) -> Identity:
    """Everything that affects the result table. It hashes the weights, so a dry run does not call it."""
    options = plan.options
    given = non_default_options(options, FINGERPRINTED_GROUPS)
    entries = {key: value for key, value in given.items() if key not in LEFT_OUT} | {
        DATASET: plan.dataset.fingerprint,
        "hardware": plan.backend,
        "hardware.dtype": plan.dtype,
        "cache.dtype": plan.cache_dtype,
        "dag": {name: _without_max_tokens(node) for name, node in options.dag.items()},
        MAX_TOKENS: options.sampling.max_tokens,
    }
    if plan.dataset.key and plan.noise_follows_rows:
        entries["dataset.key"] = plan.dataset.key
    for task in plan.tasks.values():
        config = task.config
        if config.prefix or config.options.sampling != options.sampling:
            entries[f"dag.{config.name}.{MAX_TOKENS}"] = config.options.sampling.max_tokens
        content: dict[str, Any] = {
            "model content": config.checkpoint.fingerprint,
            "prompt.template": task.prompts.source,
            "prompt column": task.prompts.column,
        }
        if config.adapters and config.adapters.default:
            content["model.adapter"] = config.adapters.default.digest
        if config.choices:
            content["classify.choices"] = config.choices
        entries |= config.identity(content)
    for name, target in plan.targets.items():  # a user's code shapes the table as a template does
        if target.__module__.partition(".")[0] != "stages" and (digest := source_hash(target)):
            entries[f"the code of dag.{name}"] = digest
    for stage in plan.stages.values():
        entries |= stage.plan.identity
    return Identity(entries)


def row_file_hashes(plan: Plan) -> NDArray[np.uint64] | None:
    """For each row, a hash of the media and adapters that it names. On a resume, only a failed row's may differ."""
    dataset, tasks = plan.dataset, plan.tasks.values()
    with_media = [(task, task.config.loader) for task in tasks if task.config.loader]
    adapters = [task.config.adapters for task in tasks if task.config.adapters and task.config.adapters.columns]
    if not with_media and not adapters:
        return None
    names = [name for name in dataset.schema.names if any(name in task.prompts.columns for task, _ in with_media)]
    names += [name for chooser in adapters for name in chooser.columns]

    def hash_row(row: dict[str, Any]) -> int:
        digests = [loader.fingerprint(source) for task, loader in with_media for source in media_of(task.config, row)]
        digests += [chooser.digest_of(row) for chooser in adapters]
        return xxhash.xxh3_64_intdigest("".join(digests).encode())

    def rows_of(chunk: Chunk) -> list[dict[str, Any]]:
        folder = {FOLDER: dataset.folder_of(chunk)}
        return [row | folder for row in chunk_cells(chunk.rows, chunk.originals, names)]

    with ThreadPoolExecutor(machine.usable_cores(), "hash") as threads:
        hashes = (value for chunk in dataset.chunks() for value in threads.map(hash_row, rows_of(chunk)))
        return np.fromiter(hashes, np.uint64)


def non_default_options(options: Options, groups: Iterable[str]) -> dict[str, Any]:
    """The options of these groups that are not at their defaults, by their dotted names."""
    defaults = Options()
    return {
        f"{group}.{key}": value
        for group in groups
        for key, value in asdict(getattr(options, group)).items()
        if value != getattr(getattr(defaults, group), key) and (f"{group}.{key}", value) not in FORMER_DEFAULTS.items()
    }


def _without_max_tokens(node: dict[str, Any]) -> dict[str, Any]:
    """A node's config without `sampling.max_tokens`. That is an entry of its own, since a retry may raise it."""
    if not isinstance(node.get("sampling"), dict) or not str(node.get("_target_")).startswith("stages."):
        return node
    sampling = {key: value for key, value in node["sampling"].items() if key != "max_tokens"}
    return {key: value for key, value in (node | {"sampling": sampling}).items() if key != "sampling" or value}
