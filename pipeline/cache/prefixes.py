"""Compares prompts by their cache keys: two of them, or one with all that are waiting."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Sequence


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """The length of their common prefix."""
    low, high = 0, min(len(first), len(second))
    while low < high:  # it bisects, since slices are compared far sooner than their keys one by one
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first[low:middle] == second[low:middle] else (low, middle - 1)
    return low


class WaitingPrompts:
    """The cache keys of the requests in the queue, sorted. A list must not change while it is here."""

    def __init__(self) -> None:
        self._sorted: list[list[int]] = []
        self._ids: set[int] = set()

    def add(self, keys: list[int]) -> None:
        self._ids.add(id(keys))
        insort(self._sorted, keys)

    def discard(self, keys: list[int]) -> None:
        if id(keys) in self._ids:
            self._ids.remove(id(keys))
            at = bisect_left(self._sorted, keys)
            while self._sorted[at] is not keys:
                at += 1
            del self._sorted[at]

    def any_starts_with(self, prefix: list[int]) -> bool:
        at = bisect_left(self._sorted, prefix)
        return at < len(self._sorted) and self._sorted[at][: len(prefix)] == prefix

    def count_starting_with(self, prefix: list[int]) -> int:
        first = bisect_left(self._sorted, prefix)
        return bisect_right(self._sorted, prefix, first, key=lambda prompt: prompt[: len(prefix)]) - first

    def match_length(self, keys: list[int]) -> int:
        """The longest prefix of these keys that any prompt here has."""
        at = bisect_left(self._sorted, keys)
        return max((shared_length(keys, prompt) for prompt in self._sorted[max(at - 1, 0) : at + 1]), default=0)

    def branch_points(self, keys: list[int], start: int) -> set[int]:
        """The positions after `start` up to which other waiting prompts could reuse these keys.

        A prompt computes its last token itself, so one that ends within the keys branches off a token earlier.
        """
        prompts, points, length = self._sorted, set(), len(keys)
        while length > start:
            prefix = keys[:length]
            first, first_longer = bisect_left(prompts, prefix), bisect_right(prompts, prefix)
            end = bisect_right(prompts, prefix, first, key=lambda prompt: prompt[:length])
            if any(prompt is not keys for prompt in prompts[first:first_longer]):
                points.add(length - 1)
            if length < len(keys) or first_longer < end:
                points.add(length)
            # Of the prompts without this prefix, the two that sort next to it share the most.
            neighbours = prompts[max(first - 1, 0) : first] + prompts[end : end + 1]
            length = max((shared_length(keys, prompt) for prompt in neighbours), default=0)
        return {point for point in points if point > start}
