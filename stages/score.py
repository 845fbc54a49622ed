import math
from typing import Any

import pyarrow as pa

from pipeline.engine.engine import Answer
from stages.answering import Answering, Sample

FIELDS = (
    pa.field("perplexity", pa.float32()),
    pa.field("prompt_logprobs", pa.list_(pa.float32())),
    pa.field("prompt_token_ids", pa.list_(pa.int32())),
)
LARGEST_EXPONENT = 700  # of a Python float


class Score(Answering):
    """Gives the model's logprob of each prompt token after the first."""

    def prepare(self) -> list[pa.Field]:
        self.step.refuse_speech("score")
        self.step.reads_every_position = True
        self.answer = self.step.column("perplexity")
        return list(FIELDS)

    def ask(self, handle: int, row: dict[str, Any], prompt: pa.Scalar, key: str) -> None:
        self.step.host.engine.score(handle, bool(self.step.follows))

    def read(self, answer: Answer, asked: None) -> list[Sample]:
        request = answer.samples[0]
        if request.error or answer.values is None:
            return [{}]
        # A placeholder stands for a part of an item, which is not something that the model predicts.
        logprobs: list[float | None] = list(answer.values)
        for start, length in (run for _, runs in request.prompt.media for run in runs):
            for at in range(max(start, 1), start + length):
                logprobs[at - 1] = None
        known = [each for each in logprobs if each is not None]
        perplexity = math.exp(min(-math.fsum(known) / len(known), LARGEST_EXPONENT)) if known else None
        return [{"perplexity": perplexity, "prompt_logprobs": logprobs, "prompt_token_ids": request.prompt.tokens}]
