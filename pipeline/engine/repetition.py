"""Detects a sample that keeps repeating one block of tokens, for `sampling.stop_repetition`."""

LONGEST_BLOCK = 256
MIN_REPEATS = 8
MIN_TOKENS = 128  # so that a rule under a heading, or a row of zeros, is no loop

# Every loop overlaps itself by this much, so one search finds the only blocks worth a closer look.
_PROBE = MIN_TOKENS - MIN_TOKENS // MIN_REPEATS


class LoopDetector:
    def __init__(self) -> None:
        self._tail = ""  # a character for each token, because a string is searched in C

    def add(self, token: int) -> bool:
        """Add a token, and say whether the sample now ends in `MIN_REPEATS` of one block, spanning `MIN_TOKENS`."""
        tail = self._tail = self._tail[1 - LONGEST_BLOCK * MIN_REPEATS :] + chr(token)
        probe, end = tail[-_PROBE:], len(tail)
        while (at := tail.rfind(probe, -_PROBE - LONGEST_BLOCK, end - 1)) >= 0:
            end = at + _PROBE
            block = len(tail) - end
            span = max(MIN_TOKENS, block * MIN_REPEATS)
            if span <= len(tail) and tail.endswith(tail[-span:-block]):
                return True
        return False
