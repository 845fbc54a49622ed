"""The node that generates text."""

from pipeline.openai.task import AnswerLines
from pipeline.tasks.generate import Generate
from pipeline.tasks.task import Task, TaskConfig
from pipeline.tasks.transcribe import Transcribe
from stages.model_stage import ModelStage


class Decode(ModelStage):
    """Continues each prompt, transcribes each recording, or answers each request line."""

    def make_task(self, config: TaskConfig) -> Task:
        if config.input_kind == "request lines":
            return AnswerLines(config, self.name)
        return Transcribe(config) if config.input_kind == "speech" else Generate(config)
