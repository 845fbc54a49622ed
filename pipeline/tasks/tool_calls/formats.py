"""How each family of models writes a tool call, and which of these a chat template uses."""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from pipeline.prompts.chat_template import TOOL, TRIAL_ARGUMENTS, ChatTemplate
from pipeline.prompts.thought_formats import HARMONY
from pipeline.prompts.tools import NAME

_PLACEHOLDER = re.compile("(NAME|ARGUMENTS|KEY|VALUE)")


@dataclass(frozen=True)
class CallFormat:
    """A block of calls is `opening`, a `call` for each, and `closing`. Words in capitals stand for their content."""

    syntax: Literal["object", "json", "gemma", "tags", "python"]
    opening: str
    call: str
    closing: str = ""
    # Where ARGUMENTS are not one JSON object: one with a JSON value, one with bare text, and what divides them.
    argument: str = ""
    text_argument: str = ""
    separator: str = ""

    @cached_property
    def pattern(self) -> re.Pattern[bytes]:
        """Matches a block, even one that is cut short. Its group is the calls."""
        opening, closing = re.escape(self.opening.strip()), re.escape(self.closing.strip())
        if not opening:  # only the start of the reply tells such a call from other JSON
            start = r'\{\s*(?:"type":\s*"function",\s*)?"name":\s*"[^"]*",\s*"(?:parameters|arguments)"'
            return re.compile(rf"((?<=<\|python_tag\|>).*|(?:\A|(?<=>))\s*{start}.*)".encode(), re.DOTALL)
        if self is HARMONY_CALL:  # a message whose header names a recipient
            header = r"(?:\A|<\|start\|>assistant|<\|channel\|>\w+)\s*to=(?:functions\.)?"
            return re.compile(rf"{header}(.*?)(?:<\|(?:call|end)\|>|\Z)".encode(), re.DOTALL)
        return re.compile(rf"{opening}(.*?)(?:{closing or f'(?={opening})'}|\Z)".encode(), re.DOTALL)


def pieces(layout: str) -> list[str]:
    """Its literal text and its placeholders, in turn."""
    return _PLACEHOLDER.split(layout)


def fill(layout: str, **contents: str) -> str:
    return _PLACEHOLDER.sub(lambda placeholder: contents[placeholder[0]], layout)


def layout_pattern(layout: str) -> str:
    """A regex with a group for each placeholder. Models are careless of the whitespace around tags."""
    groups = {"NAME": rf"\s*({NAME})\s*", "KEY": r"([^<>\n]*?)", "ARGUMENTS": "(.*?)", "VALUE": "(.*?)"}
    parts = pieces(layout)
    return "".join(
        groups[part] if at % 2 else r"\s*".join(map(re.escape, part.split())) for at, part in enumerate(parts)
    )


def _tagged(opening: str, call: str, closing: str, argument: str, text_argument: str = "") -> CallFormat:
    return CallFormat("tags", opening, call, closing, argument, text_argument or argument)


def _deepseek(call: str) -> CallFormat:
    begin, end, all_begin, all_end = (
        _wide(f"<|tool_{tag}|>") for tag in ("call_begin", "call_end", "calls_begin", "calls_end")
    )
    return CallFormat("json", all_begin, begin + call.replace("|", _wide("<|tool_sep|>")) + end, all_end)


def _wide(text: str) -> str:
    """DeepSeek's tags are spelled with look-alikes of these two."""
    return text.replace("|", "\N{FULLWIDTH VERTICAL LINE}").replace("_", "\N{LOWER ONE EIGHTH BLOCK}")


HERMES = CallFormat("object", "<tool_call>\n", '{"name": "NAME", "arguments": ARGUMENTS}', "\n</tool_call>")
BARE = CallFormat("object", "", '{"name": "NAME", "arguments": ARGUMENTS}')
HARMONY_CALL = CallFormat("json", " to=functions.", "NAME <|constrain|>json<|message|>ARGUMENTS")
HARMONY_CALL_HEADER = "<|channel|>commentary"

_FORMATS = (
    HERMES,  # Qwen2.5, Qwen3, SmolLM3, Granite 4
    _tagged(  # Qwen3.5, Qwen3-Coder, Nemotron
        "<tool_call>\n",
        "<function=NAME>\nARGUMENTS</function>",
        "\n</tool_call>",
        "<parameter=KEY>\nVALUE\n</parameter>\n",
    ),
    *(  # GLM
        _tagged(
            "<tool_call>",
            f"NAME{gap}ARGUMENTS",
            "</tool_call>",
            f"<arg_key>KEY</arg_key>{gap}<arg_value>VALUE</arg_value>{gap}",
        )
        for gap in ("", "\n")
    ),
    CallFormat(
        "gemma", "<|tool_call>", "call:NAME{ARGUMENTS}", "<tool_call|>", "KEY:VALUE", 'KEY:<|"|>VALUE<|"|>', ","
    ),
    CallFormat("json", "[TOOL_CALLS]", "NAME[ARGS]ARGUMENTS"),  # Mistral
    *(CallFormat("object", f"[TOOL_CALLS]{gap}", '[{"name": "NAME", "arguments": ARGUMENTS}]') for gap in ("", " ")),
    CallFormat("python", "<|tool_call_start|>", "[NAME(ARGUMENTS)]", "<|tool_call_end|>", "KEY=VALUE", separator=", "),
    CallFormat("python", "<function_calls>", "NAME(ARGUMENTS)", "</function_calls>", "KEY=VALUE", separator=", "),
    _deepseek("function|NAME\n```json\nARGUMENTS\n```"),
    _deepseek("NAME|ARGUMENTS"),
    _tagged(  # DeepSeek V4
        *map(
            _wide, ("<|DSML| calls>\n", '<|DSML| invoke name="NAME">\nARGUMENTS</|DSML| invoke>', "\n</|DSML| calls>")
        ),
        *(
            _wide(f'<|DSML| parameter name="KEY" string="{flag}">VALUE</|DSML| parameter>\n')
            for flag in ("false", "true")
        ),
    ),
    CallFormat("object", "", '{"name": "NAME", "parameters": ARGUMENTS}'),  # Llama 3
)


def call_format_of(template: ChatTemplate) -> CallFormat | None:
    """The one in which the template writes a trial call."""
    if template.thought_format is HARMONY:  # whose template and model order a header differently
        return HARMONY_CALL
    written = (template.trial_call(TRIAL_ARGUMENTS) or template.trial_call(json.dumps(TRIAL_ARGUMENTS))).replace(
        "'", '"'
    )
    return next((format for format in _FORMATS if _trial_start(format) in written), None)


def _trial_start(format: CallFormat) -> str:
    """The trial call, up to the end of its arguments."""
    arguments = json.dumps(TRIAL_ARGUMENTS)
    if format.argument:
        arguments = format.separator.join(
            fill(format.text_argument, KEY=key, VALUE=str(value))
            if isinstance(value, str) and format.text_argument
            else fill(format.argument, KEY=key, VALUE=json.dumps(value))
            for key, value in TRIAL_ARGUMENTS.items()
        )
    before = format.opening + fill(format.call.partition("ARGUMENTS")[0], NAME=TOOL)
    return before + arguments.removesuffix("}")
