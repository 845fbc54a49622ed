"""The node that gives the logprobs of each prompt's tokens."""

from pipeline.tasks import score
from pipeline.tasks.task import Task, TaskConfig
from stages.model_stage import ModelStage, require_rows


class Score(ModelStage):
    def make_task(self, config: TaskConfig) -> Task:
        require_rows(config, "score")
        return score.Score(config)
