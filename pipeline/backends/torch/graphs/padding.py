"""Which steps a graph can run, and how they are padded to one of a few sizes."""

from array import array
from dataclasses import replace

from pipeline.core.step import NO_STATE, RecurrentSpan, Step, consecutive

MAX_ROWS = 1024  # a larger step keeps the device busy for longer than the host takes to launch it
NO_SLOT = -1
_PADDING_SPANS = [RecurrentSpan(at, at + 1, NO_STATE, NO_STATE) for at in range(MAX_ROWS)]


def bucket_of(rows: int) -> int:
    """A power of two up to 16, then a multiple of 16 up to 256, and then one of eight sizes for each doubling."""
    power = 1 << (rows - 1).bit_length()
    stride = max(min(power, 16), power // 16)
    return -(-rows // stride) * stride


def only_decodes(step: Step) -> bool:
    """Whether every row has one token and wants its logits, with no other work in the step, and at most one adapter."""
    rows = len(step.tokens)
    has_more = step.copy_to or step.load_slots or step.wait_for_layer or step.embeddings or step.bidirectional
    return (
        rows <= MAX_ROWS
        and not (has_more or step.state_indexes)
        and step.logits_indexes == consecutive(0, rows)
        and len(set(step.table_starts)) == rows
        and all(len(indexes) == rows for indexes in step.adapters.values())
    )


def padded(step: Step, rows: int) -> Step:
    """The step with padding rows. Such a row writes nothing, and reads the first key of a page that the step writes."""
    real = len(step.tokens)

    def longer(column: "array[int]", value: int) -> "array[int]":
        return column + array("i", [value]) * (rows - real)

    return replace(
        step,
        tokens=longer(step.tokens, 0),
        positions=longer(step.positions, 0),
        slots=longer(step.slots, NO_SLOT),
        table_starts=longer(step.table_starts, step.table_starts[0] + step.positions[0] // step.page_size),
        logits_indexes=consecutive(0, rows),
        recurrent_spans=step.recurrent_spans and step.recurrent_spans + _PADDING_SPANS[real:rows],
        adapters={adapter: list(range(rows)) for adapter in step.adapters},
        sampling=[],  # this and the next lead to the requests, which a graph would keep alive
        catch_up=None,
    )
