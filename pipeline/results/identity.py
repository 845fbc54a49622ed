"""A job's identity, which decides whether it may resume a result folder, and names its default folder."""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from pipeline.core.compatibility import FIRST_VERSION
from pipeline.core.options import OutputOptions
from pipeline.errors import PipelineError
from pipeline.results.folder import ResultFolder

OUTPUTS = Path("outputs")
MAX_TOKENS = "sampling.max_tokens"
DATASET = "dataset content"
GOLD_READING = "evaluate.gold_as"
# What may differ in an update. `evaluate.gold_as` is inferred from the rows by default, so it changes with them.
UPDATABLE = frozenset({DATASET, GOLD_READING})


class Identity:
    """Everything that shapes a job's table (`facts`), under the names that a user knows, and its hash.

    An option at its default is left out, so that adding an option changes no job's fingerprint.
    """

    def __init__(self, facts: dict[str, Any]) -> None:
        self.facts: dict[str, Any] = json.loads(json.dumps(facts))
        self.fingerprint = xxhash.xxh3_128_hexdigest(json.dumps(self.facts, sort_keys=True).encode())

    def differences(self, other: "Identity") -> list[str]:
        return [key for key in self.facts | other.facts if self.facts.get(key) != other.facts.get(key)]

    def kept_by_updates(self) -> "Identity":
        return Identity({key: value for key, value in self.facts.items() if key not in UPDATABLE})

    def only_allows_more_tokens(self, other: "Identity") -> bool:
        changed = self.differences(other)
        return bool(changed) and all(
            key.endswith(MAX_TOKENS) and self.facts.get(key, 0) > other.facts.get(key, math.inf) for key in changed
        )


def folder_for(identity: Identity, options: OutputOptions, dataset_name: str) -> str:
    """The job's result folder. A retry with a higher token limit continues in the folder of the highest lower one."""
    if options.path:
        return options.path
    own = OUTPUTS / f"{dataset_name}-{identity.fingerprint[:10]}"
    if not options.retry_failed or own.exists():
        return str(own)
    with_fewer_tokens = (
        (sum(value for key, value in job.identity.facts.items() if key.endswith(MAX_TOKENS)), job.url)
        for job in stored_jobs(None, dataset_name)
        if identity.only_allows_more_tokens(job.identity)
    )
    return max(with_fewer_tokens, default=(0, str(own)))[1]


class StoredJob(NamedTuple):
    """A result folder, and what its job.json says about its job."""

    url: str
    identity: Identity
    behaviour_version: int


def stored_jobs(path: str | None, dataset_name: str) -> Iterator[StoredJob]:
    """The result folders that a job on this dataset might resume. `path` is its `output.path`."""
    for url in [path] if path else sorted(map(str, OUTPUTS.glob(f"{dataset_name}-*"))):
        with suppress(PipelineError, KeyError):  # claiming the folder reports what is wrong with it
            record = ResultFolder(url).read_json("job.json") or {}
            if record.get("gave_up") != "with no answers":
                yield StoredJob(url, Identity(record["identity"]), record.get("behaviour_version", FIRST_VERSION))
