"""Response bodies, as JSON text. Nothing in one depends on the clock or the cache, so a job always writes the same."""

import base64
import codecs
import json
from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import xxhash
from numpy.typing import ArrayLike

from pipeline.models.loading.checkpoint import Checkpoint
from pipeline.models.pooled.head import normalized
from pipeline.openai.keys import Json
from pipeline.openai.line import Line
from pipeline.prompts.chat.tools import read_tools
from pipeline.prompts.tokenizing.vocabulary import Vocabulary
from pipeline.tasks.task import Sample

Token = tuple[int, float, Sequence[tuple[int, float]]]  # its id, its logprob, and the top ids with their logprobs


class Bodies:
    """Writes each endpoint's body from the columns of its samples, in which a top logprob is a pair."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._model, self._end_tokens = checkpoint.name, checkpoint.end_tokens
        self._vocabulary = Vocabulary(checkpoint.tokenizer.backend_tokenizer)

    def completion(self, custom_id: str | None, samples: Sequence[Sample], prompt_tokens: int, is_chat: bool) -> str:
        content = partial(self._chat_choice, custom_id) if is_chat else self._text_choice
        choices = [
            {"index": index, **content(sample), "finish_reason": _finish_reason(sample)}
            for index, sample in enumerate(samples)
        ]
        generated = sum(len(sample["generated_tokens"]) for sample in samples)
        key = digest(custom_id, [sample["generated_tokens"] for sample in samples])
        usage = {"prompt_tokens": prompt_tokens, "completion_tokens": generated}
        body = {
            "id": f"chatcmpl-{key}" if is_chat else f"cmpl-{key}",
            "object": "chat.completion" if is_chat else "text_completion",
            "created": 0,
            "model": self._model,
            "choices": choices,
            "usage": usage | {"total_tokens": prompt_tokens + generated},
        }
        return as_json(body)

    def embeddings(self, states: Sequence[ArrayLike], prompt_tokens: int, as_base64: bool = False) -> str:
        vectors = (normalized(state) for state in states)
        encoded = (base64.b64encode(row.tobytes()).decode() if as_base64 else row.tolist() for row in vectors)
        data = [{"object": "embedding", "index": index, "embedding": value} for index, value in enumerate(encoded)]
        usage = {"prompt_tokens": prompt_tokens, "total_tokens": prompt_tokens}
        return as_json({"object": "list", "data": data, "model": self._model, "usage": usage})

    def response(self, line: Line, sample: Sample, prompt_tokens: int, reasoning_tokens: int) -> str:
        """The body that answers a line for /v1/responses."""
        key, generated = digest(line.custom_id, sample["generated_tokens"]), len(sample["generated_tokens"])
        status = "completed" if sample["finish_reason"] == "stop" else "incomplete"
        calls, output = _calls(line.custom_id, sample), list[Json]()
        if sample["reasoning"] is not None:
            reasoning = {"type": "reasoning_text", "text": sample["reasoning"]}
            output.append({"type": "reasoning", "id": f"rs_{key}", "summary": [], "content": [reasoning]})
        if sample["generated_text"] or not (calls or output):
            text = {"type": "output_text", "text": sample["generated_text"], "annotations": []}
            content = [text | {"logprobs": self._logprobs(sample) or []}]
            output.append(
                {"type": "message", "id": f"msg_{key}", "role": "assistant", "status": status, "content": content}
            )
        for id, call in calls.items():
            output.append({"type": "function_call", "id": f"fc_{id}", "call_id": id, **call, "status": "completed"})

        tools, choice = read_tools(line.body.get("tools", []), "body.tools"), line.body.get("tool_choice", "auto")
        usage = {
            "input_tokens": prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": generated,
            "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
            "total_tokens": prompt_tokens + generated,
        }
        body = {
            "id": f"resp_{key}",
            "object": "response",
            "created_at": 0,
            "model": self._model,
            "status": status,
            "error": None,
            "incomplete_details": None if status == "completed" else {"reason": "max_output_tokens"},
            "output": output,
            "parallel_tool_calls": line.body.get("parallel_tool_calls", True),
            "tool_choice": choice if isinstance(choice, str) else {"type": "function", **choice["function"]},
            "tools": [{"type": "function", **tool["function"]} for tool in tools.listed] if tools else [],
            "usage": usage,
        }
        return as_json(body)

    def _chat_choice(self, custom_id: str | None, sample: Sample) -> Json:
        message = {"role": "assistant", "content": sample["generated_text"], "refusal": None, **_reasoning(sample)}
        if calls := _calls(custom_id, sample):
            message["content"] = message["content"] or None
            message["tool_calls"] = [{"id": id, "type": "function", "function": call} for id, call in calls.items()]
        content = self._logprobs(sample)
        return {"message": message, "logprobs": None if content is None else {"content": content, "refusal": None}}

    def _logprobs(self, sample: Sample) -> list[Json] | None:
        if (tokens := self._tokens(sample)) is None:
            return None
        return [
            self._entry(id, logprob) | {"top_logprobs": [self._entry(*pair) for pair in top]}
            for id, logprob, top in tokens
        ]

    def _text_choice(self, sample: Sample) -> Json:
        choice = {"text": sample["generated_text"], **_reasoning(sample)}
        if (tokens := self._tokens(sample)) is None:
            return choice | {"logprobs": None}
        candidates = ((*top, (id, logprob)) for id, logprob, top in tokens)
        logprobs = {
            "tokens": [self._text(id) for id, _, _ in tokens],
            "token_logprobs": [logprob for _, logprob, _ in tokens],
            "top_logprobs": [{self._text(id): logprob for id, logprob in pairs} for pairs in candidates],
            "text_offset": self._offsets([id for id, _, _ in tokens]),
        }
        return choice | {"logprobs": logprobs}

    def _tokens(self, sample: Sample) -> list[Token] | None:
        """The sample's tokens with their logprobs, if it has any. As at OpenAI, the end token is left out."""
        if sample.get("logprobs") is None:
            return None
        ids = sample["generated_tokens"]
        tokens = list(zip(ids, sample["logprobs"], sample.get("top_logprobs") or [()] * len(ids), strict=False))
        return tokens[:-1] if sample["finish_reason"] == "stop" and ids[-1] in self._end_tokens else tokens

    def _entry(self, token: int, logprob: float) -> Json:
        return {"token": self._text(token), "logprob": logprob, "bytes": list(self._vocabulary.piece(token))}

    def _text(self, token: int) -> str:
        return self._vocabulary.piece(token).decode(errors="backslashreplace")

    def _offsets(self, ids: list[int]) -> list[int]:
        """Where each token starts in the text, in characters."""
        vocabulary, decode = self._vocabulary, codecs.getincrementaldecoder("utf-8")("replace").decode
        pieces = [b"" if token in vocabulary.special_tokens else vocabulary.piece(token) for token in ids]
        return list(accumulate((len(decode(piece)) for piece in pieces), initial=0))[:-1]


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def digest(*values: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(values).encode())


def _reasoning(sample: Sample) -> Json:
    return {} if sample.get("reasoning") is None else {"reasoning": sample["reasoning"]}


def _calls(custom_id: str | None, sample: Sample) -> dict[str, Json]:
    """The sample's tool calls, by ids made from its content."""
    calls = enumerate(sample.get("tool_calls") or ())
    return {f"call_{digest(custom_id, sample['generated_tokens'], index)[:24]}": call for index, call in calls}


def _finish_reason(sample: Sample) -> str:
    if sample["finish_reason"] != "stop":
        return "length"  # OpenAI has no word for an answer that was cut for repeating itself
    return "tool_calls" if sample.get("tool_calls") else "stop"
