"""The markups in which models write tool calls, and how to tell which one a chat template uses."""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from pipeline.prompts.chat.reasoning_formats import ANALYSIS_CHANNEL
from pipeline.prompts.chat.template import PROBE_ARGUMENTS, PROBE_TOOL, ChatTemplate
from pipeline.prompts.chat.tools import TOOL_NAME

_PLACEHOLDER = re.compile("(NAME|ARGUMENTS|KEY|VALUE)")  # `split` gives literal text and placeholders in turn


@dataclass(frozen=True)
class CallFormat:
    """A block of calls is `opening`, a `call` for each, and `closing`. Words in capitals are placeholders."""

    syntax: Literal["object", "json", "bare_keys", "tags", "python"]  # picks the function in `parser`
    opening: str
    call: str
    closing: str = ""
    # If ARGUMENTS is not one JSON object: an argument with a JSON value, one with bare text, and their separator.
    argument: str = ""
    text_argument: str = ""
    separator: str = ""

    @cached_property
    def pattern(self) -> re.Pattern[bytes]:
        """A regex for a block of calls, even one that is cut short. Its group is the calls."""
        opening, closing = re.escape(self.opening.strip()), re.escape(self.closing.strip())
        if not opening:  # only the start of the reply tells such a call from other JSON
            start = r'\{\s*(?:"type":\s*"function",\s*)?"name":\s*"[^"]*",\s*"(?:parameters|arguments)"'
            return re.compile(rf"((?<=<\|python_tag\|>).*|(?:\A|(?<=>))\s*{start}.*)".encode(), re.DOTALL)
        if self is RECIPIENT_CALL:  # a message whose header names a recipient
            header = r"(?:\A|<\|start\|>assistant|<\|channel\|>\w+)\s*to=(?:functions\.)?"
            return re.compile(rf"{header}(.*?)(?:<\|(?:call|end)\|>|\Z)".encode(), re.DOTALL)
        return re.compile(rf"{opening}(.*?)(?:{closing or f'(?={opening})'}|\Z)".encode(), re.DOTALL)


def fill(layout: str, **contents: str) -> str:
    return _PLACEHOLDER.sub(lambda placeholder: contents[placeholder[0]], layout)


def layout_pattern(layout: str) -> str:
    """A regex for a layout, with a group for each placeholder. It is lenient about whitespace, as models vary it."""
    groups = {"NAME": rf"\s*({TOOL_NAME})\s*", "KEY": r"([^<>\n]*?)", "ARGUMENTS": "(.*?)", "VALUE": "(.*?)"}
    parts = enumerate(_PLACEHOLDER.split(layout))
    return "".join(groups[part] if at % 2 else r"\s*".join(map(re.escape, part.split())) for at, part in parts)


def _tagged(call: str, argument: str, gap: str = "") -> CallFormat:
    """A call in `<tool_call>` tags, whose arguments are tagged alike whatever their type."""
    return CallFormat("tags", f"<tool_call>{gap}", call, f"{gap}</tool_call>", argument, argument)


def _fullwidth_json(call: str) -> CallFormat:
    call = _fullwidth("<|tool_call_begin|>" + call.replace("|", "<|tool_sep|>") + "<|tool_call_end|>")
    return CallFormat("json", _fullwidth("<|tool_calls_begin|>"), call, _fullwidth("<|tool_calls_end|>"))


def _fullwidth(text: str) -> str:
    """Respell tags with the Unicode look-alikes of `|` and `_` that some vocabularies use."""
    return text.replace("|", "\N{FULLWIDTH VERTICAL LINE}").replace("_", "\N{LOWER ONE EIGHTH BLOCK}")


JSON_IN_TAGS = CallFormat("object", "<tool_call>\n", '{"name": "NAME", "arguments": ARGUMENTS}', "\n</tool_call>")
BARE_JSON = CallFormat("object", "", '{"name": "NAME", "arguments": ARGUMENTS}')
RECIPIENT_CALL = CallFormat("json", " to=functions.", "NAME <|constrain|>json<|message|>ARGUMENTS")  # as in gpt-oss
RECIPIENT_CALL_HEADER = "<|channel|>commentary"

_FORMATS = (
    JSON_IN_TAGS,  # Qwen2.5, Qwen3, SmolLM3, Granite 4
    # Qwen3.5, Qwen3-Coder, Nemotron
    _tagged("<function=NAME>\nARGUMENTS</function>", "<parameter=KEY>\nVALUE\n</parameter>\n", gap="\n"),
    _tagged("NAMEARGUMENTS", "<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>"),  # GLM
    _tagged("NAME\nARGUMENTS", "<arg_key>KEY</arg_key>\n<arg_value>VALUE</arg_value>\n"),
    CallFormat(  # Gemma 4
        "bare_keys", "<|tool_call>", "call:NAME{ARGUMENTS}", "<tool_call|>", "KEY:VALUE", 'KEY:<|"|>VALUE<|"|>', ","
    ),
    CallFormat("json", "[TOOL_CALLS]", "NAME[ARGS]ARGUMENTS"),  # Mistral
    *(CallFormat("object", f"[TOOL_CALLS]{gap}", '[{"name": "NAME", "arguments": ARGUMENTS}]') for gap in ("", " ")),
    CallFormat("python", "<|tool_call_start|>", "[NAME(ARGUMENTS)]", "<|tool_call_end|>", "KEY=VALUE", separator=", "),
    CallFormat("python", "<function_calls>", "NAME(ARGUMENTS)", "</function_calls>", "KEY=VALUE", separator=", "),
    _fullwidth_json("function|NAME\n```json\nARGUMENTS\n```"),  # DeepSeek V3
    _fullwidth_json("NAME|ARGUMENTS"),
    CallFormat(  # DeepSeek V4
        "tags",
        _fullwidth("<|DSML| calls>\n"),
        _fullwidth('<|DSML| invoke name="NAME">\nARGUMENTS</|DSML| invoke>'),
        _fullwidth("\n</|DSML| calls>"),
        _fullwidth('<|DSML| parameter name="KEY" string="false">VALUE</|DSML| parameter>\n'),
        _fullwidth('<|DSML| parameter name="KEY" string="true">VALUE</|DSML| parameter>\n'),
    ),
    CallFormat("object", "", '{"name": "NAME", "parameters": ARGUMENTS}'),  # Llama 3
)


def call_format_of(template: ChatTemplate) -> CallFormat | None:
    """The format in which the template renders a probe call, or None if it is not a known one."""
    if template.reasoning_format is ANALYSIS_CHANNEL:  # its template and its models order a call's header differently
        return RECIPIENT_CALL
    written = template.probe_call(PROBE_ARGUMENTS) or template.probe_call(json.dumps(PROBE_ARGUMENTS))
    return next((format for format in _FORMATS if _probe_start(format) in written.replace("'", '"')), None)


def _probe_start(format: CallFormat) -> str:
    """The probe call as this format would write it, up to the end of its arguments."""
    arguments = json.dumps(PROBE_ARGUMENTS)
    if format.argument:
        arguments = format.separator.join(
            fill(format.text_argument, KEY=key, VALUE=str(value))
            if isinstance(value, str) and format.text_argument
            else fill(format.argument, KEY=key, VALUE=json.dumps(value))
            for key, value in PROBE_ARGUMENTS.items()
        )
    before = format.opening + fill(format.call.partition("ARGUMENTS")[0], NAME=PROBE_TOOL)
    return before + arguments.removesuffix("}")
