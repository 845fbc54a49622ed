"""Decodes generated tokens to text, and finds stop strings in it."""

from collections.abc import Sequence

from tokenizers import Tokenizer

from pipeline.errors import Refusal


class Detokenizer:
    """Decodes a sample. If its text `continues` the prompt's, it keeps a first space, which some decoders drop."""

    def __init__(
        self, tokenizer: Tokenizer, stops: Sequence[str], ends: frozenset[int], skips_special: bool, continues: bool
    ) -> None:
        self._tokenizer = tokenizer
        self.skips_special = skips_special
        self._prefix: list[int] = tokenizer.encode("a", add_special_tokens=False).ids if continues else []
        self._prefix_length = len(tokenizer.decode(self._prefix, skips_special))
        self._stops = stops
        # A special token may be skipped in the text, so a stop that is one is matched by its id.
        special = {token.content: id for id, token in tokenizer.get_added_tokens_decoder().items() if token.special}
        for stop in stops:
            if stop not in special and any(spelling in stop for spelling in special):
                raise Refusal(f"sampling.stop has {stop!r}. A control token must be a stop of its own.")
        self.end_tokens = ends | {special[stop] for stop in stops if stop in special}
        # Enough tokens to hold any stop, at a byte each. The margin covers decoders that trim the start of a text.
        self._tail_tokens = max((len(stop.encode()) for stop in stops), default=0) + 4

    def without_end(self, tokens: list[int]) -> list[int]:
        return tokens[:-1] if tokens and tokens[-1] in self.end_tokens else tokens

    def cut(self, text: str) -> str:
        """The text before the earliest stop string."""
        return text[: min((text.find(stop) for stop in self._stops if stop in text), default=None)]

    def reached_stop(self, tokens: list[int]) -> bool:
        """Whether the text has a stop string. This runs after every token, so it decodes only the tail if it can."""
        tail = self.decode(tokens[-self._tail_tokens :])
        tail_is_whole = "\ufffd" not in tail and len(tail.encode()) >= self._tail_tokens - 2
        if tail_is_whole and not any(stop in tail for stop in self._stops):
            return False
        text = self.decode(tokens)
        return any(stop in text for stop in self._stops)

    def decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(self._prefix + tokens, self.skips_special))[self._prefix_length :]
