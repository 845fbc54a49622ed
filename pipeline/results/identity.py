"""What makes a job the same job, and which folder is its own."""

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


class Identity:
    def __init__(self, facts: dict[str, Any]) -> None:
        """`facts` has everything that shapes the table, by the name that a user knows it by.

        One that is at its default is left out, so that an option added later changes no job's fingerprint.
        """
        self.facts: dict[str, Any] = json.loads(json.dumps(facts))
        self.fingerprint = xxhash.xxh3_128_hexdigest(json.dumps(self.facts, sort_keys=True).encode())

    def differences(self, other: "Identity") -> list[str]:
        return [key for key in self.facts | other.facts if self.facts.get(key) != other.facts.get(key)]

    def only_allows_more_tokens(self, other: "Identity") -> bool:
        changed = self.differences(other)
        return bool(changed) and all(
            key.endswith(MAX_TOKENS) and self.facts.get(key, 0) > other.facts.get(key, math.inf) for key in changed
        )


def folder_for(identity: Identity, options: OutputOptions, dataset_name: str) -> str:
    if options.path:
        return options.path
    own = OUTPUTS / f"{dataset_name}-{identity.fingerprint[:10]}"
    if options.retry_failed and not own.exists():
        return str(max(_with_fewer_tokens(identity, dataset_name), default=(0, own))[1])
    return str(own)


class StoredJob(NamedTuple):
    url: str
    identity: Identity
    behaviour_version: int


def candidate_folders(options: OutputOptions, dataset_name: str) -> list[StoredJob]:
    """The folders in which a job on this dataset might go on."""
    if options.overwrite:
        return []
    return list(_stored_jobs([options.path] if options.path else _default_folders(dataset_name)))


def _default_folders(dataset_name: str) -> list[str]:
    return sorted(map(str, OUTPUTS.glob(f"{dataset_name}-*")))


def _stored_jobs(urls: list[str]) -> Iterator[StoredJob]:
    for url in urls:
        with suppress(PipelineError, KeyError):  # claiming the folder reports what is wrong with it
            record = ResultFolder(url).read_json("job.json") or {}
            if record.get("gave_up") != "with no answers":
                yield StoredJob(url, Identity(record["identity"]), record.get("behaviour_version", FIRST_VERSION))


def _with_fewer_tokens(identity: Identity, dataset_name: str) -> Iterator[tuple[int, Path]]:
    for url, other, _ in _stored_jobs(_default_folders(dataset_name)):
        if identity.only_allows_more_tokens(other):
            yield sum(value for key, value in other.facts.items() if key.endswith(MAX_TOKENS)), Path(url)
