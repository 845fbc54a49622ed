"""The options of one task in the DAG: the job's options, overridden by those of the task's node."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from pipeline.config.validate import validate
from pipeline.core.options import Options
from pipeline.errors import Refusal

GROUPS = ("model", "prompt", "media", "sampling", "classify", "embed")
# The prompt options that set the chat format and not the question, so a task with its own prompt inherits them.
CHAT_CONTROLS = ("thinking", "chat_template", "chat_template_kwargs")


def task_options(job: Options, node: str, groups: Mapping[str, Any]) -> Options:
    values = asdict(replace(job, dag={}))  # copying the DAG for each task would take quadratic time
    for name, group in groups.items():
        if not isinstance(group, dict):
            raise Refusal(f"dag.{node}.{name} must be a group of options, as in {{{name}: {{key: value}}}}.")
    if "prompt" in groups:  # another question, for which the job's stops, schema and samples were not meant
        kept = ("thinking",) if "path" in groups.get("model", {}) else CHAT_CONTROLS
        is_chat = groups["prompt"].get("chat", True)
        prompt = {key: values["prompt"][key] for key in kept} if is_chat else {}
        values |= {"prompt": prompt, "sampling": {"seed": job.sampling.seed}}
    if "path" in groups.get("model", {}):
        values |= {"model": {"precision": job.model.precision}, "media": {"enabled": job.media.enabled}}
    try:
        return validate(values | {name: values[name] | group for name, group in groups.items()})
    except Refusal as refusal:
        raise Refusal(f"In dag.{node}: {refusal}") from None
