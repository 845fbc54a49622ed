"""Refuses options and media that no task of the planned DAG would use, so that none is silently ignored."""

from pipeline.errors import Refusal
from pipeline.plan.fingerprint import non_default_options
from pipeline.plan.plan import Plan
from pipeline.prompts.media_columns import MediaColumns

TASK_GROUPS = ("prompt", "media", "sampling", "classify", "embed", "speculation")  # that a task may have no use for


def check_all_is_used(plan: Plan) -> None:
    options, dataset, configs = plan.options, plan.dataset, [task.config for task in plan.tasks.values()]
    if not any(config.options.media.enabled for config in configs):
        media = MediaColumns(options, dataset.schema.names, dataset.folder, dataset.is_media)
        media.check(configs[0].checkpoint, (file.path for file in dataset.files))
    for key in ("adapter", "adapter_column"):
        value = getattr(options.model, key)
        if value and all(getattr(config.options.model, key) != value for config in configs):
            raise Refusal(f"model.{key} is set, and no step of this DAG uses it. Leave it out.")
    if unread := _unread_options(plan):
        key = unread[0]
        raise Refusal(f"{key} is set, and no step of this DAG reads it. Leave it out, or undo a preset with ~{key}.")


def _unread_options(plan: Plan) -> list[str]:
    """The job's options that no task reads, and then each node's own that its task does not read."""
    of_job = non_default_options(plan.options, TASK_GROUPS)
    read, unread_of_nodes = set(), []
    for name, task in plan.tasks.items():
        for key, value in non_default_options(task.config.options, TASK_GROUPS).items():
            is_inherited = of_job.get(key) == value
            if is_inherited and task.reads(key):
                read.add(key)
            elif not is_inherited and not task.reads(key):
                unread_of_nodes.append(f"dag.{name}.{key}")
    return [key for key in of_job if key not in read] + unread_of_nodes
