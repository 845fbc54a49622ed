"""Response bodies, as JSON text. Nothing in one depends on the clock or the cache, so a job always writes the same."""

import base64
import codecs
import json
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from pipeline.answers.vocabulary import Vocabulary
from pipeline.models.checkpoint import Checkpoint

Sample = Mapping[str, Any]  # the columns of a generated answer, with each top logprob as a pair
Json = dict[str, Any]

_FINISH_REASONS = {"stop": "stop", "length": "length", "repetition": "length"}


class _Token(NamedTuple):
    id: int
    logprob: float
    top: Sequence[tuple[int, float]]


class Bodies:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._model, self._end_tokens = checkpoint.name, checkpoint.end_tokens
        self._vocabulary = Vocabulary(checkpoint.tokenizer.backend_tokenizer)

    def completion(self, custom_id: str | None, samples: Sequence[Sample], prompt_tokens: int, is_chat: bool) -> str:
        content = self._chat_choice if is_chat else self._text_choice
        choices = [
            {"index": index, **content(sample), "finish_reason": _FINISH_REASONS[sample["finish_reason"]]}
            for index, sample in enumerate(samples)
        ]
        generated = sum(len(sample["generated_tokens"]) for sample in samples)
        usage = {"prompt_tokens": prompt_tokens, "completion_tokens": generated}
        body = {
            "id": ("chatcmpl-" if is_chat else "cmpl-")
            + digest(custom_id, [each["generated_tokens"] for each in samples]),
            "object": "chat.completion" if is_chat else "text_completion",
            "created": 0,
            "model": self._model,
            "choices": choices,
            "usage": usage | {"total_tokens": prompt_tokens + generated},
        }
        return as_json(body)

    def embeddings(self, states: Sequence[Sequence[float]], prompt_tokens: int, as_base64: bool = False) -> str:
        vectors = (unit(state) for state in states)
        encoded = (base64.b64encode(each.tobytes()).decode() if as_base64 else each.tolist() for each in vectors)
        data = [{"object": "embedding", "index": index, "embedding": each} for index, each in enumerate(encoded)]
        usage = {"prompt_tokens": prompt_tokens, "total_tokens": prompt_tokens}
        return as_json({"object": "list", "data": data, "model": self._model, "usage": usage})

    def _chat_choice(self, sample: Sample) -> Json:
        message = {"role": "assistant", "content": sample["generated_text"], "refusal": None, **_reasoning(sample)}
        if (tokens := self._tokens(sample)) is None:
            return {"message": message, "logprobs": None}
        content = [
            self._entry(each.id, each.logprob) | {"top_logprobs": [self._entry(*pair) for pair in each.top]}
            for each in tokens
        ]
        return {"message": message, "logprobs": {"content": content, "refusal": None}}

    def _text_choice(self, sample: Sample) -> Json:
        choice = {"text": sample["generated_text"], **_reasoning(sample)}
        if (tokens := self._tokens(sample)) is None:
            return choice | {"logprobs": None}
        logprobs = {
            "tokens": [self._text(each.id) for each in tokens],
            "token_logprobs": [each.logprob for each in tokens],
            "top_logprobs": [
                {self._text(token): logprob for token, logprob in (*each.top, (each.id, each.logprob))}
                for each in tokens
            ],
            "text_offset": self._offsets([each.id for each in tokens]),
        }
        return choice | {"logprobs": logprobs}

    def _tokens(self, sample: Sample) -> list[_Token] | None:
        """Without the token that ends the sequence, as at OpenAI."""
        if sample.get("logprobs") is None:
            return None
        ids = sample["generated_tokens"]
        tokens = list(map(_Token, ids, sample["logprobs"], sample.get("top_logprobs") or [()] * len(ids)))
        return tokens[:-1] if sample["finish_reason"] == "stop" and ids[-1] in self._end_tokens else tokens

    def _entry(self, token: int, logprob: float) -> Json:
        return {"token": self._text(token), "logprob": logprob, "bytes": list(self._vocabulary.piece(token))}

    def _text(self, token: int) -> str:
        return self._vocabulary.piece(token).decode(errors="backslashreplace")

    def _offsets(self, ids: list[int]) -> list[int]:
        vocabulary, decode = self._vocabulary, codecs.getincrementaldecoder("utf-8")("replace").decode
        pieces = [b"" if token in vocabulary.control_tokens else vocabulary.piece(token) for token in ids]
        pieces[:1] = [piece.removeprefix(vocabulary.leading_space) for piece in pieces[:1]]
        return list(accumulate((len(decode(piece)) for piece in pieces), initial=0))[:-1]


def unit(state: Sequence[float]) -> NDArray[np.float32]:
    vector = np.asarray(state, np.float64)
    return np.asarray(vector / (np.linalg.norm(vector) or 1), "<f4")


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def digest(*values: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(values).encode())


def _reasoning(sample: Sample) -> Json:
    return {} if sample.get("reasoning") is None else {"reasoning": sample["reasoning"]}
