"""Parses `key=value` arguments. Free text, names and paths are taken literally, and bypass Hydra's grammar."""

import re
from dataclasses import dataclass

from pipeline.errors import Refusal

# These keys also apply after `dag.NODE.`, where a task has its own options. `NODE_ONLY_KEYS` apply only there.
TEXT_KEYS = frozenset(
    {"prompt.template", "prompt.system", "prompt.prefill", "dataset.delimiter", "sampling.regex", "when", "pattern"}
    | {"embed.prompt", "rerank.query", "rerank.document", "rerank.instruction", "classify.text_pair"}
    | {"evaluate.pattern"}
)
NAME_KEYS = frozenset(
    {
        "output.path",
        "output.prefix",
        "model.revision",
        "dataset.encoding",
        "dataset.sheet",
        "dataset.key",
        "media.language",
        "prefix",
    }
    | {"model.adapter_column", "evaluate.gold", "evaluate.answer", "executor.address", "prompt.tool_choice"}
    | {"output.export", "classify.choices_column", "embed.prompt_name", "split.column"}
    | {f"sampling.{name}_column" for name in ("max_tokens", "temperature", "stop", "json_schema")}
)
PATH_KEYS = frozenset(
    {"dataset", "dataset.path", "cache.storage", "prompt.file", "prompt.chat_template"}
    | {"model", "model.path", "model.adapter", "speculation.model", "cascade.model"}
)
LIST_KEYS = frozenset({"sampling.stop", "output.keep", "dataset.media", "rerank.answers"})
# These name a file, unless they open with a bracket.
INLINE_KEYS = {"classify.choices": ("[", "list"), "sampling.json_schema": ("{", "text"), "prompt.tools": ("[", "text")}
NODE_ONLY_KEYS = frozenset({"when", "pattern", "prefix"})
LAUNCHER_KEYS = ("hydra/launcher", "hydra.launcher.n_jobs")

_ITEM = r"""\s*(?:"((?:[^"\\]|\\.)*)"|'((?:[^'\\]|\\.)*)'|([^,]*?))\s*(?:,|\Z)"""
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "\\": "\\", '"': '"', "'": "'"}


@dataclass(frozen=True)
class Argument:
    """One argument of the command line, such as `+sampling.n=4`."""

    sign: str  # "", "+", "++" or "~"
    key: str
    value: str | None

    @classmethod
    def parse(cls, text: str) -> "Argument":
        match = re.fullmatch(r"(~|\+{0,2})([\w./@-]+)(?:=(.*))?", text, re.DOTALL)
        if not match or (match[3] is None and match[1] != "~"):
            raise Refusal(f"{text!r} is not of the form key=value. Quote a value that has spaces. See --help.")
        if match[2] in LAUNCHER_KEYS:
            raise Refusal(f"{match[2]} is for a sweep. Add -m.")
        if re.match(r"hydra\b", match[2]):
            raise Refusal(f"{match[2]}: Hydra's own settings have no effect here. Results go to output.path.")
        if re.search("[\ud800-\udfff]", text):
            raise Refusal(f"The value of {match[2]} is not valid UTF-8.")
        return cls(match[1], match[2], match[3])

    def __str__(self) -> str:
        return self.sign + self.key + ("" if self.value is None else f"={self.value}")

    @property
    def option(self) -> str:
        """The key without its `dag.NODE.` prefix."""
        return re.sub(r"^dag\.[^.]+\.", "", self.key)

    @property
    def literal_kind(self) -> str | None:
        """How its value is taken literally: as text, a name, a path or a list. None leaves it to Hydra."""
        if self.sign == "~" or self.key in NODE_ONLY_KEYS:
            return None
        if self.option in INLINE_KEYS:
            bracket, kind = INLINE_KEYS[self.option]
            return kind if (self.value or "").lstrip().startswith(bracket) else "path"
        if self.option == "prompt.chat_template_kwargs" and re.match(r'\s*\{\s*"', self.value or ""):
            return "text"  # JSON, whose quoted keys Hydra refuses
        if self.option == "model.precision" and self.key != self.option:  # a node's `model` may be a plain string
            return "name"
        kinds = {"text": TEXT_KEYS, "name": NAME_KEYS, "path": PATH_KEYS, "list": LIST_KEYS}
        return next((kind for kind, keys in kinds.items() if self.option in keys), None)

    def literal(self) -> str | list[str] | None:
        value = self.value or ""
        if self.key == "dataset.delimiter":
            return _unescape(value)
        if self.literal_kind == "text":
            return value
        if value == "null":
            return None
        if self.literal_kind != "list":
            return value
        if value.startswith("[") and value.endswith("]"):
            items = _items(value[1:-1])
        else:
            items = [value[1:-1] if re.fullmatch(r"""(["']).+\1""", value, re.DOTALL) else value]
        return [_unescape(item) for item in items]


def _items(text: str) -> list[str]:
    matches = (match for match in re.finditer(_ITEM, text, re.DOTALL) if match[0].strip())
    return [next(group for group in match.groups() if group is not None) for match in matches]


def _unescape(text: str) -> str:
    return re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[0]), text)
