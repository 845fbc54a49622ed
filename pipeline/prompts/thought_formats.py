"""The ways in which reasoning models mark a thought off from the answer."""

import re
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class ThoughtFormat:
    """A reply with a thought is `opening + before + THOUGHT + after + closing + gap + header + ANSWER`."""

    tag: str  # by which a template or a vocabulary shows that it has this format
    opening: str
    closing: str
    before: str = ""
    after: str = ""
    gap: str = ""
    header: str = ""  # starts every answer, with a thought or without
    # With channels, any part of a reply may be a thought. These regexes find where one opens, and the other headers.
    channel: str = ""
    headers: str = "(?!)"

    @property
    def pattern(self) -> str:
        """A regex for a thought in a reply. Its groups are the thought, and the closing tag if it got that far."""
        opening = self.channel or rf"\A\s*{re.escape(self.opening)}"
        return rf"{opening}(.*?)({re.escape(self.closing)}|\Z)"

    @property
    def to_answer(self) -> str:
        """From the end of the closing tag to the answer."""
        return self.gap + self.header

    @property
    def empty(self) -> str:
        """A reply up to its answer, with nothing in the thought."""
        return self.opening + self.before + self.after + self.closing + self.to_answer


THINK = ThoughtFormat("</think>", "<think>", "</think>", before="\n", after="\n", gap="\n\n")
BRACKETS = ThoughtFormat("[THINK]", "[THINK]", "[/THINK]")  # Mistral
GEMMA = ThoughtFormat("<|channel>", "<|channel>thought\n", "<channel|>", channel=r"<\|channel>(?:thought|\w*\Z)?")
HARMONY = ThoughtFormat(  # gpt-oss
    "<|channel|>",
    "<|channel|>analysis<|message|>",
    "<|end|>",
    gap="<|start|>assistant",
    header="<|channel|>final<|message|>",
    channel=r"<\|channel\|>(?:analysis|commentary)\s*<\|message\|>",
    headers=r"<\|(?:start|channel)\|>.*?(?:<\|message\|>|\Z)|<\|(?:end|call|return)\|>",
)


def format_in_template(source: str) -> ThoughtFormat | None:
    found = (format for format in (HARMONY, GEMMA, THINK, BRACKETS) if format.tag in source or format.opening in source)
    return next(found, None)


def format_in_vocabulary(is_token: Callable[[str], bool]) -> ThoughtFormat | None:
    """A model that never thinks may still have the tokens of its siblings that do."""
    return next(
        (format for format in (THINK, HARMONY, GEMMA) if is_token(format.tag) and is_token(format.closing)), None
    )
