"""The task of a speech model: generation from a recording, with the language that was spoken."""

import pyarrow as pa

from pipeline.engine.request_group import RequestOutput
from pipeline.tasks.decoding.generation import GenerationSpec
from pipeline.tasks.generate import Generate
from pipeline.tasks.task import Sample, TaskConfig


class Transcribe(Generate):
    extra_fields = (pa.field("spoken_language", pa.string()),)

    def __init__(self, config: TaskConfig) -> None:
        super().__init__(config)
        self.spec = self.spec._replace(reply_column=None)  # a transcript is no turn of a conversation

    def read(self, output: RequestOutput, state: GenerationSpec) -> list[Sample]:
        return [sample | {"spoken_language": output.language} for sample in super().read(output, state)]
