"""The task that picks one of `classify.choices` as the model's whole reply."""

import math
import re
from functools import lru_cache

import pyarrow as pa

from pipeline.core.compatibility import PROBABILITY_COLUMN
from pipeline.engine.choices import trie_tokens
from pipeline.engine.params import ChooseParams, Prompt, WalkParams
from pipeline.engine.request_group import RequestOutput
from pipeline.errors import Refusal, RowError
from pipeline.prompts.builder import Prompts
from pipeline.prompts.tokenized_prompt import Cells
from pipeline.prompts.tokenizing.choice_encoder import CACHED_ENDINGS, ChoiceEncoder, ChoiceTokens
from pipeline.tasks.choices import check_are_labels
from pipeline.tasks.task import Requests, Sample, Task, TaskConfig, TaskSpec

CHOICE = pa.field("choice", pa.string())
CHOICE_LOGPROBS = pa.field("choice_logprobs", pa.list_(pa.float32()))
CHOICE_PROBABILITY = pa.field("choice_probability", pa.float32())


class Classify(Task):
    def __init__(self, config: TaskConfig) -> None:
        check_are_labels(config.choices, config.options.classify.choices, config.columns)
        chat = config.chat.for_labels()
        self._turns = ChoiceEncoder(config.checkpoint, chat, config.choices)
        usual = self._turns.encode(self._turns.example_prompt, chat.leading_space(chat.defaults)).tokens
        spellings: dict[tuple[int, ...], str] = {}
        for choice, tokens in zip(config.choices, usual, strict=True):
            if (other := spellings.setdefault(tokens, choice)) != choice:
                raise Refusal(
                    f"classify.choices has {other!r} and {choice!r}, which are the same tokens to this model."
                )
        self._is_exact = config.options.classify.method == "exact"
        self._trie_tokens = lru_cache(CACHED_ENDINGS)(lambda replies: trie_tokens(replies.tokens))
        fields, notes = [CHOICE, CHOICE_LOGPROBS] if self._is_exact else [CHOICE], list[str]()
        may_add = self._is_exact and config.dataset.behaviour.has(PROBABILITY_COLUMN)
        if may_add and config.is_name_free(CHOICE_PROBABILITY, notes):
            fields.append(CHOICE_PROBABILITY)
        spec = TaskSpec(
            fields=tuple(fields),
            answer_column=CHOICE.name,
            reply_column=CHOICE.name,
            option_groups=("classify",),
            answer_tokens=max(map(len, usual)),
            answer_bytes=4 * len(config.choices) if self._is_exact else 0,
            notes=tuple(notes),
        )
        super().__init__(config, spec, chat)

    def requests(self, prompt: Prompt, row: Cells, prompts: Prompts, noise_key: str) -> tuple[Requests, ChoiceTokens]:
        chat, settings = self.chat, prompts.settings(row)
        whole = chat.untrimmed(prompt.tokens, settings)
        replies = self._turns.encode(whole, chat.leading_space(settings))
        if re.fullmatch(r"[\w:.]\w", settings.prefill[-1:] + self.config.choices[0][0]):
            chat.notices.warn("the labels follow prompt.prefill with no space between. End it with one.")
        kept = len(whole) - replies.dropped
        tokens, context = kept + replies.longest, self.config.checkpoint.architecture.context_length
        if tokens > context:
            raise RowError(
                f"the prompt and the longest choice have {tokens} tokens, and the model's context holds {context}; "
                "prompt.overflow=truncate shortens the row's text"
            )
        if replies.dropped or whole is not prompt.tokens:
            prompt = Prompt(whole[:kept], prompt.media, prompt.adapter)
        return [(prompt, ChooseParams(replies.tokens) if self._is_exact else WalkParams(replies.tokens))], replies

    def read(self, output: RequestOutput, state: ChoiceTokens) -> list[Sample]:
        if output.samples[0].error:
            return [{}]
        picked = output.values.index(max(output.values)) if output.values else output.picked
        assert picked is not None
        scores = output.values
        share = 1 / math.fsum(math.exp(score - scores[picked]) for score in scores) if scores else None
        return [{"choice": self.config.choices[picked], "choice_logprobs": scores, "choice_probability": share}]

    def usage(self, output: RequestOutput, state: ChoiceTokens) -> dict[str, int]:
        usage = super().usage(output, state)
        if self._is_exact and not output.is_duplicate and not output.samples[0].error:
            usage["prefill_tokens_optimal"] = self._trie_tokens(state) - state.dropped  # the labels are computed too
        return usage

    def history(self, prompt: list[int], reply: str, row: Cells, prompts: Prompts) -> list[int]:
        settings = prompts.settings(row)
        return self._turns.with_reply(
            list(self.chat.untrimmed(prompt, settings)), reply, self.chat.leading_space(settings)
        )
