"""The engine of a text encoder. A text runs whole in one step, and nothing of it is kept."""

import time
from collections import deque
from collections.abc import Sequence

from pipeline.cache.manager import CacheManager
from pipeline.cache.pool import PagePool
from pipeline.cache.radix import RadixTree
from pipeline.core.options import SchedulerOptions
from pipeline.core.step import PooledText, Step, TokenOutput
from pipeline.engine.engine import Engine
from pipeline.engine.params import EmbedParams, Params, Prompt
from pipeline.engine.request import Request
from pipeline.engine.request_group import RequestGroup, single_request
from pipeline.engine.scheduler import PrepareInputs, Scheduler
from pipeline.engine.speculative.speculator import Speculator
from pipeline.models.architecture import Architecture
from pipeline.models.paged import PagedModel

UNLIMITED_SLOTS = 2**30  # they take no memory, since no layer has a cache
NOT_FINITE = "the model's hidden states are not finite; try float32 as hardware.dtype"


class TextRequest(Request):
    """One text, whose only output is its pooled states."""

    def __init__(self, prompt: Prompt, params: EmbedParams, architecture: Architecture) -> None:
        super().__init__(prompt)
        self.text = PooledText(self.prompt_length, params.pooling, params.skip)
        if fault := _fault(prompt, architecture):
            self.fail(fault)

    def add_output(self, output: TokenOutput) -> None:
        if output.token < 0:
            self.fail(NOT_FINITE)
        else:
            self.values = output.values.tolist()
            self._finish("stop")


class TextScheduler(Scheduler):
    """Fills each step with whole texts, in their order. A text longer than a step's budget has a step to itself."""

    def __init__(
        self, cache: CacheManager, options: SchedulerOptions, prepare: PrepareInputs, speculator: Speculator | None
    ) -> None:
        super().__init__(cache, options, prepare, speculator)
        self._steps: deque[list[Request]] = deque()  # the requests of each that is in flight

    def schedule(self) -> Step:
        step, requests, now = Step(self.cache.pool.page_size), list[Request](), time.perf_counter()
        while self.waiting and len(requests) < self.options.max_running:
            if requests and self.waiting[0].prompt_length > self._budget(step):
                break
            requests.append(request := self._dequeue())
            assert isinstance(request, TextRequest)
            request.admitted_at, length = now, request.prompt_length
            step.texts.append(request.text)
            step.tokens.extend(request.prompt.tokens)
            step.positions.extend(range(length))
            step.token_types += request.prompt.token_types or bytes(length)
        step.prompt_tokens = len(step.tokens)
        if requests:
            self._steps.append(requests)
        return step

    def update(self, outputs: Sequence[TokenOutput]) -> int:
        for request, output in zip(self._steps.popleft(), outputs, strict=True):
            request.add_output(output)
            self._finished.append(request)
        return 0


class EncoderEngine(Engine):
    """Takes only `EmbedParams`."""

    def __init__(self, model: PagedModel, options: SchedulerOptions) -> None:
        cache = CacheManager(RadixTree(PagePool(UNLIMITED_SLOTS, 1)), reuse=False)
        super().__init__(model, cache, options, model.backend.overlap_scheduling, scheduler_class=TextScheduler)

    def _group_for(self, prompt: Prompt, params: Params) -> RequestGroup:
        if not isinstance(params, EmbedParams):
            raise ValueError("an encoder gives only pooled states")
        rounds = single_request(TextRequest, prompt, params, self.model.architecture)
        return RequestGroup(rounds, (prompt.identity(), params))


def _fault(prompt: Prompt, architecture: Architecture) -> str | None:
    """Why the model's tables have no row for one of the prompt's positions, tokens or types."""
    assert architecture.text_encoder
    length, types = len(prompt.tokens), architecture.text_encoder.token_types
    if length > architecture.context_length:
        return f"the text has {length} tokens, and the model takes {architecture.context_length}"
    if (token := max(prompt.tokens)) >= architecture.vocabulary_size:
        return f"the tokenizer gave the token {token}, and the model has only {architecture.vocabulary_size}"
    if prompt.token_types and len(prompt.token_types) != length:
        return f"the text has {length} tokens and {len(prompt.token_types)} token types"
    if types and (kind := max(prompt.token_types, default=0)) >= types.rows:
        return f"the tokenizer gave the token type {kind}, and the model's type_vocab_size is {types.rows}"
    return None
