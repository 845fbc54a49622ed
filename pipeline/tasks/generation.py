"""How each row is to be continued, and the columns that its tokens become."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa

from pipeline.core.options import PromptOptions, SamplingOptions
from pipeline.engine.constraints import Constraints, Processor
from pipeline.engine.request import Request, StopConditions
from pipeline.errors import Refusal, RowError
from pipeline.models.loading.checkpoint import Checkpoint
from pipeline.prompts.chat import Chat, ChatSettings
from pipeline.tasks.constraints.schema.arrow_type import JSON, Shape, arrow_type
from pipeline.tasks.constraints.schema.source import Unenforceable, read_schema
from pipeline.tasks.decoding.option_conflicts import chat_conflict, conflict
from pipeline.tasks.decoding.output_parser import Parts, Reading
from pipeline.tasks.decoding.output_spec import Rulebook, Rules
from pipeline.tasks.decoding.row_sampling import RowSettings
from pipeline.tasks.processors import Chain, UserProcessor
from pipeline.tasks.tool_calls.parser import read_calls

FIELDS = (
    pa.field("generated_text", pa.string()),
    pa.field("generated_tokens", pa.list_(pa.int32())),
    pa.field("finish_reason", pa.string()),
    pa.field("num_generated_tokens", pa.int32()),
)
LOGPROBS = pa.field("logprobs", pa.list_(pa.float32()))
TOP_LOGPROBS = pa.field("top_logprobs", pa.list_(pa.list_(pa.struct({"token": pa.int32(), "logprob": pa.float32()}))))
REASONING = pa.field("reasoning", pa.string())
TOOL_CALLS = pa.field("tool_calls", pa.list_(pa.struct({"name": pa.string(), "arguments": pa.string()})))


class GenerationSpec(NamedTuple):
    sampling: SamplingOptions
    constraints: Constraints
    rules: Rules
    shape: Shape | None  # of `parsed`, if the row has one
    amended_prompt: tuple[int, ...] | None  # if the sample goes on from other tokens than the row's prompt

    @property
    def stop_conditions(self) -> StopConditions:
        return self.rules.ending

    @property
    def parser(self) -> Reading:
        return self.rules.reading

    @property
    def ending(self) -> StopConditions:
        return self.rules.ending

    @property
    def reading(self) -> Reading:
        return self.rules.reading


Plan = GenerationSpec


class Generation:
    def __init__(
        self,
        sampling: SamplingOptions,
        checkpoint: Checkpoint,
        columns: Sequence[str],
        chat: Chat | None = None,
        reads_calls: bool = False,
    ) -> None:
        """`columns` are the names that a row has. Unless it `reads_calls`, they stay in the text. Raises `Refusal`."""
        self._chat = chat = chat or Chat(PromptOptions(), checkpoint)
        self._is_speech = bool(checkpoint.family and checkpoint.family.speech)
        if problem := conflict(sampling, self._is_speech):
            raise Refusal(f"{problem}.")
        self._rulebook = Rulebook(sampling, checkpoint, chat, reads_calls)
        self._check_budget(sampling)
        self._row_settings = RowSettings(sampling, columns)
        self._processors = tuple(map(UserProcessor, sampling.processors or ()))

        self._schema_option = sampling.json_schema
        try:
            self._sampling = replace(sampling, json_schema=sampling.json_schema and read_schema(sampling.json_schema))
            if problem := chat_conflict(sampling, chat.usual):
                raise Refusal(f"{problem}.")
            grammar = self._rulebook.rules(self._sampling, chat.usual, []).grammar
            if sampling.json_schema_column:
                _ = self._rulebook.grammars.compiler
        except Unenforceable as error:
            raise Refusal(f"sampling.{'regex' if sampling.regex else 'json_schema'} {error}.") from None
        except RowError as error:
            raise Refusal(f"prompt.tools: {error}.") from None
        own_shape = grammar.shape if grammar and sampling.json_schema else None
        self._shape = JSON if sampling.json_schema_column else own_shape

        self.columns = list(dict.fromkeys(self._row_settings.columns.values()))
        self.fields = list(FIELDS)
        self.fields += [LOGPROBS] * (sampling.logprobs is not None) + [TOP_LOGPROBS] * bool(sampling.logprobs)
        self.fields += [pa.field("parsed", arrow_type(self._shape))] if self._shape else []
        self.fields += [REASONING] if self._rulebook.thought_format else []
        self.fields += [TOOL_CALLS] if reads_calls else []
        identity = {
            "sampling.json_schema": self._sampling.json_schema,
            "sampling.processors": [each.source_hash for each in self._processors],
        }
        self.identity: dict[str, Any] = {name: content for name, content in identity.items() if content}

    def spec_for(
        self,
        cells: Mapping[str, Any],
        prompt: Sequence[int],
        sampling: SamplingOptions | None = None,
        settings: ChatSettings | None = None,
    ) -> GenerationSpec:
        """`sampling` replaces the job's, but for its processors and reasoning. Raises `RowError`."""
        if sampling and sampling.json_schema and sampling.json_schema == self._schema_option:
            sampling = replace(sampling, json_schema=self._sampling.json_schema)
        sampling, settings = self._row_settings.apply(sampling or self._sampling, cells), settings or self._chat.usual
        whole = self._chat.untrimmed(prompt, settings)
        rules = self._rules(sampling, settings, whole, cells)
        amended = None if whole is prompt and not rules.dropped else tuple(whole[: len(whole) - rules.dropped])
        constraints = Constraints(rules.constraint, Chain(self._processors) if self._processors else None)
        fits_column = rules.grammar and sampling.json_schema and self._shape in (JSON, rules.grammar.shape)
        return GenerationSpec(sampling, constraints, rules, self._shape if fits_column else None, amended)

    plan = spec_for

    def with_processor(self, spec: GenerationSpec, extra: Callable[[], Processor]) -> GenerationSpec:
        return spec._replace(constraints=spec.constraints._replace(processor=Chain((*self._processors, extra))))

    def values(self, spec: GenerationSpec, request: Request) -> dict[str, Any]:
        """A value for each field, and for `error`."""
        tokens, top = request.generated, request.sampling.logprobs
        parts = None if request.error else spec.parser.parts(tokens)
        values: dict[str, Any] = {
            "generated_text": parts and parts.answer,
            "generated_tokens": tokens,
            "finish_reason": request.finish_reason,
            "num_generated_tokens": len(tokens),
            "logprobs": None if top is None else [choice.logprob for choice in request.choices],
            "top_logprobs": [(choice.top or [])[:top] for choice in request.choices] if top else None,
            "parsed": None,
            "reasoning": parts and parts.thought,
            "tool_calls": None,
            "error": request.error,
        }
        if parts:
            try:
                self._read(spec, request, parts, values)
            except RowError as error:
                values["error"] = f"decode: {error}"
        return values

    def _read(self, spec: GenerationSpec, request: Request, parts: Parts, values: dict[str, Any]) -> None:
        """Adds `parsed` or `tool_calls` to the values. Raises `RowError` for an answer that is not whole and valid."""
        rules, format = spec.rules, spec.parser.call_format
        if parts.calls:  # so that a call which cannot be read is not lost
            values["generated_text"] = "\n".join(filter(None, (parts.answer, *parts.calls)))
        _check_whole(request, parts, rules)
        if rules.tools and format:
            calls = [call for block in parts.calls for call in read_calls(format, block, rules.tools.parameters)]
            values |= {"generated_text": parts.answer, "tool_calls": calls}
            for call in calls:
                self._rulebook.grammars.check_call(call, rules.tools)
        elif rules.grammar:
            values["parsed"] = rules.grammar.parse(rules.json_start + parts.answer, spec.shape)

    def _rules(
        self, sampling: SamplingOptions, settings: ChatSettings, prompt: Sequence[int], cells: Mapping[str, Any]
    ) -> Rules:
        blame = partial(self._row_settings.blame, cells=cells)
        is_usual = sampling is self._sampling and settings is self._chat.usual
        if not is_usual and (problem := conflict(sampling, self._is_speech) or chat_conflict(sampling, settings)):
            raise RowError(problem.replace("sampling.stop:", f"{blame('stop')}:"))
        try:
            return self._rulebook.rules(sampling, settings, prompt)
        except Unenforceable as error:
            raise RowError(f"{blame('regex' if sampling.regex else 'json_schema')} {error}") from None
        except Refusal as error:  # of a stop
            raise RowError(str(error).replace("sampling.stop", blame("stop"), 1)) from None

    def _check_budget(self, sampling: SamplingOptions) -> None:
        if sampling.max_reasoning_tokens is None:
            return
        if not self._rulebook.thought_format:
            raise Refusal(
                "sampling.max_reasoning_tokens is set, and no thought is looked for in this model's answers. "
                "Leave it out, or if the model thinks in <think> tags, set sampling.reasoning=true."
            )
        if sampling.max_reasoning_tokens >= sampling.max_tokens and not sampling.max_tokens_column:
            raise Refusal(
                f"sampling.max_reasoning_tokens leaves no room for an answer, since sampling.max_tokens is "
                f"{sampling.max_tokens} and counts the thought too. Raise that."
            )


def _check_whole(request: Request, parts: Parts, rules: Rules) -> None:
    """Raises `RowError` if the sample ended in its thought, or short of the end of its JSON, match or call."""
    is_in_thought = parts.is_thinking or (parts.has_markup and not (parts.answer or parts.calls))
    if request.finish_reason == "stop":
        if parts.is_thinking and not (parts.answer or parts.calls):
            raise RowError("the model ended its turn inside its thought, with no answer; try prompt.thinking=false")
        return
    if is_in_thought:
        part = "thought" if parts.thought is not None else "answer"
    elif parts.calls or (rules.tools and rules.tools.forced):
        part = "tool call"
    elif rules.grammar:
        part = "JSON" if request.sampling.json_schema else "match of the regex"
    else:
        return
    if request.finish_reason == "repetition":
        mend = "it was caught in a loop; bound its length, or turn sampling.stop_repetition off"
    elif len(request.generated) < request.sampling.max_tokens:
        mend = "the model's context is full; shorten the prompt"
    else:
        mend = "raise sampling.max_tokens"
    if part == "thought":
        mend += ", bound the thought with sampling.max_reasoning_tokens, or set prompt.thinking=false"
    raise RowError(f"the {part} was cut short after {len(request.generated)} tokens: {mend}")
