"""Divides a DAG's stages between the driver and the workers."""

from collections.abc import Sequence
from typing import NamedTuple

from pipeline.dag.stage import Operator
from pipeline.errors import Refusal


class Split(NamedTuple):
    """`middle` runs on the workers. Every row leaves from the last of `head`, and returns to the first of `tail`."""

    head: list[Operator]
    middle: list[Operator]
    tail: list[Operator]


def split(operators: Sequence[Operator]) -> Split:
    """Keep the middle as short as it can be, so that a stage outside it sees all the rows, as on one machine."""
    models = [index for index, operator in enumerate(operators) if operator.stage.runs_model]
    if not models:
        raise Refusal("No stage of this DAG runs a model, so executor=ray would have no work. Leave it out.")
    cuts = [index for index in range(len(operators)) if _is_cut(operators, index)]
    first = max(index for index in cuts if index < models[0])
    last = min(index for index in cuts if index > models[-1])
    return Split(list(operators[: first + 1]), list(operators[first + 1 : last]), list(operators[last:]))


def _is_cut(operators: Sequence[Operator], index: int) -> bool:
    """Whether every path from the first stage to the last goes through this one."""
    earlier = {operator.name for operator in operators[:index]}
    return all(earlier.isdisjoint(later.inputs) for later in operators[index + 1 :])
