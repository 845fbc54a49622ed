"""The steps on which a graph is tried at start-up: a few short prompts, and then decode steps that all differ."""

from collections.abc import Sequence
from typing import NamedTuple

from pipeline.core.step import NO_STATE, RecurrentSpan, Step

DECODE_STEPS = 3  # one to warm up, one to capture, and one that is only replayed
TOKENS = 7  # any vocabulary has these


class Script(NamedTuple):
    prefill: Step
    decodes: list[Step]
    slots: int  # that its caches need
    states: int


def script(rows: int, page_size: int) -> Script:
    """The trial's steps. The last has one row fewer, in another order, and one row has just begun a page."""
    lengths = [2 * max(page_size, 2) - (DECODE_STEPS - 1), 5, 21][:rows]
    pages = -(-(max(lengths) + DECODE_STEPS) // page_size)  # for each row

    def step(spans: Sequence[tuple[int, range]]) -> Step:
        made = Step(page_size)
        for row, positions in spans:
            at, source = len(made.tokens), row if positions.start else NO_STATE
            made.recurrent_spans.append(RecurrentSpan(at, at + len(positions), source, row))
            made.tokens.extend((row + 3 * position) % TOKENS for position in positions)
            made.positions.extend(positions)
            made.slots.extend(row * pages * page_size + position for position in positions)
            made.table_starts.extend([len(made.pages)] * len(positions))
            made.pages.extend(range(row * pages, row * pages + positions[-1] // page_size + 1))
            made.logits_indexes.append(len(made.tokens) - 1)
        return made

    decodes = [
        [(row, range(length + done, length + done + 1)) for row, length in enumerate(lengths)]
        for done in range(DECODE_STEPS)
    ]
    decodes[-1] = decodes[-1][:2][::-1]
    prefill = step([(row, range(length)) for row, length in enumerate(lengths)])
    return Script(prefill, [*map(step, decodes)], len(lengths) * pages * page_size, len(lengths))
