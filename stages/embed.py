from typing import Any

import pyarrow as pa

from pipeline.engine.engine import Answer
from pipeline.openai.bodies import unit
from stages.answering import Answering, Sample

EMBEDDING = pa.field("embedding", pa.list_(pa.float32()))  # not of fixed size: older pyarrow fails on its null rows


class Embed(Answering):
    """Gives each prompt's final hidden state, pooled."""

    needs_logits = False

    def prepare(self) -> list[pa.Field]:
        step = self.step
        step.refuse_speech("embed")
        self.answer = step.column("embedding")
        step.groups_used.add("embed")
        step.reads_every_position = step.options.embed.pooling == "mean"
        step.answer_bytes = 4 * step.checkpoint.architecture.hidden_size
        return [EMBEDDING]

    def ask(self, handle: int, row: dict[str, Any], prompt: pa.Scalar, key: str) -> None:
        self.step.host.engine.embed(handle, self.step.options.embed.pooling, bool(self.step.follows))

    def read(self, answer: Answer, asked: None) -> list[Sample]:
        if answer.samples[0].error or answer.values is None:
            return [{}]
        return [{"embedding": unit(answer.values) if self.step.options.embed.normalize else answer.values}]
