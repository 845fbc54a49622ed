"""The last node of a cascade. It takes the large model's label where there is one, and else the small model's."""

from types import MappingProxyType
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.dag.stage import Batches, Stage
from pipeline.errors import Refusal
from pipeline.plan.plan import StagePlan, Upstream
from pipeline.tables.columns import with_columns
from pipeline.tasks.classify import CHOICE, CHOICE_INDEX, CHOICE_PROBABILITY
from pipeline.tasks.task import TaskConfig

SMALL, LARGE = "small", "large"  # the two nodes that classify
ANSWERED_BY = pa.field("answered_by", pa.string())


class Cascade(Stage):
    needs = (f"{SMALL}_choice", f"{SMALL}_choice_probability", f"{LARGE}_choice")

    def plan(self, upstream: Upstream) -> StagePlan:
        if self.job.options.cascade.threshold is None:
            raise Refusal("A cascade needs cascade.threshold, from 0 to 1.")
        configs = {task.config.column(CHOICE.name): task.config for task in upstream.tasks().values()}
        small, large = (configs[f"{node}_choice"] for node in (SMALL, LARGE))
        fields = CHOICE, CHOICE_INDEX, CHOICE_PROBABILITY
        shared = (field for field in fields if large.column(field.name) in upstream.schema.names)
        same = "model and cascade.model are the same, so asking again changes no label. Name a larger cascade.model."
        return StagePlan(
            (*shared, ANSWERED_BY),
            answer=CHOICE.name,
            labels=small,
            identity=MappingProxyType({"classify.choices": small.choices} if small.choices else {}),
            option_groups=("cascade",),
            warnings=(same,) if _question(small) == _question(large) else (),
        )

    def run(self, batches: Batches) -> Batches:
        adds = self.planned.plan.adds
        for batch in batches:
            # If the large model failed, the row gets no label here. The small model's label stays in its own columns.
            is_large = pc.if_else(batch["error"].is_null(), batch[f"{LARGE}_choice"].is_valid(), None)
            values = {
                field.name: pc.if_else(is_large, batch[f"{LARGE}_{field.name}"], batch[f"{SMALL}_{field.name}"])
                for field in adds
                if field != ANSWERED_BY
            }
            yield with_columns(batch, adds, values | {ANSWERED_BY.name: pc.if_else(is_large, LARGE, SMALL)})

    def summary(self) -> dict[str, Any]:
        """Count the escalated rows in the finished table, which also holds the rows of earlier runs."""
        layout = self.job.output.layout
        stored = self.job.record.folder.batches(layout.format, [layout.prefix + ANSWERED_BY.name])
        return {"rows_escalated": sum(batch.column(0).to_pylist().count(LARGE) for batch in stored)}


def _question(config: TaskConfig) -> object:
    return config.model_key, config.options.model.adapter, config.options.prompt
