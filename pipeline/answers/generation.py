"""How each row is to be continued, and the columns that its tokens become."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import pyarrow as pa

from pipeline.engine.request import Ending, Request
from pipeline.engine.steering import Processor, Steering
from pipeline.models.checkpoint import Checkpoint
from pipeline.options import SamplingOptions
from pipeline.prompts.detokenizer import Detokenizer

FIELDS = (
    pa.field("generated_text", pa.string()),
    pa.field("generated_tokens", pa.list_(pa.int32())),
    pa.field("finish_reason", pa.string()),
    pa.field("num_generated_tokens", pa.int32()),
)
LOGPROBS = pa.field("logprobs", pa.list_(pa.float32()))
TOP_LOGPROBS = pa.field("top_logprobs", pa.list_(pa.list_(pa.struct({"token": pa.int32(), "logprob": pa.float32()}))))


class Plan(NamedTuple):
    sampling: SamplingOptions
    ending: Ending
    steering: Steering
    detokenizer: Detokenizer


class Generation:
    def __init__(self, sampling: SamplingOptions, checkpoint: Checkpoint, columns: Sequence[str]) -> None:
        self._checkpoint = checkpoint
        self.columns: list[str] = []
        self.identity: dict[str, Any] = {}
        self.fields = [
            *FIELDS,
            *[LOGPROBS] * (sampling.logprobs is not None),
            *[TOP_LOGPROBS] * bool(sampling.logprobs),
        ]
        self._plan = lru_cache(256)(self._new_plan)
        self._usual = self._plan(sampling)

    def plan(
        self,
        cells: Mapping[str, Any],
        prompt: Sequence[int],
        sampling: SamplingOptions | None = None,
        extra: Callable[[], Processor] | None = None,
    ) -> Plan:
        plan = self._plan(sampling) if sampling else self._usual
        return plan._replace(steering=Steering(processor=extra)) if extra else plan

    def values(self, plan: Plan, request: Request) -> dict[str, Any]:
        top = request.sampling.logprobs
        return {
            "generated_text": None if request.error else plan.detokenizer.text(request.generated),
            "generated_tokens": request.generated,
            "finish_reason": request.finish_reason,
            "error": request.error,
            "num_generated_tokens": len(request.generated),
            "logprobs": None if top is None else [choice.logprob for choice in request.choices],
            "top_logprobs": [(choice.top or [])[:top] for choice in request.choices] if top else None,
        }

    def reply(self, tokens: list[int]) -> list[int]:
        return tokens[:-1] if tokens and tokens[-1] in self._usual.ending.end_tokens else tokens

    def _new_plan(self, sampling: SamplingOptions) -> Plan:
        checkpoint = self._checkpoint
        end_tokens = frozenset() if sampling.ignore_eos else checkpoint.end_tokens
        detokenizer = Detokenizer(checkpoint.tokenizer.backend_tokenizer, sampling.stop or (), end_tokens)
        reached_stop = detokenizer.reached_stop if sampling.stop else None
        ending = Ending(checkpoint.architecture.context_length, detokenizer.end_tokens, reached_stop)
        return Plan(sampling, ending, Steering(), detokenizer)
