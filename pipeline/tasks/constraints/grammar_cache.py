"""The grammars of one model step, compiled as its rows ask for them."""

from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Literal

from pipeline.core.notices import Notices
from pipeline.errors import RowError, suggestion
from pipeline.models.loading.checkpoint import Checkpoint
from pipeline.prompts.tools import Tools
from pipeline.tasks.constraints.schema.source import Unenforceable, schema_as_text
from pipeline.tasks.decoding.output_bytes import Markup
from pipeline.tasks.tool_calls.formats import CallFormat
from pipeline.tasks.tool_calls.grammar import CallGrammar

if TYPE_CHECKING:
    from pipeline.tasks.constraints.grammar import Compiler, Grammar

REMEMBERED = 64


class Grammars:
    """Rows with equal settings get the same object, which is what lets duplicates merge."""

    def __init__(self, checkpoint: Checkpoint, markup: Markup, whitespace: Literal["natural", "compact"]) -> None:
        self._checkpoint, self._markup, self._whitespace = checkpoint, markup, whitespace
        self._notices = Notices("schemas")
        self.of_schema = lru_cache(REMEMBERED)(self._of_schema)
        self.of_regex = lru_cache(REMEMBERED)(self._of_regex)
        self.of_call = lru_cache(REMEMBERED)(self._of_call)

    @cached_property
    def compiler(self) -> "Compiler":
        from pipeline.tasks.constraints.grammar import Compiler  # so that other jobs never load llguidance

        return Compiler(self._checkpoint, self._markup.vocabulary)

    def check_call(self, call: dict[str, str], tools: Tools) -> None:
        """Raises `RowError` unless it calls one of the tools, with arguments that fit its schema."""
        name, schemas = call["name"], tools.parameters
        if name not in schemas:
            raise RowError(
                f"the model called {name!r:.80}, which is not a tool.{suggestion(name, schemas)}".rstrip(".")
            )
        try:
            grammar = self._of_tool(name, tools)
        except RowError as error:  # the fault is not the model's
            self._notices.warn(f"{error}. Its calls are not checked.")
            return
        try:
            grammar.parse(call["arguments"], None)
        except RowError as error:
            raise RowError(f"in the call of {name}, {error}") from None

    def _of_schema(self, schema: str, lead: str) -> "Grammar":
        grammar = self.compiler.schema(schema, self._whitespace, lead)
        for warning in grammar.warnings:
            self._notices.warn(warning)
        return grammar

    def _of_regex(self, pattern: str, lead: str) -> "Grammar":
        return self.compiler.regex(pattern, lead)

    def _of_call(self, tools: Tools, format: CallFormat) -> "Grammar":
        """Raises `RowError`."""
        from pipeline.tasks.constraints.json_grammar import json_value

        schemas = {name: self._of_tool(name, tools).closed_schema for name in tools.forced}
        lark = CallGrammar(format, self._markup, lambda schema: json_value(schema, self._whitespace)).lark(schemas)
        try:
            return self.compiler.lark(lark)
        except Unenforceable as error:
            raise RowError(f"a call of {' or '.join(tools.forced)} {error}") from None

    def _of_tool(self, name: str, tools: Tools) -> "Grammar":
        try:
            return self.of_schema(schema_as_text({"type": "object"} | tools.parameters[name]), "")
        except Unenforceable as error:
            raise RowError(f"the schema of the tool {name} {error}") from None
