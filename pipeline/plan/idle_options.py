"""Options that are harmless but change nothing in this job. They get a note, since a sweep or a preset may set them."""

from pipeline.plan.fingerprint import non_default_options
from pipeline.plan.plan import Plan

OF_SAMPLING = ("sampling.top_k", "sampling.top_p", "sampling.min_p", "sampling.seed")
OF_DECODERS = (
    "cache.enabled",
    "cache.page_size",
    "cache.write_policy",
    "scheduler.share_attention",
    "hardware.cuda_graphs",
)


def notes_on_idle_options(plan: Plan) -> list[str]:
    given = non_default_options(plan.options, ("sampling", "cache", "scheduler", "hardware"))
    configs, notes = [task.config for task in plan.tasks.values()], []
    if _is_greedy(plan):
        reason = "every answer is greedy. To sample, raise sampling.temperature"
        notes += [f"{key} has no effect, since {reason}." for key in OF_SAMPLING if key in given]
    if all(config.checkpoint.architecture.is_bidirectional for config in configs):
        reason = f"{configs[0].checkpoint.name} is an encoder, which keeps no KV cache and decodes nothing"
        notes += [f"{key} has no effect, since {reason}." for key in OF_DECODERS if key in given]
    return notes


def _is_greedy(plan: Plan) -> bool:
    """Whether no row samples. Request lines may, since each can have its own temperature."""
    has_lines = any(task.config.input_kind == "request lines" for task in plan.tasks.values())
    return not (has_lines or plan.noise_follows_rows)
