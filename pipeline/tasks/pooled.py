"""Base classes for the tasks that pool the hidden states and pass them through a head."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from pipeline.engine.params import EmbedParams, Prompt
from pipeline.engine.request_group import RequestOutput
from pipeline.models.pooled.head import Head, Vector
from pipeline.prompts.builder import Prompts
from pipeline.prompts.tokenized_prompt import Cells
from pipeline.tasks.task import Requests, Sample, Task, TaskConfig, TaskSpec


class PooledTask(Task):
    needs_logits = False

    def __init__(self, config: TaskConfig, spec: TaskSpec, skip: int = 0) -> None:
        """`skip` is how many of a prompt's first tokens are left out of the pooling."""
        is_encoder = config.checkpoint.architecture.is_bidirectional
        spec = spec._replace(reads_every_position=spec.reads_every_position or is_encoder)
        super().__init__(config, spec)
        self._skip = skip

    @property
    @abstractmethod
    def head(self) -> Head: ...

    @abstractmethod
    def values(self, outputs: Vector) -> Sample:
        """A row's columns, from what the head gave."""

    @cached_property
    def _params(self) -> list[EmbedParams]:
        return [EmbedParams(pooling, self._skip) for pooling in self.head.poolings]

    def prepare(self) -> None:
        _ = self.head

    def pooling_requests(self, prompt: Prompt) -> Requests:
        return [(prompt, params) for params in self._params]

    def requests(self, prompt: Prompt, row: Cells, prompts: Prompts, noise_key: str) -> tuple[Requests, None]:
        return self.pooling_requests(prompt), None

    def read(self, output: RequestOutput, state: Any) -> list[Sample]:
        parts: Sequence[RequestOutput] = output.parts or [output]
        if any(part.values is None for part in parts):
            return [{"error": next(part.samples[0].error for part in parts if part.values is None)}]
        return [self.values(self.head([part.values for part in parts]))]


class ClassifierTask(PooledTask):
    """A task of a sequence classifier's own head."""

    @property
    def head(self) -> Head:
        return self.config.checkpoint.classifier_head

    def pooling_requests(self, prompt: Prompt) -> Requests:
        """Pool the last token that is not padding, as transformers does. Some models pad with their end token."""
        checkpoint = self.config.checkpoint
        if not checkpoint.labels or self.head.poolings != ("last",):
            return super().pooling_requests(prompt)
        padding, end = getattr(checkpoint.config.get_text_config(), "pad_token_id", None), len(prompt.tokens)
        while end > 1 and prompt.tokens[end - 1] == padding:
            end -= 1
        if checkpoint.architecture.is_bidirectional:  # that token's state depends on those after it
            return [(prompt, EmbedParams("first", skip=end - 1))]
        return super().pooling_requests(Prompt(prompt.tokens[:end], prompt.media, prompt.adapter))
