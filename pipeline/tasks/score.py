"""The task that gives the logprob of each prompt token after the first, and the prompt's perplexity."""

import math

import pyarrow as pa

from pipeline.engine.params import ScoreParams
from pipeline.engine.request_group import RequestOutput
from pipeline.tasks.task import Sample, Task, TaskConfig, TaskSpec

FIELDS = (
    pa.field("perplexity", pa.float32()),
    pa.field("prompt_logprobs", pa.list_(pa.float32())),
    pa.field("prompt_token_ids", pa.list_(pa.int32())),
)
LARGEST_EXPONENT = 700  # of a Python float


class Score(Task):
    params = ScoreParams()

    def __init__(self, config: TaskConfig) -> None:
        super().__init__(config, TaskSpec(FIELDS, "perplexity", requests=1, reads_every_position=True))

    def read(self, output: RequestOutput, state: None) -> list[Sample]:
        prompt = output.samples[0].prompt
        if output.samples[0].error or output.values is None:
            return [{}]
        # A placeholder token stands for media, which the model does not predict.
        logprobs: list[float | None] = list(output.values)
        for start, length in (run for _, runs in prompt.media for run in runs):
            for at in range(max(start, 1), start + length):
                logprobs[at - 1] = None
        known = [logprob for logprob in logprobs if logprob is not None]
        perplexity = math.exp(min(-math.fsum(known) / len(known), LARGEST_EXPONENT)) if known else None
        return [{"perplexity": perplexity, "prompt_logprobs": logprobs, "prompt_token_ids": list(prompt.tokens)}]
