"""Which of a sample's tokens are its thought, which are its answer, and where the answer stops."""

from dataclasses import dataclass

from pipeline.answers.thinking import Block, Thoughts
from pipeline.answers.vocabulary import Vocabulary
from pipeline.prompts.detokenizer import Detokenizer


@dataclass(frozen=True, eq=False)
class Reading:
    detokenizer: Detokenizer
    vocabulary: Vocabulary
    thoughts: Thoughts | None  # None if the sample cannot think
    block: Block
    is_constrained: bool

    def texts(self, tokens: list[int]) -> tuple[str | None, str]:
        """The thought, if there is one, and the answer."""
        thought, answer = self._uncut(self.detokenizer.without_end(tokens))
        return thought, self.detokenizer.cut(answer)

    def reached_stop(self, tokens: list[int]) -> bool:
        """For a sample that may think. The cheap tests come first, as this runs after every token."""
        if tokens[-1] in self.detokenizer.end_tokens:
            return self.thoughts is None or not self.thoughts.is_thinking(tokens, self.block)
        if not self.detokenizer.reached_stop(tokens):
            return False
        _, answer = self._uncut(tokens)
        return self.detokenizer.cut(answer) != answer

    def reply(self, tokens: list[int]) -> list[int]:
        detokenizer = self.detokenizer
        tokens = detokenizer.without_end(tokens)
        _, answer = self._uncut(tokens)
        if not (excess := len(answer) - len(detokenizer.cut(answer))):
            return tokens
        kept = detokenizer.decode(tokens)[:-excess]
        length = len(tokens)
        while not kept.startswith(head := detokenizer.decode(tokens[:length])):
            length -= 1
        return tokens[:length] + self.vocabulary.encode(kept[len(head) :])

    def _uncut(self, tokens: list[int]) -> tuple[str | None, str]:
        thought, answer = None, None
        if self.thoughts and (parts := self.thoughts.split(tokens, self.block, self.is_constrained)):
            thought, answer = parts[0].decode(errors="replace"), parts[1]
        if self.is_constrained:  # the very bytes that the grammar saw
            answer = self.vocabulary.spell(tokens) if answer is None else answer
            answer = answer.removeprefix(self.vocabulary.leading_space)
        return thought, self.detokenizer.decode(tokens) if answer is None else answer.decode(errors="replace")
