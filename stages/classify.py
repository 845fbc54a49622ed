"""The node that picks one of a list of choices for each row."""

from pipeline.errors import Refusal
from pipeline.plan.plan import StagePlan, Upstream
from pipeline.tasks import classify
from pipeline.tasks.classifier import classifier_task
from pipeline.tasks.task import Task, TaskConfig
from stages.model_stage import ModelStage, require_rows


class Classify(ModelStage):
    purpose = "classify"

    def make_task(self, config: TaskConfig) -> Task:
        require_rows(config, "classify")
        if labels := config.checkpoint.labels:
            return classifier_task(config, labels)
        if not config.choices and not config.choices_column:
            raise Refusal(
                f"The node {self.name!r} needs labels, as in 'classify.choices=[billing,bug,other]', "
                "or each row's own in classify.choices_column."
            )
        return classify.Classify(config)

    def plan(self, upstream: Upstream) -> StagePlan:
        plan = super().plan(upstream)
        return plan._replace(labels=plan.task.config if plan.task else None)
