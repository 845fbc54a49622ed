"""Compiles the grammars of one task as its rows ask for them, and caches them."""

from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

from pipeline.core.notices import Notices
from pipeline.errors import RowError, suggestion
from pipeline.models.loading.checkpoint import Checkpoint
from pipeline.prompts.chat.tools import Tools
from pipeline.prompts.tokenizing.vocabulary import Vocabulary
from pipeline.tasks.constraints.json_grammar import Whitespace
from pipeline.tasks.constraints.schema.loading import Unenforceable, schema_as_text
from pipeline.tasks.tool_calls.formats import CallFormat
from pipeline.tasks.tool_calls.grammar import CallGrammar

if TYPE_CHECKING:
    from pipeline.tasks.constraints.grammar import Compiler, Grammar

CACHE_SIZE = 64


class GrammarCache:
    """Rows with equal settings get the same `Grammar` object, which lets duplicate rows merge."""

    def __init__(self, checkpoint: Checkpoint, whitespace: Whitespace, threads: int | None = None) -> None:
        """`threads` compute the masks."""
        self._checkpoint, self._whitespace, self._threads = checkpoint, whitespace, threads
        self.vocabulary = Vocabulary(checkpoint.tokenizer.backend_tokenizer)
        self._warn = warn = Notices("schemas").warn
        self.of_schema = lru_cache(CACHE_SIZE)(lambda text, lead: self.compiler.schema(text, whitespace, lead, warn))
        self.of_regex = lru_cache(CACHE_SIZE)(lambda pattern, lead: self.compiler.regex(pattern, lead))
        self.of_call = lru_cache(CACHE_SIZE)(self._of_call)

    @cached_property
    def compiler(self) -> "Compiler":
        from pipeline.tasks.constraints.grammar import Compiler  # so that other jobs never load llguidance

        return Compiler(self._checkpoint, self.vocabulary, self._threads)

    def check_call(self, call: dict[str, str], tools: Tools) -> None:
        """Raise `RowError` unless the call names one of the tools, with arguments that fit its schema."""
        name, schemas = call["name"], tools.parameters
        if name not in schemas:
            hint = suggestion(name, schemas)
            raise RowError(f"the model called {name!r:.80}, which is not a tool.{hint}".rstrip("."))
        try:
            grammar = self._of_tool(name, tools)
        except RowError as error:  # the tool's schema is invalid, and not the model's call
            self._warn(f"{error}. Its calls are not checked.")
            return
        try:
            grammar.parse(call["arguments"], None)
        except RowError as error:
            raise RowError(f"in the call of {name}, {error}") from None

    def _of_call(self, tools: Tools, format: CallFormat) -> "Grammar":
        """The grammar of a forced tool call. Raises `RowError`."""
        schemas = {name: self._of_tool(name, tools).closed_schema for name in tools.forced}
        lark = CallGrammar(format, self.vocabulary, self._whitespace).lark(schemas)
        try:
            return self.compiler.lark(lark)
        except Unenforceable as error:
            raise RowError(f"a call of {' or '.join(tools.forced)} {error}") from None

    def _of_tool(self, name: str, tools: Tools) -> "Grammar":
        try:
            return self.of_schema(schema_as_text({"type": "object"} | tools.parameters[name]), "")
        except Unenforceable as error:
            raise RowError(f"the schema of the tool {name} {error}") from None
