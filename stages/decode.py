"""The node that generates text."""

from pipeline.openai.task import AnswerLines
from pipeline.tasks.generate import Generate
from pipeline.tasks.task import InputKind, Task, TaskConfig
from pipeline.tasks.transcribe import Transcribe
from stages.model_stage import ModelStage


class Decode(ModelStage):
    """Continues each prompt, transcribes each recording, or answers each request line."""

    def make_task(self, config: TaskConfig) -> Task:
        match config.input_kind:
            case InputKind.ROWS:
                return Generate(config)
            case InputKind.SPEECH:
                return Transcribe(config)
            case InputKind.REQUEST_LINES:
                return AnswerLines(config, self.name)
