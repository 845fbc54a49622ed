"""Upper bounds on the steps that a model will run, known from the plan before any prompt is tokenised."""

from collections.abc import Hashable

from pipeline.engine.params import NO_LIMIT
from pipeline.engine.profile_run import ANY_JOB, JobSize
from pipeline.plan.plan import Plan, Upstream
from pipeline.tasks.task import Task


def job_size(plan: Plan, model_key: Hashable) -> JobSize:
    """The bounds for all of one model's tasks together. They hold whatever the dataset's cells are."""
    tasks = ((stage, stage.plan.task) for stage in plan.stages.values())
    sizes = [_size(task, stage.upstream, plan) for stage, task in tasks if task and task.config.model_key == model_key]
    if not sizes:
        return ANY_JOB
    requests, lengths, decodes = zip(*sizes, strict=True)
    return JobSize(min(max(sum(requests), 1), NO_LIMIT), max(lengths), any(decodes))


def _size(task: Task, upstream: Upstream, plan: Plan) -> JobSize:
    config, spec = task.config, task.spec
    # A request line or a recording may be many requests, and a long text many pieces.
    if config.input_kind != "rows" or any(earlier.plan.split for earlier in upstream.stages()):
        return JobSize(decodes=config.input_kind != "rows" or spec.answer_tokens > 1)
    requests = plan.dataset.rows * upstream.samples * spec.requests if spec.requests else NO_LIMIT
    length = config.text.max_length + spec.answer_tokens if config.text else NO_LIMIT
    return JobSize(requests, length, spec.answer_tokens > 1)
