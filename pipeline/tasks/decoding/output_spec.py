"""Builds the constraint, the stop conditions and the parser for a row's output, from its options and its prompt."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, cached_property, lru_cache, partial
from typing import TYPE_CHECKING, NamedTuple

from pipeline.core.compatibility import LEADING_SPACE
from pipeline.core.masks import both, forbids_all, packed
from pipeline.core.options import SamplingOptions
from pipeline.core.step import Mask
from pipeline.engine.constraints import Constraint
from pipeline.engine.params import StopConditions
from pipeline.errors import Refusal, RowError
from pipeline.models.loading.checkpoint import Checkpoint
from pipeline.prompts.chat.formatter import Chat, ChatSettings
from pipeline.prompts.chat.reasoning_formats import THINK, ReasoningFormat
from pipeline.prompts.chat.tools import Tools
from pipeline.prompts.tokenizing.detokenizer import Detokenizer
from pipeline.tasks.constraints.grammar_cache import CACHE_SIZE, GrammarCache
from pipeline.tasks.decoding.output_parser import OutputParser
from pipeline.tasks.decoding.reasoning import Phase, ReasoningBudget, ReasoningTokens, ReasonThenAnswer
from pipeline.tasks.tool_calls import formats

if TYPE_CHECKING:
    from pipeline.tasks.constraints.grammar import Grammar


class OutputSpec(NamedTuple):
    """How one row's samples are constrained, stopped and parsed."""

    stop_conditions: StopConditions
    constraint: Callable[[], Constraint] | None
    parser: OutputParser
    grammar: "Grammar | None"
    tools: Tools | None
    json_start: str  # a prefill that begins the JSON, which the sample completes
    dropped: int  # tokens that token healing takes off the end of the prompt


class _Key(NamedTuple):
    """All that an `OutputSpec` depends on. Rows with equal keys share one, which lets duplicate rows merge."""

    schema: str | None
    regex: str | None
    stops: tuple[str, ...]
    ignore_eos: bool
    skip_special_tokens: bool
    phase: Phase
    budget: int | None  # of reasoning tokens
    tools: Tools | None
    continues: bool  # the answer continues the prompt's text, and does not start a turn
    json_start: str
    lead: str  # whitespace that the model would write before its answer
    heals: bool  # token healing: the prompt's last token is that whitespace, and the model writes it again


class OutputSpecFactory:
    """Makes and caches the `OutputSpec` of each row of one task. Raises `Refusal` for an unsuitable tokenizer."""

    def __init__(
        self, sampling: SamplingOptions, checkpoint: Checkpoint, chat: Chat, finds_calls: bool, grammars: GrammarCache
    ) -> None:
        self._checkpoint, self._chat, self._finds_calls = checkpoint, chat, finds_calls
        self._grammars, self._vocabulary = grammars, grammars.vocabulary
        self._tags_of = cache(lambda format: ReasoningTokens(format, checkpoint, self._vocabulary))
        self._cached = lru_cache(CACHE_SIZE)(self._new_spec)
        self.reasoning_format: ReasoningFormat | None = None
        if sampling.reasoning is not False:
            self.reasoning_format = chat.reasoning_format or (THINK if sampling.reasoning else None)
        if self.reasoning_format and not self._vocabulary.is_known_kind:
            raise Refusal("Reasoning needs a byte-level or sentencepiece tokenizer. Set sampling.reasoning=false.")

    def spec_for(self, sampling: SamplingOptions, settings: ChatSettings, prompt: Sequence[int]) -> OutputSpec:
        """One row's spec. Raises `RowError`, `Unenforceable` for a schema or regex, or `Refusal` for a stop string."""
        is_constrained = bool(sampling.json_schema or sampling.regex or (settings.tools and settings.tools.forced))
        phase, budget = self._reasoning_start(sampling, settings, prompt, is_constrained)
        # A model writes a space as the start of the next word, so a lone space at the end of a prefill misleads it.
        has_lone_space = settings.prefill.endswith(" ") and self._vocabulary.piece(int(prompt[-1])) == b" "
        heals = has_lone_space and phase is Phase.ANSWER and self._joins_spaces_to_words
        json_start, lead = "", " " if heals else self._lead(sampling, settings)
        if sampling.json_schema and settings.prefill.lstrip().startswith(("{", "[")):
            json_start, lead = settings.prefill.lstrip().removesuffix(" " if heals else ""), ""
        key = _Key(
            schema=sampling.json_schema,
            regex=sampling.regex,
            stops=sampling.stop or (),
            ignore_eos=sampling.ignore_eos,
            skip_special_tokens=sampling.skip_special_tokens,
            phase=phase,
            budget=budget,
            tools=settings.tools,
            continues=settings.is_raw or settings.continues,
            json_start=json_start,
            lead=lead,
            heals=heals,
        )
        return self._cached(key)

    def _reasoning_start(
        self, sampling: SamplingOptions, settings: ChatSettings, prompt: Sequence[int], is_constrained: bool
    ) -> tuple[Phase, int | None]:
        """The phase in which the sample starts, and its budget of reasoning tokens."""
        format, template = self.reasoning_format, self._chat.template
        if not format:
            return Phase.ANSWER, None
        phase = self._tags_of(format).phase_after(prompt)
        if phase is Phase.START and settings.continues:
            return Phase.ANSWER, None
        if phase is Phase.START and settings.thinking is False:
            # If the template cannot turn thinking off, a budget of 0 closes any reasoning that the model opens.
            # A follow-up cannot use the template's switch, as that may act on the system turn.
            has_switch = template.thinking_switch and not self._chat.is_follow_up
            may_open = (template.mentioned_format or sampling.reasoning) and not has_switch
            if may_open or (is_constrained and format.header):
                return phase, 0
            if is_constrained:
                return Phase.ANSWER, None
        return phase, sampling.max_reasoning_tokens

    def _lead(self, sampling: SamplingOptions, settings: ChatSettings) -> str:
        """The whitespace that a constraint must allow before the answer, since the model is used to writing it."""
        if not (sampling.regex or sampling.json_schema):
            return ""
        default, lead = self._vocabulary.leading_space.decode(), self._chat.leading_space(settings)
        if settings.prefill and not settings.prefill[-1].isspace():
            return " "
        return lead if lead not in ("", default) and self._chat.behaviour.has(LEADING_SPACE) else default

    def _new_spec(self, key: _Key) -> OutputSpec:
        checkpoint, tools = self._checkpoint, key.tools
        call_format = self._call_format if tools and self._finds_calls else None
        grammar, lead = self._grammar(key)
        format = self.reasoning_format
        if format and tools and tools.forced and self._call_format is formats.RECIPIENT_CALL:
            format = replace(format, header=formats.RECIPIENT_CALL_HEADER)
        tags = self._tags_of(format) if format and (key.phase is not Phase.ANSWER or format.channel) else None
        end_tokens = frozenset() if key.ignore_eos else checkpoint.end_tokens
        detokenizer = Detokenizer(
            checkpoint.tokenizer.backend_tokenizer, key.stops, end_tokens, key.skip_special_tokens, key.continues
        )
        parser = OutputParser(detokenizer, self._vocabulary, tags, key.phase, grammar is not None, lead, call_format)

        constraint: Callable[[], Constraint] | None = grammar
        if grammar and key.json_start:
            constraint = grammar.after(self._vocabulary.encode(key.json_start))
        if tags and key.phase is not Phase.ANSWER:
            reached_stop = parser.reached_stop
            if constraint:
                constraint = partial(ReasonThenAnswer, tags, key.phase, key.budget, constraint)
            elif key.budget is not None:
                constraint = partial(ReasoningBudget, tags, key.phase, key.budget, bool(tools))
        else:
            end_tokens, reached_stop = detokenizer.end_tokens, detokenizer.reached_stop
            if key.heals:
                constraint = partial(_FirstTokenMask, self._space_mask, constraint)
        stop = StopConditions(checkpoint.architecture.context_length, end_tokens, reached_stop if key.stops else None)
        return OutputSpec(stop, constraint, parser, grammar, tools, key.json_start, int(key.heals))

    def _grammar(self, key: _Key) -> "tuple[Grammar | None, str]":
        """The answer's grammar, if it has one, and the whitespace that may come before the answer."""
        if key.tools and key.tools.forced:
            return self._grammars.of_call(key.tools, self._call_format), ""
        if key.schema:
            return self._grammars.of_schema(key.schema, key.lead), key.lead
        if not key.regex:
            return None, key.lead
        if key.continues and key.lead and not key.heals:
            exact = self._grammars.of_regex(key.regex, "")
            if not forbids_all(both(bytes(exact().allowed()), self._space_mask)):  # the regex allows a leading space
                return exact, ""
        return self._grammars.of_regex(key.regex, key.lead), key.lead

    @cached_property
    def _call_format(self) -> formats.CallFormat:
        if not self._vocabulary.is_known_kind:
            raise RowError("tool calls need a byte-level or sentencepiece tokenizer")
        if not self._chat.template.shows_tools:
            return formats.BARE_JSON
        if not (format := formats.call_format_of(self._chat.template)):
            self._chat.notices.warn(
                "this model's way of writing a tool call is not known, so only calls in <tool_call> tags are read. "
                "Others stay in generated_text."
            )
        return format or formats.JSON_IN_TAGS

    @cached_property
    def _joins_spaces_to_words(self) -> bool:
        pieces = map(self._vocabulary.piece, range(self._checkpoint.architecture.vocabulary_size))
        return self._vocabulary.is_known_kind and any(piece[:1] == b" " and piece.strip() for piece in pieces)

    @cached_property
    def _space_mask(self) -> bytes:
        """A mask of the tokens that start with a space."""
        pieces = map(self._vocabulary.piece, range(self._checkpoint.architecture.vocabulary_size))
        return packed(piece.startswith(b" ") for piece in pieces)


class _FirstTokenMask:
    """A constraint that masks the first token, on top of another constraint if there is one."""

    def __init__(self, mask: bytes, other: Callable[[], Constraint] | None) -> None:
        self._mask, self._other = mask, other() if other else None

    def allowed(self) -> Mask:
        other = self._other.allowed() if self._other else b""
        return both(self._mask, bytes(other)) if self._mask else other

    def forced(self) -> list[int]:
        return self._other.forced() if self._other and not self._mask else []

    def accept(self, token: int) -> None:
        self._mask = b""
        if self._other:
            self._other.accept(token)
