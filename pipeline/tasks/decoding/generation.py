"""Decides how each row's text is generated, and turns the generated tokens into the result's columns."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa

from pipeline.core.options import SamplingOptions
from pipeline.engine.constraints import Constraints
from pipeline.engine.request import Request
from pipeline.errors import Refusal, RowError
from pipeline.models.loading.checkpoint import Checkpoint
from pipeline.prompts.chat.formatter import Chat, ChatSettings
from pipeline.prompts.tokenized_prompt import Cells
from pipeline.tasks.constraints.grammar_cache import GrammarCache
from pipeline.tasks.constraints.schema.arrow_type import JSON, Shape, arrow_type
from pipeline.tasks.constraints.schema.loading import Unenforceable, read_schema
from pipeline.tasks.decoding.logit_processors import ProcessorChain, ProcessorFactory, source_hash
from pipeline.tasks.decoding.output_parser import ParsedOutput
from pipeline.tasks.decoding.output_spec import OutputSpec, OutputSpecFactory
from pipeline.tasks.decoding.sampling_options import RowSampling, chat_conflict, conflict
from pipeline.tasks.tool_calls.parser import parse_calls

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
    """How one row is sampled, constrained, stopped and parsed."""

    sampling: SamplingOptions
    constraints: Constraints
    output: OutputSpec
    shape: Shape | None  # the type of `parsed`, if the row has that column
    amended_prompt: tuple[int, ...] | None  # replaces the row's prompt, after token healing or restored whitespace


class Generation:
    """One task's generation settings. Unless it `finds_calls`, tool calls stay in the text. Raises `Refusal`."""

    def __init__(
        self,
        sampling: SamplingOptions,
        checkpoint: Checkpoint,
        columns: Sequence[str],
        chat: Chat,
        finds_calls: bool,
        grammars: GrammarCache,
    ) -> None:
        self._chat, self._grammars = chat, grammars
        self._is_speech = bool(checkpoint.transcription)
        if problem := conflict(sampling, self._is_speech):
            raise Refusal(f"{problem}.")
        self._outputs = OutputSpecFactory(sampling, checkpoint, chat, finds_calls, grammars)
        budget = sampling.max_reasoning_tokens
        if budget is not None and not self._outputs.reasoning_format:
            raise Refusal(
                "sampling.max_reasoning_tokens is set, but the job does not look for reasoning in the answers. "
                "Leave it out, or if the model thinks in <think> tags, set sampling.reasoning=true."
            )
        if budget is not None and budget >= sampling.max_tokens and not sampling.max_tokens_column:
            raise Refusal(
                f"sampling.max_reasoning_tokens leaves no room for an answer, since sampling.max_tokens is "
                f"{sampling.max_tokens} and includes the reasoning. Raise sampling.max_tokens."
            )
        self._row_sampling = RowSampling(sampling, columns)
        self._processors = tuple(map(ProcessorFactory, sampling.processors or ()))

        try:
            self.sampling = replace(sampling, json_schema=sampling.json_schema and read_schema(sampling.json_schema))
            if problem := chat_conflict(sampling, chat.defaults):
                raise Refusal(f"{problem}.")
            grammar = self._outputs.spec_for(self.sampling, chat.defaults, []).grammar
            if sampling.json_schema_column:
                _ = grammars.compiler  # refuse an unsuitable tokenizer now, and not row by row
        except Unenforceable as error:
            raise Refusal(f"sampling.{'regex' if sampling.regex else 'json_schema'} {error}.") from None
        except RowError as error:
            raise Refusal(f"prompt.tools: {error}.") from None
        job_shape = grammar.shape if grammar and sampling.json_schema else None
        self._shape = JSON if sampling.json_schema_column else job_shape

        self.columns = list(dict.fromkeys(self._row_sampling.columns.values()))
        optional_fields = {
            LOGPROBS: sampling.logprobs is not None,
            TOP_LOGPROBS: sampling.logprobs,
            pa.field("parsed", arrow_type(self._shape or JSON)): self._shape,
            REASONING: self._outputs.reasoning_format,
            TOOL_CALLS: finds_calls,
        }
        self.fields = [*FIELDS, *(field for field, is_wanted in optional_fields.items() if is_wanted)]
        identity = {
            "sampling.json_schema": self.sampling.json_schema,
            "sampling.processors": [source_hash(factory.target) for factory in self._processors],
        }
        self.identity: dict[str, Any] = {name: content for name, content in identity.items() if content}

    def spec_for(
        self, cells: Cells, prompt: Sequence[int], settings: ChatSettings, sampling: SamplingOptions | None = None
    ) -> GenerationSpec:
        """One row's spec. `sampling` replaces the job's, except for its processors and reasoning. Raises `RowError`."""
        sampling = self._row_sampling.apply(sampling or self.sampling, cells)
        source_of = partial(self._row_sampling.source_of, cells=cells)
        is_default = sampling is self.sampling and settings is self._chat.defaults
        if not is_default and (problem := conflict(sampling, self._is_speech) or chat_conflict(sampling, settings)):
            raise RowError(problem.replace("sampling.stop:", f"{source_of('stop')}:"))

        whole = self._chat.untrimmed(prompt, settings)
        try:
            output = self._outputs.spec_for(sampling, settings, whole)
        except Unenforceable as error:
            raise RowError(f"{source_of('regex' if sampling.regex else 'json_schema')} {error}") from None
        except Refusal as error:  # raised for an unusable stop string
            raise RowError(str(error).replace("sampling.stop", source_of("stop"), 1)) from None
        amended = None if whole is prompt and not output.dropped else tuple(whole[: len(whole) - output.dropped])
        constraints = Constraints(output.constraint, ProcessorChain(self._processors) if self._processors else None)
        fits_column = output.grammar and sampling.json_schema and self._shape in (JSON, output.grammar.shape)
        return GenerationSpec(sampling, constraints, output, self._shape if fits_column else None, amended)

    def values(self, spec: GenerationSpec, request: Request) -> dict[str, Any]:
        """The value of each of `fields`, and of `error`, for one finished request."""
        tokens, top = request.generated, request.sampling.logprobs
        output = spec.output
        parts = None if request.error else output.parser.parts(tokens)
        values: dict[str, Any] = {
            "generated_text": parts and parts.answer,
            "generated_tokens": tokens,
            "finish_reason": request.finish_reason,
            "num_generated_tokens": len(tokens),
            "logprobs": None if top is None else [sampled.logprob for sampled in request.outputs],
            "top_logprobs": [(sampled.top or [])[:top] for sampled in request.outputs] if top else None,
            "parsed": None,
            "reasoning": parts and parts.reasoning,
            "tool_calls": None,
            "error": request.error,
        }
        if not parts:
            return values
        if parts.calls:  # keep the calls in the text, in case they cannot be parsed
            values["generated_text"] = "\n".join(filter(None, (parts.answer, *parts.calls)))
        try:
            _check_complete(request, parts, output)
            if output.tools and (format := output.parser.call_format):
                calls = [call for block in parts.calls for call in parse_calls(format, block, output.tools.parameters)]
                values |= {"generated_text": parts.answer, "tool_calls": calls}
                for call in calls:
                    self._grammars.check_call(call, output.tools)
            elif output.grammar:
                values["parsed"] = output.grammar.parse(output.json_start + parts.answer, spec.shape)
        except RowError as error:
            values["error"] = f"decode: {error}"
        return values


def _check_complete(request: Request, parts: ParsedOutput, output: OutputSpec) -> None:
    """Raise `RowError` if the sample ended inside its reasoning, or before the end of its JSON, match or call."""
    has_answer = parts.answer or parts.calls
    if request.finish_reason == "stop":
        if parts.in_reasoning and not has_answer:
            raise RowError("the model ended its turn inside its thought, with no answer; try prompt.thinking=false")
        return
    if parts.in_reasoning or (parts.has_markup and not has_answer):
        part = "thought" if parts.reasoning is not None else "answer"
    elif parts.calls or (output.tools and output.tools.forced):
        part = "tool call"
    elif output.grammar:
        part = "JSON" if request.sampling.json_schema else "match of the regex"
    else:
        return
    if request.finish_reason == "repetition":
        hint = "it was caught in a loop; bound its length, or turn sampling.stop_repetition off"
    elif len(request.generated) < request.sampling.max_tokens:
        hint = "the model's context is full; shorten the prompt"
    else:
        hint = "raise sampling.max_tokens"
    if part == "thought":
        hint += ", bound the thought with sampling.max_reasoning_tokens, or set prompt.thinking=false"
    raise RowError(f"the {part} was cut short after {len(request.generated)} tokens: {hint}")
