"""The task that picks one of a list of choices as the model's whole reply."""

import math
import re
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import pyarrow as pa

from pipeline.core.compatibility import PROBABILITY_COLUMN
from pipeline.core.options import CascadeOptions, ClassifyOptions
from pipeline.engine.params import ChooseParams, Params, Prompt, SearchParams, WalkParams
from pipeline.engine.request_group import RequestOutput
from pipeline.errors import Refusal, RowError
from pipeline.prompts.builder import Prompts
from pipeline.prompts.tokenized_prompt import Cells
from pipeline.prompts.tokenizing.choice_encoder import ChoiceEncoder, ChoiceTokens
from pipeline.tasks.choices import Choices, check_are_labels
from pipeline.tasks.task import Requests, Sample, Task, TaskConfig, TaskSpec

CHOICE = pa.field("choice", pa.string())
CHOICE_INDEX = pa.field("choice_index", pa.int32())
CHOICE_LOGPROBS = pa.field("choice_logprobs", pa.list_(pa.float32()))
CHOICE_PROBABILITY = pa.field("choice_probability", pa.float32())
# What a truncated prompt leaves for a row's own choices. It is fixed, so that no row's prompt depends on another row.
ROW_CHOICE_TOKENS = 256


class Question(NamedTuple):
    """What one row was asked."""

    choices: Choices
    replies: ChoiceTokens
    lengths: tuple[int, ...]  # the divisors of the logprobs, with `classify.normalize`


class Classify(Task):
    def __init__(self, config: TaskConfig) -> None:
        options = self._options = config.options.classify
        if options.method == "greedy" and options.normalize != "none":
            raise Refusal(
                "classify.normalize needs whole labels' scores, which greedy lacks. Use classify.method=best."
            )
        check_are_labels(config.choices, options.choices, config.columns)
        chat, notes = config.chat.for_labels(), list[str]()
        self._encoder = ChoiceEncoder(config.checkpoint, chat, options.end_of_turn)
        answer_tokens = ROW_CHOICE_TOKENS
        if config.choices:
            try:
                lead = chat.leading_space(chat.defaults)
                usual = self._encoder.encode(self._encoder.example_prompt, config.choices, lead)
            except RowError as error:
                raise Refusal(f"In classify.choices, {error}.") from None
            answer_tokens, notes = usual.longest, _check_differences(config.choices, usual, options)
        fields = [CHOICE, CHOICE_INDEX] if config.choices_column else [CHOICE]
        if options.method == "exact":
            fields += [CHOICE_LOGPROBS, CHOICE_PROBABILITY] if _has_probability(config, notes) else [CHOICE_LOGPROBS]
        spec = TaskSpec(
            fields=tuple(fields),
            answer_column=CHOICE.name,
            reply_column=CHOICE.name,
            option_groups=("classify",),
            answer_tokens=answer_tokens,
            answer_bytes=4 * len(config.choices) if options.method == "exact" else 0,
            notes=tuple(notes),
        )
        super().__init__(config, spec, chat)

    def cells(self, prompts: Prompts) -> Sequence[str]:
        return [*prompts.settings_columns, *filter(None, [self.config.choices_column])]

    def requests(self, prompt: Prompt, row: Cells, prompts: Prompts, noise_key: str) -> tuple[Requests, Question]:
        chat, settings, choices = self.chat, prompts.settings(row), self.config.choices_of(row)
        whole = chat.untrimmed(prompt.tokens, settings)
        replies = self._encoder.encode(whole, choices, chat.leading_space(settings))
        if re.fullmatch(r"[\w:.]\w", settings.prefill[-1:] + choices[0][0]):
            chat.notices.warn("the labels follow prompt.prefill with no space between. End it with one.")
        if chat.is_raw and re.fullmatch(r"[\w:.?]\w", replies.before[-1:] + choices[0][0], re.ASCII):
            chat.notices.warn("the labels follow the prompt with no space between. End its template with one.")
        kept = len(whole) - replies.dropped
        self._check_fits(kept + replies.longest)
        if replies.dropped or whole is not prompt.tokens:
            prompt = Prompt(whole[:kept], prompt.media, prompt.adapter)
        measured = {"none": (), "tokens": replies.tokens, "characters": choices}[self._options.normalize]
        question = Question(choices, replies, tuple(map(len, measured)))
        return [(prompt, self._params(question))], question

    def read(self, output: RequestOutput, state: Question) -> list[Sample]:
        if output.samples[0].error:
            return [{}]
        picked, values = output.picked, dict[str, object]()
        if scores := output.values:
            if state.lengths:
                scores = [logprob / length for logprob, length in zip(scores, state.lengths, strict=True)]
            picked = scores.index(best := max(scores))
            copies = state.choices.count(state.choices[picked])  # a row's own list may repeat a choice
            share = copies / math.fsum(math.exp(score - best) for score in scores)
            values = {CHOICE_LOGPROBS.name: output.values, CHOICE_PROBABILITY.name: share}
        assert picked is not None
        return [{CHOICE.name: state.choices[picked], CHOICE_INDEX.name: picked, **values}]

    def usage(self, output: RequestOutput, state: Question) -> dict[str, int]:
        usage = super().usage(output, state)
        if self._options.method != "greedy" and not output.is_duplicate and not output.samples[0].error:
            usage["prefill_tokens_optimal"] = output.choice_tokens - state.replies.dropped
        return usage

    def history(self, prompt: list[int], reply: str, row: Cells, prompts: Prompts) -> list[int]:
        settings = prompts.settings(row)
        return self._encoder.with_reply(
            list(self.chat.untrimmed(prompt, settings)), reply, self.chat.leading_space(settings)
        )

    def _params(self, question: Question) -> Params:
        tokens = question.replies.tokens
        if self._options.method == "best":
            return SearchParams(tokens, question.lengths)
        return ChooseParams(tokens) if self._options.method == "exact" else WalkParams(tokens)

    def _check_fits(self, tokens: int) -> None:
        if tokens > (context := self.config.checkpoint.architecture.context_length):
            advice = "prompt.overflow=truncate shortens the row's text"
            if self.config.options.prompt.overflow == "truncate":
                advice = "shorten the choices"
            raise RowError(
                f"the prompt and the longest choice have {tokens} tokens, and the model's context holds {context}; "
                + advice
            )


def _check_differences(choices: Choices, replies: ChoiceTokens, options: ClassifyOptions) -> list[str]:
    """Refuse choices that the model cannot tell apart. Returns a note if one can never be picked."""
    notes = []
    for one, other in pairwise(sorted(range(len(choices)), key=replies.tokens.__getitem__)):
        start, tokens, names = replies.tokens[one], replies.tokens[other], f"{choices[one]!r} and {choices[other]!r}"
        if start == tokens:
            raise Refusal(f"classify.choices has {names}, which are the same tokens to this model.")
        if start == tokens[: len(start)] and options.normalize == "none":
            notes.append(f"Of the choices {names}, the longer can never win with classify.end_of_turn=false.")
    return notes[:1]


def _has_probability(config: TaskConfig, notes: list[str]) -> bool:
    """Whether to add `choice_probability`. It is left out if it would break a job that the first release could run."""
    options = config.options
    if options.classify != ClassifyOptions(options.classify.choices) or options.cascade != CascadeOptions():
        return True
    return config.dataset.behaviour.has(PROBABILITY_COLUMN) and config.is_name_free(CHOICE_PROBABILITY, notes)
