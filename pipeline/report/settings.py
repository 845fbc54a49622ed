"""Reads from job.json what a job asked the model, and which settings differ between jobs."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from pipeline.core.options import Options
from pipeline.inputs.in_memory import STAGING

# Where and how the table is stored says nothing of the answers or the speed.
IGNORED = ("output.", "dry_run")
# A hash tells apart two files that had the same path.
CONTENTS = {"dataset content": "dataset.path", "model content": "model.path"}

Prompt = tuple[tuple[str, str], ...]  # the heading and the text of each part


def prompt_of(record: dict[str, Any]) -> Prompt:
    """The prompt of each model step. A template is as it was when it ran."""
    config, facts = record["config"], record["identity"]
    parts = []
    for step in (key.removeprefix("prompt.template") for key in facts if key.startswith("prompt.template")):
        node = config["dag"].get(step.removeprefix(" of "), {})
        own = (node.get("prompt") or {}) if step else config["prompt"]
        column = facts.get(f"prompt column{step}")
        texts = {
            "System prompt": own.get("system"),
            "Template": facts[f"prompt.template{step}"],
            "Prompt": f"(each row's {column})" if column and not facts[f"prompt.template{step}"] else None,
            "Prefill": own.get("prefill"),
            "Choices": ", ".join(facts.get(f"classify.choices{step}", ())),
        }
        parts += [(heading + step, str(text)) for heading, text in texts.items() if text]
    return tuple(parts)


def differences(records: Sequence[dict[str, Any]]) -> dict[str, list[str | None]]:
    """The settings that are not the same in all the jobs. A job that has no record has no values."""
    defaults = _dotted(asdict(Options()) | {"dag": None})  # for the options that an earlier release lacked
    jobs = [defaults | _settings(record) if record else {} for record in records]
    keys = dict.fromkeys(key for job in jobs for key in job if not key.startswith(IGNORED))
    differing = [key for key in keys if len({job.get(key) for job in jobs if job}) > 1]
    if "dag" in differing:  # a graph's own nodes then say little more
        differing = [key for key in differing if not key.startswith("dag.")]
    return {key: [job.get(key) for job in jobs] for key in differing if CONTENTS.get(key) not in differing}


def _settings(record: dict[str, Any]) -> dict[str, str | None]:
    config, facts = record["config"], record["identity"]
    settings = _dotted(config) | {"dag": ", ".join(config["dag"])} | {key: facts.get(key, "")[:8] for key in CONTENTS}
    if (settings["dataset.path"] or "").startswith(STAGING):  # each call stages its data under a new name
        settings["dataset.path"] = "(in memory)"
    return settings


def _dotted(config: dict[str, Any], start: str = "") -> dict[str, str | None]:
    flat: dict[str, str | None] = {}
    for key, value in config.items():
        if isinstance(value, dict):
            flat |= _dotted(value, f"{start}{key}.")
        else:
            flat[start + key] = value if isinstance(value, str | None) else json.dumps(value, ensure_ascii=False)
    return flat
