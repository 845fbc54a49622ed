"""The task that gives each prompt's final hidden state, pooled."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pipeline.engine.params import EmbedParams
from pipeline.engine.request_group import RequestOutput
from pipeline.tasks.task import Sample, Task, TaskConfig, TaskSpec

EMBEDDING = pa.field("embedding", pa.list_(pa.float32()))  # not of fixed size: older pyarrow fails on its null rows
# The cheapest request that computes a prompt's KV. It needs no logits, and fails if the numbers are not finite.
PREFILL_ONLY = EmbedParams("last")


class Embed(Task):
    needs_logits = False

    def __init__(self, config: TaskConfig) -> None:
        self.params = EmbedParams(config.options.embed.pooling)
        spec = TaskSpec(
            fields=(EMBEDDING,),
            answer_column=EMBEDDING.name,
            option_groups=("embed",),
            answer_bytes=4 * config.checkpoint.architecture.hidden_size,
            reads_every_position=config.options.embed.pooling == "mean",
            openai_body="embedding",
        )
        super().__init__(config, spec)

    def read(self, output: RequestOutput, state: None) -> list[Sample]:
        if output.samples[0].error or output.values is None:
            return [{}]
        return [{"embedding": normalized(output.values) if self.config.options.embed.normalize else output.values}]


def normalized(state: Sequence[float]) -> NDArray[np.float32]:
    vector = np.asarray(state, np.float64)
    return np.asarray(vector / (np.linalg.norm(vector) or 1), "<f4")
