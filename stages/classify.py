import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import pyarrow as pa

from pipeline.engine.engine import Answer, trie_tokens
from pipeline.errors import Refusal, RowError
from pipeline.plan.task import Reply
from pipeline.prompts.built import Cells
from pipeline.prompts.turns import REMEMBERED_ENDINGS, Replies, Turns
from pipeline.tasks.choices import check_are_labels
from stages.answering import Answering, Sample

CHOICE = pa.field("choice", pa.string())
CHOICE_LOGPROBS = pa.field("choice_logprobs", pa.list_(pa.float32()))


class Classify(Answering):
    """Picks one of `classify.choices` as the model's whole reply."""

    def prepare(self) -> list[pa.Field]:
        step = self.step
        step.refuse_speech("classify")
        if not step.choices:
            raise Refusal(f"The node {self.name!r} needs labels, as in 'classify.choices=[billing,bug,other]'.")
        check_are_labels(step.choices, step.options.classify.choices, step.columns)
        step.chat.end_prompts_at_the_answer()
        self._turns = Turns(step.checkpoint, step.chat, step.choices)
        usual = self._turns.replies(self._turns.usual_prompt, step.chat.lead(step.chat.usual)).tokens
        spellings: dict[tuple[int, ...], str] = {}
        for choice, tokens in zip(step.choices, usual, strict=True):
            if (other := spellings.setdefault(tokens, choice)) != choice:
                raise Refusal(
                    f"classify.choices has {other!r} and {choice!r}, which are the same tokens to this model."
                )
        self._is_exact = step.options.classify.method == "exact"
        self._trie_tokens = lru_cache(REMEMBERED_ENDINGS)(lambda replies: trie_tokens(replies.tokens))

        self.answer = step.column("choice")
        step.groups_used.add("classify")
        step.reply = Reply(step.column("choice"), self._reply)
        step.answer_tokens, step.answer_bytes = max(map(len, usual)), 4 * len(step.choices) * self._is_exact
        return [CHOICE, *[CHOICE_LOGPROBS] * self._is_exact]

    @property
    def columns(self) -> Sequence[str]:
        return self.step.prompts.settings_columns

    def ask(self, handle: int, row: dict[str, Any], prompt: pa.Scalar, key: str) -> Replies:
        step, engine = self.step, self.step.host.engine
        settings, given = step.prompts.settings(row), prompt.values.to_numpy()
        whole = step.chat.untrimmed(given, settings)
        replies = self._turns.replies(whole, step.chat.lead(settings))
        if re.fullmatch(r"[\w:.]\w", settings.prefill[-1:] + step.choices[0][0]):
            step.chat.notices.warn("the labels follow prompt.prefill with no space between. End it with one.")
        kept = len(whole) - replies.dropped
        tokens, context = kept + replies.longest, step.checkpoint.architecture.context_length
        if tokens > context:
            raise RowError(
                f"the prompt and the longest choice have {tokens} tokens, and the model's context holds {context}; "
                "prompt.overflow=truncate shortens the row's text"
            )
        if replies.dropped or whole is not given:
            engine.amend(handle, whole[:kept])
        (engine.choose if self._is_exact else engine.walk)(handle, replies.tokens, bool(step.follows))
        return replies

    def read(self, answer: Answer, asked: Replies) -> list[Sample]:
        if answer.samples[0].error:
            return [{}]
        if self._is_exact and not answer.borrowed:
            self.job.metrics.add(prefill_tokens_optimal=self._trie_tokens(asked) - asked.dropped)
        picked = answer.values.index(max(answer.values)) if answer.values else answer.picked
        assert picked is not None
        return [{"choice": self.step.choices[picked], "choice_logprobs": answer.values}]

    def _reply(self, choice: str, row: Cells, prompt: list[int]) -> list[int]:
        chat, settings = self.step.chat, self.step.prompts.settings(row)
        return self._turns.with_reply(list(chat.untrimmed(prompt, settings)), choice, chat.lead(settings))
