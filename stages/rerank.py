"""The node that gives the relevance of each row's document to its query."""

from pipeline.tasks.rerank import rerank_task
from pipeline.tasks.task import Task, TaskConfig
from stages.model_stage import ModelStage, require_rows


class Rerank(ModelStage):
    purpose = "rerank"

    def make_task(self, config: TaskConfig) -> Task:
        require_rows(config, "rerank")
        return rerank_task(config)
