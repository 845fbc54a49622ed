"""The Lark grammar of a forced tool call, in the format that the model was trained to write."""

import json
from collections.abc import Mapping
from typing import Any

from pipeline.prompts.tokenizing.vocabulary import Vocabulary
from pipeline.tasks.constraints.json_grammar import Whitespace, json_value
from pipeline.tasks.constraints.schema.keywords import constants_of
from pipeline.tasks.tool_calls.formats import CallFormat, fill
from pipeline.tasks.tool_calls.parser import alternatives, needs_quotes, types_of

Schema = dict[str, Any]


class CallGrammar:
    def __init__(self, format: CallFormat, vocabulary: Vocabulary, whitespace: Whitespace) -> None:
        self._format, self._vocabulary, self._whitespace = format, vocabulary, whitespace
        self._rules: list[str] = []

    def lark(self, schemas: Mapping[str, Schema]) -> str:
        """The grammar for one call of any of these tools. Their schemas must be closed, by `close_objects`."""
        format, calls = self._format, []
        before, _, after = format.call.partition("ARGUMENTS")
        for name, schema in schemas.items():
            head, tail = format.opening + fill(before, NAME=name), after + format.closing
            arguments = self._arguments(schema) if format.argument else self._rule(json_value(schema, self._whitespace))
            calls.append(f"{self._literal(head)} {arguments} {self._literal(tail)}")
        return "\n".join([f"start: {' | '.join(calls)}", *self._rules])

    def _arguments(self, root: Schema) -> str:
        """A rule for arguments written one by one, in the schema's order. Optional ones may be left out."""
        options = []
        for schema in alternatives(root, root) or [{}]:
            from_first = from_later = '""'  # the arguments from here on, without and with one before them
            separator = self._literal(self._format.separator)
            listed = dict.fromkeys(schema.get("required", ()), {}) | schema.get("properties", {})  # noqa: RUF024
            for key in reversed([*dict.fromkeys([*schema.get("properties", ()), *listed])]):
                if listed[key] is False:
                    continue
                argument, is_required = self._argument(key, listed[key], root), key in schema.get("required", ())
                from_first = self._rule(f"{argument} {from_later}" + ("" if is_required else f" | {from_first}"))
                from_later = self._rule(f"({separator} {argument}){'' if is_required else '?'} {from_later}")
            options.append(from_first)
        return self._rule(" | ".join(options))

    def _argument(self, key: str, schema: Schema, root: Schema) -> str:
        """A rule for one argument. A string is bare text if the format allows that, and any other value is JSON."""
        branches = alternatives(schema, root) or [{}]
        texts = [branch for branch in branches if "string" in (types_of(branch) or {"string"})]
        if not self._format.text_argument or not texts or any(map(needs_quotes, texts)):
            before, after = self._format.argument.split("VALUE")
            value = self._rule(json_value(schema | {"$defs": root["$defs"]}, self._whitespace))
            is_boolean = any(branch.get("type") == "boolean" and constants_of(branch) is None for branch in branches)
            if is_boolean and self._format.syntax != "bare_keys":  # many templates print a boolean as Python does
                value = self._rule(f'{value} | "True" | "False"')
            return self._rule(f"{self._literal(fill(before, KEY=key))} {value} {self._literal(after)}")
        options = [self._text_argument(key, texts)]
        if any("null" in types_of(branch) for branch in branches):
            options.append(self._literal(fill(self._format.argument, KEY=key, VALUE="null")))
        return self._rule(" | ".join(options))

    def _text_argument(self, key: str, branches: list[Schema]) -> str:
        before, after = self._format.text_argument.split("VALUE")
        free_of_tag = f"~(/(?s:.*)/ {json.dumps(after.strip())} /(?s:.*)/)"
        text = " | ".join(_text_terminal(branch, free_of_tag) for branch in branches)
        # The lexer never backs up, so the text that follows the value is part of its terminal.
        following = self._vocabulary.split_tags(after)
        suffix = json.dumps(following.pop(0)) if following and isinstance(following[0], str) else ""
        terminal = self._rule(f"({text}) {suffix}", prefix="TEXT")
        return f"{self._literal(fill(before, KEY=key))} {terminal} {self._sequence(following)}"

    def _rule(self, expression: str, prefix: str = "rule") -> str:
        """Add a rule and return its name. To Lark, one whose name is in capitals is a terminal."""
        name = f"{prefix}{len(self._rules)}"
        self._rules.append(f"{name}: {expression}")
        return name

    def _literal(self, text: str) -> str:
        return self._sequence(self._vocabulary.split_tags(text))

    def _sequence(self, parts: list[int | str]) -> str:
        return " ".join(f"<[{part}]>" if isinstance(part, int) else json.dumps(part) for part in parts)


def _text_terminal(branch: Schema, free_of_tag: str) -> str:
    """A Lark terminal for the bare text that a string schema allows."""
    if (constants := constants_of(branch)) is not None:
        return " | ".join(json.dumps(constant) for constant in constants if isinstance(constant, str))
    return f"(/(?s:.{{{branch.get('minLength', 0)},{branch.get('maxLength', '')}}})/ & {free_of_tag})"
