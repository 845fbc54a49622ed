"""Tells when a sample is caught in a loop."""

LONGEST_BLOCK = 256
LEAST_REPEATS = 8
LEAST_TOKENS = 128  # so that a rule under a heading, or a row of zeros, is no loop

# Every loop overlaps itself by this much, so one search finds the only blocks worth a closer look.
_PROBE = LEAST_TOKENS - LEAST_TOKENS // LEAST_REPEATS


class LoopWatch:
    def __init__(self) -> None:
        self._tail = ""  # a character for each token, since text is searched in C

    def caught(self, token: int) -> bool:
        """Whether the tokens so far end in one block, repeated `LEAST_REPEATS` times and over `LEAST_TOKENS`."""
        tail = self._tail = self._tail[1 - LONGEST_BLOCK * LEAST_REPEATS :] + chr(token)
        probe, end = tail[-_PROBE:], len(tail)
        while (at := tail.rfind(probe, -_PROBE - LONGEST_BLOCK, end - 1)) >= 0:
            end = at + _PROBE
            block = len(tail) - end
            span = max(LEAST_TOKENS, block * LEAST_REPEATS)
            if span <= len(tail) and tail.endswith(tail[-span:-block]):
                return True
        return False
