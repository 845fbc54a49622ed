"""The node that picks one of `classify.choices` for each row."""

from pipeline.errors import Refusal
from pipeline.tasks import classify
from pipeline.tasks.task import Task, TaskConfig
from stages.model_stage import ModelStage, require_rows


class Classify(ModelStage):
    def make_task(self, config: TaskConfig) -> Task:
        require_rows(config, "classify")
        if not config.choices:
            raise Refusal(f"The node {self.name!r} needs labels, as in 'classify.choices=[billing,bug,other]'.")
        return classify.Classify(config)
