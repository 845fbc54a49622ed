"""Reads and checks the labels of `classify.choices`, which is a list or the path of a file."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from pipeline.core.options import ClassifyOptions
from pipeline.errors import Refusal, first_line
from pipeline.prompts.columns.names import find_column, not_a_column

MAX_CHOICES = 100_000
MAX_BYTES = 16 * 2**20


class Choices(tuple[str, ...]):
    def __str__(self) -> str:
        """The text that `{{ choices }}` prints in a template."""
        return ", ".join(self)


def read_choices(option: str | tuple[str, ...] | None, columns: Sequence[str] = ()) -> Choices:
    if option is None:
        return Choices()
    if isinstance(option, str) and find_column(option, columns) and not Path(option).is_file():
        raise Refusal(
            f"classify.choices={option} is a column, and not a list or a file. If it has each row's own choices, "
            f"give dag=classify and classify.choices_column={option}."
        )
    choices = Choices(_read_file(option) if isinstance(option, str) else option)
    if not 2 <= len(choices) <= MAX_CHOICES:
        raise Refusal(f"classify.choices needs from 2 to {MAX_CHOICES:,} choices, and has {len(choices):,}.")
    for choice, count in Counter(choices).items():
        if count > 1 or not choice.strip():
            raise Refusal(f"classify.choices has {choice!r} twice." if count > 1 else "classify.choices has a blank.")
    return choices


def find_choices_column(options: ClassifyOptions, columns: Sequence[str]) -> str | None:
    if (name := options.choices_column) is None:
        return None
    if options.choices is not None:
        raise Refusal("Give classify.choices or classify.choices_column, not both.")
    if (column := find_column(name, columns)) is None:
        raise not_a_column("classify.choices_column", name, columns)
    return column


def check_are_labels(choices: Choices, option: object, columns: Sequence[str]) -> None:
    """Refuse choices that look like templates, which the user expects to be filled in from each row."""
    names = {column.strip().casefold() for column in columns}
    for choice in choices:
        for braces, name in re.findall(r"(\{[{%]?)-?\s*([^\W\d]\w*)(?=[^{}]*\})", choice):
            is_inline_jinja = len(braces) == 2 and not isinstance(option, str)
            if is_inline_jinja or name.casefold() in names or (len(braces) == 2 and name == "row"):
                raise Refusal(
                    f"classify.choices has {choice!r:.80}. Choices are not templates: every row has the same labels. "
                    "Name a column of each row's own list with classify.choices_column."
                )


def _read_file(name: str) -> list[str]:
    """Read a JSON list, or a text file with one choice on each line."""
    try:
        with Path(name).expanduser().open("rb") as stream:
            content = stream.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise Refusal(f"classify.choices={name} is past the limit of {MAX_BYTES // 2**20} MiB.")
        text = content.decode("utf-16" if content.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
        if not name.lower().endswith(".json"):
            return [line.strip() for line in text.splitlines() if line.strip()]
        listed = json.loads(text, parse_int=str, parse_float=str)
        if not isinstance(listed, list) or not all(isinstance(item, str) for item in listed):
            raise ValueError("it is not a JSON list of strings")
        "".join(listed).encode()  # raises for a lone surrogate
        return listed
    except (OSError, ValueError, RuntimeError) as error:  # the last is for deep nesting, or an unknown ~user
        hint = f" Write a list as [{name}]." if isinstance(error, FileNotFoundError) else ""
        raise Refusal(f"Cannot read classify.choices={name}: {first_line(error)}.{hint}") from None
