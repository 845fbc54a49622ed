"""How each row is to be continued, and the columns that its tokens become."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import pyarrow as pa

from pipeline.answers.combinations import conflict
from pipeline.answers.processors import Chain, UserProcessor
from pipeline.answers.reading import Reading
from pipeline.answers.row_settings import RowSettings
from pipeline.answers.schema_text import Unenforceable, read_schema
from pipeline.answers.shape import JSON, Shape, arrow_type
from pipeline.answers.thinking import AfterThought, Block, Thoughts, thinks
from pipeline.answers.vocabulary import Vocabulary
from pipeline.engine.request import Ending, Request
from pipeline.engine.steering import Constraint, Processor, Steering
from pipeline.errors import Refusal, RowError
from pipeline.models.checkpoint import Checkpoint
from pipeline.options import SamplingOptions
from pipeline.prompts.detokenizer import Detokenizer

if TYPE_CHECKING:
    from pipeline.answers.grammar import Compiler, Grammar

FIELDS = (
    pa.field("generated_text", pa.string()),
    pa.field("generated_tokens", pa.list_(pa.int32())),
    pa.field("finish_reason", pa.string()),
    pa.field("num_generated_tokens", pa.int32()),
)
LOGPROBS = pa.field("logprobs", pa.list_(pa.float32()))
TOP_LOGPROBS = pa.field("top_logprobs", pa.list_(pa.list_(pa.struct({"token": pa.int32(), "logprob": pa.float32()}))))
REASONING = pa.field("reasoning", pa.string())
REMEMBERED_GRAMMARS = 64
MOST_WARNINGS = 20  # about schemas, as every row may have its own


class Plan(NamedTuple):
    sampling: SamplingOptions
    ending: Ending
    steering: Steering
    reading: Reading
    shape: Shape | None  # of `parsed`, if the row has one
    grammar: "Grammar | None"


class Generation:
    def __init__(self, sampling: SamplingOptions, checkpoint: Checkpoint, columns: Sequence[str]) -> None:
        """`columns` are the names that a row has. Raises `Refusal`."""
        self._checkpoint = checkpoint
        self._is_speech = bool(checkpoint.family and checkpoint.family.speech)
        if problem := conflict(sampling, self._is_speech):
            raise Refusal(f"{problem}.")
        self._vocabulary = Vocabulary(checkpoint.tokenizer.backend_tokenizer)
        self._thoughts = self._open_thoughts(sampling.reasoning)
        self._row_settings = RowSettings(sampling, columns)
        self._processors = tuple(map(UserProcessor, sampling.processors or ()))
        # Rows with equal settings get the same objects, which is what lets duplicates merge.
        self._grammar = lru_cache(REMEMBERED_GRAMMARS)(self._new_grammar)
        self._rules = lru_cache(REMEMBERED_GRAMMARS)(self._new_rules)

        self._whitespace = sampling.json_whitespace or "natural"
        self._warnings: set[str] = set()
        self._schema_option = sampling.json_schema
        try:
            self._sampling = replace(sampling, json_schema=sampling.json_schema and read_schema(sampling.json_schema))
            grammar = self._grammar(self._sampling.json_schema, sampling.regex)
            if sampling.json_schema_column:
                _ = self._compiler
        except Unenforceable as error:
            raise Refusal(f"sampling.{'regex' if sampling.regex else 'json_schema'} {error}.") from None
        own_shape = grammar.shape if grammar and sampling.json_schema else None
        self._shape = JSON if sampling.json_schema_column else own_shape
        self._usual = {block: self._plan(self._sampling, block) for block in Block}

        self.columns = list(dict.fromkeys(self._row_settings.columns.values()))
        self.fields = list(FIELDS)
        self.fields += [LOGPROBS] * (sampling.logprobs is not None) + [TOP_LOGPROBS] * bool(sampling.logprobs)
        self.fields += [pa.field("parsed", arrow_type(self._shape))] if self._shape else []
        self.fields += [REASONING] * bool(self._thoughts)
        identity = {
            "sampling.json_schema": self._sampling.json_schema,
            "sampling.processors": [each.source_hash for each in self._processors],
        }
        self.identity: dict[str, Any] = {name: content for name, content in identity.items() if content}

    def plan(
        self,
        cells: Mapping[str, Any],
        prompt: Sequence[int],
        sampling: SamplingOptions | None = None,
        extra: Callable[[], Processor] | None = None,
    ) -> Plan:
        """`sampling` replaces the job's, but for its processors and reasoning. Raises `RowError`."""
        block = self._thoughts.block_after(prompt) if self._thoughts else Block.CLOSED
        if sampling and sampling.json_schema and sampling.json_schema == self._schema_option:
            sampling = replace(sampling, json_schema=self._sampling.json_schema)
        sampling = self._row_settings.apply(sampling or self._sampling, cells)
        plan = self._usual[block] if sampling is self._sampling else self._own_plan(sampling, block, cells)
        if extra:
            return plan._replace(steering=plan.steering._replace(processor=Chain((*self._processors, extra))))
        return plan

    def values(self, plan: Plan, request: Request) -> dict[str, Any]:
        """A value for each field, and for `error`."""
        tokens, top = request.generated, request.sampling.logprobs
        thought, text = (None, None) if request.error else plan.reading.texts(tokens)
        values: dict[str, Any] = {
            "generated_text": text,
            "generated_tokens": tokens,
            "finish_reason": request.finish_reason,
            "num_generated_tokens": len(tokens),
            "logprobs": None if top is None else [choice.logprob for choice in request.choices],
            "top_logprobs": [(choice.top or [])[:top] for choice in request.choices] if top else None,
            "parsed": None,
            "reasoning": thought,
            "error": request.error,
        }
        if text is not None and plan.grammar:
            try:
                _check_whole(request, in_thought=thought is not None and not text)
                values["parsed"] = plan.grammar.parse(text, plan.shape)
            except RowError as error:
                values["error"] = f"decode: {error}"
        return values

    def _own_plan(self, sampling: SamplingOptions, block: Block, cells: Mapping[str, Any]) -> Plan:
        blame = partial(self._row_settings.blame, cells=cells)
        if problem := conflict(sampling, self._is_speech):
            raise RowError(problem.replace("sampling.stop:", f"{blame('stop')}:"))
        try:
            return self._plan(sampling, block)
        except Unenforceable as error:
            raise RowError(f"{blame('regex' if sampling.regex else 'json_schema')} {error}") from None
        except Refusal as error:  # of a stop
            raise RowError(str(error).replace("sampling.stop", blame("stop"), 1)) from None

    def _plan(self, sampling: SamplingOptions, block: Block) -> Plan:
        grammar = self._grammar(sampling.json_schema, sampling.regex)
        ending, constraint, reading = self._rules(grammar, sampling.stop or (), sampling.ignore_eos, block)
        steering = Steering(constraint, Chain(self._processors) if self._processors else None)
        fits_column = grammar and sampling.json_schema and self._shape in (JSON, grammar.shape)
        return Plan(sampling, ending, steering, reading, self._shape if fits_column else None, grammar)

    def _new_rules(
        self, grammar: "Grammar | None", stops: tuple[str, ...], ignore_eos: bool, block: Block
    ) -> tuple[Ending, Callable[[], Constraint] | None, Reading]:
        checkpoint, thoughts = self._checkpoint, None if block is Block.CLOSED else self._thoughts
        end_tokens = frozenset() if ignore_eos else checkpoint.end_tokens
        detokenizer = Detokenizer(checkpoint.tokenizer.backend_tokenizer, stops, end_tokens)
        reading = Reading(detokenizer, self._vocabulary, thoughts, block, grammar is not None)
        context = checkpoint.architecture.context_length
        if thoughts:
            ending = Ending(context, end_tokens, reading.reached_stop if stops else None)
            return ending, grammar and partial(AfterThought, thoughts, block, grammar), reading
        return Ending(context, detokenizer.end_tokens, detokenizer.reached_stop if stops else None), grammar, reading

    def _new_grammar(self, schema: str | None, regex: str | None) -> "Grammar | None":
        if schema:
            grammar = self._compiler.schema(schema, self._whitespace)
            self._warn(grammar.warnings)
            return grammar
        return self._compiler.regex(regex) if regex else None

    def _warn(self, warnings: Sequence[str]) -> None:
        for warning in warnings:
            if warning not in self._warnings and len(self._warnings) < MOST_WARNINGS:
                self._warnings.add(warning)
                last = " Further warnings about schemas are not shown." if len(self._warnings) == MOST_WARNINGS else ""
                logging.getLogger("prefold").warning(f"Warning: {warning}{last}")

    @cached_property
    def _compiler(self) -> "Compiler":
        from pipeline.answers.grammar import Compiler  # so that other jobs never load llguidance

        return Compiler(self._checkpoint, self._vocabulary)

    def _open_thoughts(self, reasoning: bool | None) -> Thoughts | None:
        if not (thinks(self._checkpoint) if reasoning is None else reasoning):
            return None
        if not self._vocabulary.is_known_kind:
            raise Refusal("Reasoning needs a byte-level or sentencepiece tokenizer. Set sampling.reasoning=false.")
        return Thoughts(self._checkpoint, self._vocabulary)


def _check_whole(request: Request, in_thought: bool) -> None:
    if request.finish_reason == "stop":
        return
    part = "thought" if in_thought else "JSON" if request.sampling.json_schema else "match of the regex"
    if request.finish_reason == "repetition":
        mend = "it was caught in a loop; bound its length, or turn sampling.stop_repetition off"
    elif len(request.generated) < request.sampling.max_tokens:
        mend = "the model's context is full; shorten the prompt"
    else:
        mend = "raise sampling.max_tokens"
    raise RowError(f"the {part} was cut short after {len(request.generated)} tokens: {mend}")
