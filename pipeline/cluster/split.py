"""Which stages of a DAG run on the workers."""

from collections.abc import Sequence
from typing import NamedTuple

from pipeline.dag.stage import Stage
from pipeline.errors import Refusal


class Split(NamedTuple):
    """Every row leaves the driver from the last of `head`, and comes back to the first of `tail`."""

    head: list[Stage]
    middle: list[Stage]
    tail: list[Stage]


def split(stages: Sequence[Stage]) -> Split:
    """The middle is as short as it can be, so that a stage outside it sees all the rows, as on one machine."""
    models = {stage for stage in stages if stage.runs_model}
    if not models:
        raise Refusal("No stage of this DAG runs a model, so executor=ray would have no work. Leave it out.")
    cuts = [index for index in range(len(stages)) if _is_cut(stages, index)]
    first = max(index for index in cuts if models.isdisjoint(stages[: index + 1]))
    last = min(index for index in cuts if models.isdisjoint(stages[index:]))
    return Split(list(stages[: first + 1]), list(stages[first + 1 : last]), list(stages[last:]))


def _is_cut(stages: Sequence[Stage], index: int) -> bool:
    """Whether every path from the first stage to the last goes through this one."""
    earlier = set(stages[:index])
    return all(earlier.isdisjoint(later.inputs) for later in stages[index + 1 :])
