from typing import Any

import pyarrow as pa

from pipeline.engine.engine import Answer, trie_tokens
from pipeline.errors import Refusal, RowError
from pipeline.model_step import Reply
from pipeline.prompts.turns import Turns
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
        self._tokens = tuple(Turns(step.checkpoint, step.options.prompt.chat).replies(step.choices))
        spellings: dict[tuple[int, ...], str] = {}
        for choice, tokens in zip(step.choices, self._tokens, strict=True):
            if (other := spellings.setdefault(tokens, choice)) != choice:
                raise Refusal(
                    f"classify.choices has {other!r} and {choice!r}, which are the same tokens to this model."
                )
        self._is_exact = step.options.classify.method == "exact"
        self._trie_tokens = trie_tokens(self._tokens) if self._is_exact else 0

        self.answer = step.column("choice")
        step.groups_used.add("classify")
        replies = {choice: list(tokens[:-1]) for tokens, choice in spellings.items()}
        step.reply = Reply(step.column("choice"), lambda choice, *_: replies[choice])
        step.answer_tokens, step.answer_bytes = max(map(len, self._tokens)), 4 * len(step.choices) * self._is_exact
        return [CHOICE, *[CHOICE_LOGPROBS] * self._is_exact]

    def ask(self, handle: int, row: dict[str, Any], prompt: pa.Scalar, key: str) -> None:
        step, engine = self.step, self.step.host.engine
        if (tokens := len(prompt) + step.answer_tokens) > (context := step.checkpoint.architecture.context_length):
            raise RowError(
                f"the prompt and the longest choice have {tokens} tokens, and the model's context holds {context}; "
                "prompt.overflow=truncate shortens the row's text"
            )
        (engine.choose if self._is_exact else engine.walk)(handle, self._tokens, bool(step.follows))

    def read(self, answer: Answer, asked: None) -> list[Sample]:
        if answer.samples[0].error:
            return [{}]
        self.job.metrics.add(prefill_tokens_optimal=0 if answer.borrowed else self._trie_tokens)
        picked = answer.values.index(max(answer.values)) if answer.values else answer.picked
        assert picked is not None
        return [{"choice": self.step.choices[picked], "choice_logprobs": answer.values}]
