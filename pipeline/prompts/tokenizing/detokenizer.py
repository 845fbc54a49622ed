"""Generated tokens as text, cut at the earliest stop string."""

from collections.abc import Sequence

from tokenizers import Tokenizer

from pipeline.errors import Refusal


class Detokenizer:
    def __init__(
        self,
        tokenizer: Tokenizer,
        stops: Sequence[str],
        end_tokens: frozenset[int],
        skips_control_tokens: bool = True,
        continues: bool = False,
    ) -> None:
        """A text that `continues` another keeps its first space, which some decoders drop."""
        self._tokenizer = tokenizer
        self.skips_control_tokens = skips_control_tokens
        self._before: list[int] = tokenizer.encode("a", add_special_tokens=False).ids if continues else []
        self._before_length = len(tokenizer.decode(self._before, skips_control_tokens))
        self._stops = stops
        self.end_tokens = end_tokens | _control_tokens_among(stops, tokenizer)
        # Every token that shows has at least a byte. The margin covers decoders that trim the first ones.
        self._tail_tokens = max((len(stop.encode()) for stop in stops), default=0) + 4

    def without_end(self, tokens: list[int]) -> list[int]:
        return tokens[:-1] if tokens and tokens[-1] in self.end_tokens else tokens

    def cut(self, text: str) -> str:
        return text[: min((text.find(stop) for stop in self._stops if stop in text), default=None)]

    def reached_stop(self, tokens: list[int]) -> bool:
        """Called after every token, so it decodes them all only when the tail cannot settle the matter."""
        tail = self.decode(tokens[-self._tail_tokens :])
        tail_is_sound = "\ufffd" not in tail and len(tail.encode()) >= self._tail_tokens - 2
        if tail_is_sound and not any(stop in tail for stop in self._stops):
            return False
        text = self.decode(tokens)
        return any(stop in text for stop in self._stops)

    def decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(self._before + tokens, self.skips_control_tokens))[self._before_length :]


def _control_tokens_among(stops: Sequence[str], tokenizer: Tokenizer) -> set[int]:
    """Control tokens never show in the text, so as stops they are known by their ids."""
    controls = {token.content: id for id, token in tokenizer.get_added_tokens_decoder().items() if token.special}
    for stop in stops:
        if stop not in controls and any(control in stop for control in controls):
            raise Refusal(f"sampling.stop has {stop!r}. A control token must be a stop of its own.")
    return {controls[stop] for stop in stops if stop in controls}
