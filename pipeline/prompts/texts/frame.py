"""The special tokens that a tokenizer puts around a text or a pair of texts, and the cut that makes those fit."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any


class Frame:
    """The special tokens' layout, learnt from one example. The tokenizer's own truncation would not report a cut."""

    def __init__(self, tokenizer: Any, num_texts: int) -> None:
        example = tokenizer.backend_tokenizer.encode(*["a"] * num_texts)
        self.num_tokens: int = example.special_tokens_mask.count(1)
        # Each is the special tokens of a run and their types, or no tokens and the one type of a text.
        self._runs: list[tuple[list[int], bytes]] = []
        places = zip(example.special_tokens_mask, example.sequence_ids, example.ids, example.type_ids, strict=True)
        for text, run in groupby(places, lambda place: None if place[0] else place[1] or 0):
            _, _, ids, types = zip(*run, strict=True)
            self._runs.append((list(ids), bytes(types)) if text is None else ([], bytes(types[:1])))
        self.has_types = "token_type_ids" in tokenizer.model_input_names and any(example.type_ids)

    def around(self, texts: Sequence[list[int]]) -> tuple[list[int], bytes]:
        """The whole prompt's ids, and their token types if the model is given any."""
        ids, types, remaining = list[int](), b"", iter(texts)
        for special, own_types in self._runs:
            part = special or next(remaining)
            ids += part
            if self.has_types:
                types += own_types if special else own_types * len(part)
        return ids, types


def longest_first(lengths: Sequence[int], room: int) -> list[int]:
    """How many tokens of each text to keep. The shorter of a pair is cut only if it is over half of the room."""
    if len(lengths) == 1:
        return [min(lengths[0], room)]
    shorter = min(*lengths, room // 2)
    longer = min(max(lengths), room - shorter)
    return [longer, shorter] if lengths[0] > lengths[1] else [shorter, longer]
