"""The tasks that say how relevant a document is to a query: by a cross-encoder's head, or a language model's answer."""

from functools import cached_property

import pyarrow as pa

from pipeline.engine.params import ChooseParams
from pipeline.engine.request_group import RequestOutput
from pipeline.errors import Refusal
from pipeline.models.families.rerankers import ANSWERS
from pipeline.models.pooled import uses
from pipeline.models.pooled.head import Head, Vector, dense
from pipeline.tasks.pooled import ClassifierTask, PooledTask
from pipeline.tasks.task import Sample, Task, TaskConfig, TaskSpec

RELEVANCE = pa.field("relevance", pa.float32())
PAIR_OPTIONS = ("rerank.query", "rerank.document", "rerank.instruction")


def rerank_task(config: TaskConfig) -> Task:
    if not uses.answers_in_words(config.checkpoint):
        return CrossEncode(config, TaskSpec((RELEVANCE,), RELEVANCE.name, option_groups=PAIR_OPTIONS))
    groups = ("rerank.answers", *(PAIR_OPTIONS if config.text else ()))
    spec, score = TaskSpec((RELEVANCE,), RELEVANCE.name, option_groups=groups), config.modules
    saved = None if config.options.rerank.answers or not score else score.logit_score
    tokens = [saved.true_token_id, saved.false_token_id] if saved else _answer_tokens(config)
    if any(token is not None and token >= config.checkpoint.architecture.vocabulary_size for token in tokens):
        raise Refusal(f"{config.checkpoint.name} is scored by the tokens {tokens}, which it does not have.")
    yes, no = tokens
    assert yes is not None
    return OneLogit(config, spec, yes) if no is None else YesOrNo(config, spec, yes, no)


class CrossEncode(ClassifierTask):
    @property
    def head(self) -> Head:
        return (self.config.modules and self.config.modules.head) or super().head

    def values(self, outputs: Vector) -> Sample:
        """The relevance. Of two outputs the second means relevant, so their difference is the log-odds."""
        return {RELEVANCE.name: float(outputs[0] if len(outputs) == 1 else outputs[1] - outputs[0])}


class YesOrNo(Task):
    """The log-odds of yes. The query comes first in the prompt, so its documents share that part's KV."""

    def __init__(self, config: TaskConfig, spec: TaskSpec, yes: int, no: int) -> None:
        self.params = ChooseParams(((yes,), (no,)))
        super().__init__(config, spec._replace(answer_tokens=1), config.chat.for_labels())

    def read(self, output: RequestOutput, state: None) -> list[Sample]:
        if output.samples[0].error or output.values is None:
            return [{}]
        return [{RELEVANCE.name: output.values[0] - output.values[1]}]


class OneLogit(PooledTask):
    """One token's logit. The engine gives only logprobs, so that token's row of the head is applied here."""

    needs_logits = True

    def __init__(self, config: TaskConfig, spec: TaskSpec, token: int) -> None:
        architecture = config.checkpoint.architecture
        if architecture.is_fallback or architecture.logit_transform:
            raise Refusal(
                f"{config.checkpoint.name} is scored by one token's logit, which Prefold cannot take from this family. "
                "For the log-odds of two, give rerank.answers."
            )
        self._token = token
        super().__init__(config, spec)

    @cached_property
    def head(self) -> Head:
        weights, architecture = self.config.checkpoint.weights, self.config.checkpoint.architecture
        name = "lm_head.weight" if "lm_head.weight" in weights else "model.embed_tokens.weight"
        table = weights.get(name, architecture.vocabulary_size, architecture.hidden_size)
        row = table[self._token].float().numpy().copy()
        return Head(("last",), (dense(lambda _, shape: row.reshape(shape), name, 1, len(row), bias=False),), 1)

    def values(self, outputs: Vector) -> Sample:
        return {RELEVANCE.name: float(outputs[0])}


def _answer_tokens(config: TaskConfig) -> list[int | None]:
    tokenizer, answers, tokens = config.checkpoint.tokenizer, config.options.rerank.answers or ANSWERS, []
    for answer in answers:
        ids = tokenizer.encode(answer, add_special_tokens=False)
        if len(ids) != 1 or ids[0] in tokens:
            raise Refusal(
                f"{answer!r} is not one token of its own to {config.checkpoint.name}. "
                "Give the words that it answers with, as in 'rerank.answers=[Yes,No]'."
            )
        tokens += ids
    return tokens
