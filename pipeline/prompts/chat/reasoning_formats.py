"""The markups with which models set their reasoning apart from their answer, and how to tell which one is in use."""

from dataclasses import dataclass

from tokenizers import Tokenizer


@dataclass(frozen=True)
class ReasoningFormat:
    """A reply with reasoning is `opening + before + REASONING + after + closing + gap + header + ANSWER`."""

    tag: str  # a template or a vocabulary that has this text uses this format
    opening: str
    closing: str
    before: str = ""
    after: str = ""
    gap: str = ""
    header: str = ""  # starts every answer, with or without reasoning before it
    # With channels, any part of a reply may be reasoning. These regexes match its opening, and all other headers.
    channel: str = ""
    headers: str = "(?!)"

    @property
    def to_answer(self) -> str:
        """The text between the closing tag and the answer."""
        return self.gap + self.header

    @property
    def empty(self) -> str:
        """A reply up to its answer, with empty reasoning."""
        return self.opening + self.before + self.after + self.closing + self.to_answer


THINK = ReasoningFormat("</think>", "<think>", "</think>", before="\n", after="\n", gap="\n\n")
BRACKETED_THINK = ReasoningFormat("[THINK]", "[THINK]", "[/THINK]")  # as in Mistral
THOUGHT_CHANNEL = ReasoningFormat(  # as in Gemma 4
    "<|channel>", "<|channel>thought\n", "<channel|>", channel=r"<\|channel>(?:thought|\w*\Z)?"
)
ANALYSIS_CHANNEL = ReasoningFormat(  # the Harmony format of gpt-oss
    "<|channel|>",
    "<|channel|>analysis<|message|>",
    "<|end|>",
    gap="<|start|>assistant",
    header="<|channel|>final<|message|>",
    channel=r"<\|channel\|>(?:analysis|commentary)\s*<\|message\|>",
    headers=r"<\|(?:start|channel)\|>.*?(?:<\|message\|>|\Z)|<\|(?:end|call|return)\|>",
)


def template_format(source: str) -> ReasoningFormat | None:
    formats = (ANALYSIS_CHANNEL, THOUGHT_CHANNEL, THINK, BRACKETED_THINK)
    return next((format for format in formats if format.tag in source or format.opening in source), None)


def vocabulary_format(tokenizer: Tokenizer) -> ReasoningFormat | None:
    """The format whose tags are tokens. That is weak evidence: a model may have the tokens and never reason."""
    for format in (THINK, ANALYSIS_CHANNEL, THOUGHT_CHANNEL):
        if None not in (tokenizer.token_to_id(format.tag), tokenizer.token_to_id(format.closing)):
            return format
    return None
