"""The node that gives an embedding of each prompt."""

from pipeline.prompts.texts.format import Purpose
from pipeline.tasks import embed
from pipeline.tasks.task import Task, TaskConfig
from stages.model_stage import ModelStage, require_rows


class Embed(ModelStage):
    purpose: Purpose = "embed"

    def make_task(self, config: TaskConfig) -> Task:
        require_rows(config, "embed")
        return embed.Embed(config)


class EmbedDocuments(Embed):
    """Takes the checkpoint's prompt for documents, unless an option chooses another."""

    purpose = "embed documents"
