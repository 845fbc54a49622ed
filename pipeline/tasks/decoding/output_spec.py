"""What steers a sample, what ends it and how it is read, from its settings and from where its prompt leaves off."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, cached_property, lru_cache, partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from pipeline.core.compatibility import LEADING_SPACE
from pipeline.core.options import SamplingOptions
from pipeline.engine.constraints import Constraint
from pipeline.engine.request import StopConditions
from pipeline.errors import Refusal, RowError
from pipeline.models.loading.checkpoint import Checkpoint
from pipeline.prompts.chat import Chat, ChatSettings
from pipeline.prompts.thought_formats import THINK, ThoughtFormat
from pipeline.prompts.tokenizing.detokenizer import Detokenizer
from pipeline.prompts.tools import Tools
from pipeline.tasks.constraints.grammar_cache import REMEMBERED, Grammars
from pipeline.tasks.constraints.vocabulary import Vocabulary
from pipeline.tasks.decoding.output_bytes import Markup
from pipeline.tasks.decoding.output_parser import Reading
from pipeline.tasks.decoding.reasoning import AfterThought, Block, ThoughtBudget, Thoughts
from pipeline.tasks.tool_calls.formats import (
    BARE,
    HARMONY_CALL,
    HARMONY_CALL_HEADER,
    HERMES,
    CallFormat,
    call_format_of,
)

if TYPE_CHECKING:
    from pipeline.tasks.constraints.grammar import Grammar


class Rules(NamedTuple):
    """How one row's samples are constrained, ended and read."""

    ending: StopConditions
    constraint: Callable[[], Constraint] | None
    reading: Reading
    grammar: "Grammar | None"
    tools: Tools | None
    json_start: str  # a prefill that begins the JSON, which the sample completes
    dropped: int  # tokens at the end of the prompt that the sample writes for itself


class _Asked(NamedTuple):
    """All that the rules depend on. Rows for which it is equal share them, which lets duplicates merge."""

    schema: str | None
    regex: str | None
    stops: tuple[str, ...]
    ignore_eos: bool
    skip_special_tokens: bool
    block: Block
    budget: int | None  # of tokens for the thought
    tools: Tools | None
    continues: bool  # the answer goes on from the prompt's text, and does not start a turn
    json_start: str
    lead: str  # whitespace that the model would write before its answer
    heals: bool  # token healing: the prompt's last token is that whitespace, and the model writes it again


class Rulebook:
    """Makes the `Rules` for each row of a model step."""

    def __init__(self, sampling: SamplingOptions, checkpoint: Checkpoint, chat: Chat, reads_calls: bool) -> None:
        """Raises `Refusal`."""
        self._checkpoint, self._chat, self._reads_calls = checkpoint, chat, reads_calls
        self._vocabulary = Vocabulary(checkpoint.tokenizer.backend_tokenizer)
        self._markup = Markup(checkpoint.tokenizer.backend_tokenizer, self._vocabulary)
        self.grammars = Grammars(checkpoint, self._markup, sampling.json_whitespace or "natural")
        self._thoughts_in = cache(lambda format: Thoughts(format, checkpoint, self._markup))
        self._rules = lru_cache(REMEMBERED)(self._new_rules)
        self.thought_format: ThoughtFormat | None = None
        if sampling.reasoning is not False:
            self.thought_format = chat.thought_format or (THINK if sampling.reasoning else None)
        if self.thought_format and not self._vocabulary.is_known_kind:
            raise Refusal("Reasoning needs a byte-level or sentencepiece tokenizer. Set sampling.reasoning=false.")

    def rules(self, sampling: SamplingOptions, settings: ChatSettings, prompt: Sequence[int]) -> Rules:
        """Raises `RowError`, `Unenforceable`, or `Refusal` for a stop."""
        is_constrained = bool(sampling.json_schema or sampling.regex or (settings.tools and settings.tools.forced))
        block, budget = self._thinking(sampling, settings, prompt, is_constrained)
        # A model writes a space as the start of the next word. Left at the end of a prefill, it leads the model astray.
        has_lone_space = settings.prefill.endswith(" ") and self._vocabulary.piece(int(prompt[-1])) == b" "
        heals = has_lone_space and block is Block.CLOSED and self._joins_spaces_to_words
        json_start, lead = "", " " if heals else self._lead(sampling, settings)
        if sampling.json_schema and settings.prefill.lstrip().startswith(("{", "[")):
            json_start, lead = settings.prefill.lstrip().removesuffix(" " if heals else ""), ""
        asked = _Asked(
            schema=sampling.json_schema,
            regex=sampling.regex,
            stops=sampling.stop or (),
            ignore_eos=sampling.ignore_eos,
            skip_special_tokens=sampling.skip_special_tokens,
            block=block,
            budget=budget,
            tools=settings.tools,
            continues=settings.is_raw or settings.continues,
            json_start=json_start,
            lead=lead,
            heals=heals,
        )
        return self._rules(asked)

    def _thinking(
        self, sampling: SamplingOptions, settings: ChatSettings, prompt: Sequence[int], is_constrained: bool
    ) -> tuple[Block, int | None]:
        format, template = self.thought_format, self._chat.template
        if not format:
            return Block.CLOSED, None
        block = self._thoughts_in(format).block_after(prompt)
        if block is Block.UNOPENED and settings.continues:
            return Block.CLOSED, None
        if block is Block.UNOPENED and settings.thinking is False:
            # With no switch to tell the model, a thought that it opens is closed at once.
            may_open = (template.mentions_thoughts or sampling.reasoning) and not self._chat.has_working_switch
            if may_open or (is_constrained and format.header):
                return block, 0
            if is_constrained:
                return Block.CLOSED, None
        return block, sampling.max_reasoning_tokens

    def _lead(self, sampling: SamplingOptions, settings: ChatSettings) -> str:
        """The whitespace that a constraint must allow before the answer, since the model is used to writing it."""
        if not (sampling.regex or sampling.json_schema):
            return ""
        own, lead = self._vocabulary.leading_space.decode(), self._chat.lead(settings)
        if settings.prefill and not settings.prefill[-1].isspace():
            return " "
        return lead if lead not in ("", own) and self._chat.behaviour.has(LEADING_SPACE) else own

    def _new_rules(self, asked: _Asked) -> Rules:
        checkpoint, tools = self._checkpoint, asked.tools
        is_forced = bool(tools and tools.forced)
        call_format = self._call_format if tools and self._reads_calls else None
        grammar, lead = self._grammar(asked)
        thoughts = self._thoughts(asked.block, is_forced)
        end_tokens = frozenset() if asked.ignore_eos else checkpoint.end_tokens
        detokenizer = Detokenizer(
            checkpoint.tokenizer.backend_tokenizer, asked.stops, end_tokens, asked.skip_special_tokens, asked.continues
        )
        reading = Reading(detokenizer, self._vocabulary, thoughts, asked.block, grammar is not None, lead, call_format)

        constraint: Callable[[], Constraint] | None = grammar
        if grammar and asked.json_start:
            constraint = grammar.after(self._vocabulary.encode(asked.json_start))
        context = checkpoint.architecture.context_length
        if thoughts and asked.block is not Block.CLOSED:
            ending = StopConditions(context, end_tokens, reading.reached_stop if asked.stops else None)
            if constraint:
                constraint = partial(AfterThought, thoughts, asked.block, asked.budget, constraint)
            elif asked.budget is not None:
                constraint = partial(ThoughtBudget, thoughts, asked.block, asked.budget, bool(tools))
        else:
            ending = StopConditions(context, detokenizer.end_tokens, detokenizer.reached_stop if asked.stops else None)
            if asked.heals:
                constraint = partial(_FirstToken, self._spaced_tokens, constraint)
        return Rules(ending, constraint, reading, grammar, tools, asked.json_start, int(asked.heals))

    def _grammar(self, asked: _Asked) -> "tuple[Grammar | None, str]":
        """With the whitespace that it lets come before the answer."""
        if asked.tools and asked.tools.forced:
            return self.grammars.of_call(asked.tools, self._call_format), ""
        if asked.schema:
            return self.grammars.of_schema(asked.schema, asked.lead), asked.lead
        if not asked.regex:
            return None, asked.lead
        if asked.continues and asked.lead and not asked.heals:
            exact = self.grammars.of_regex(asked.regex, "")
            if any(map(min, exact().allowed(), self._spaced_tokens)):  # then its space is part of the match
                return exact, ""
        return self.grammars.of_regex(asked.regex, asked.lead), asked.lead

    def _thoughts(self, block: Block, forces_call: bool) -> Thoughts | None:
        """None if the sample cannot think."""
        format = self.thought_format
        if not format or (block is Block.CLOSED and not format.channel):
            return None
        if forces_call and self._call_format is HARMONY_CALL:
            format = replace(format, header=HARMONY_CALL_HEADER)
        return self._thoughts_in(format)

    @cached_property
    def _call_format(self) -> CallFormat:
        if not self._vocabulary.is_known_kind:
            raise RowError("tool calls need a byte-level or sentencepiece tokenizer")
        if not self._chat.template.shows_tools:
            return BARE
        if not (format := call_format_of(self._chat.template)):
            self._chat.notices.warn(
                "this model's way of writing a tool call is not known, so only calls in <tool_call> tags are read. "
                "Others stay in generated_text."
            )
        return format or HERMES

    @cached_property
    def _joins_spaces_to_words(self) -> bool:
        pieces = map(self._vocabulary.piece, range(len(self._spaced_tokens)))
        return self._vocabulary.is_known_kind and any(piece[:1] == b" " and piece.strip() for piece in pieces)

    @cached_property
    def _spaced_tokens(self) -> bytes:
        """A mask of the tokens that start with a space."""
        pieces = map(self._vocabulary.piece, range(self._checkpoint.architecture.vocabulary_size))
        return bytes(piece.startswith(b" ") for piece in pieces)


class _FirstToken:
    """A constraint that adds a mask for the first token to another, if there is one."""

    def __init__(self, mask: bytes, other: Callable[[], Constraint] | None) -> None:
        self._mask, self._other = mask, other() if other else None

    def allowed(self) -> bytes:
        theirs = self._other.allowed() if self._other else b""
        if not (self._mask and theirs):
            return self._mask or theirs
        return (np.frombuffer(self._mask, np.uint8) * np.frombuffer(theirs, np.uint8)).tobytes()

    def forced(self) -> list[int]:
        return self._other.forced() if self._other and not self._mask else []

    def accept(self, token: int) -> None:
        self._mask = b""
        if self._other:
            self._other.accept(token)
