"""Picks the fastest route on which a model's logits for several rows together match those for each row alone."""

import random
from collections.abc import Callable
from functools import partial
from itertools import count

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from pipeline.backends.protocols import Backend
from pipeline.backends.specs import Attention
from pipeline.errors import Refusal, first_line
from pipeline.models.architecture import Architecture
from pipeline.models.fallback.modules import Modules
from pipeline.models.fallback.paged import Call, PagedDecoder, read_attention, run_packed
from pipeline.models.fallback.plain import Batches, PlainDecoder, Wanted

LENGTHS = (12, 8, 2)  # of the trial's rows
TOLERANCE = 2e-3  # in logprob, for float32 summed in another order
DIFFERS = "its tokens also meet outside attention"


def open_fallback(architecture: Architecture, modules: Modules, backend: Backend) -> PagedDecoder | PlainDecoder:
    """Try each route on a few random rows. This runs in float32 on the CPU, so the tolerance can be tight."""
    rng, context_length = random.Random(0), architecture.context_length
    rows = [rng.choices(range(architecture.vocabulary_size), k=length) for length in LENGTHS]
    try:
        alone = [modules.run(range(len(row)), [], input_ids=modules.integers([row]), use_cache=False) for row in rows]
        linears = modules.linears_called(rows[0])
    except Exception as error:  # each model raises its own kinds
        raise Refusal(f"transformers cannot run this model as a decoder: {first_line(error)}") from None
    expected = [result.logits.log_softmax(-1) for result in alone]

    def fault(trial: Callable[[], list[Tensor]]) -> str:
        try:
            pairs = zip(trial(), expected, strict=True)
            errors = [(got.log_softmax(-1) - want[-len(got) :]).abs() for got, want in pairs]
        except NotImplementedError as error:
            return first_line(error)
        except MemoryError:
            raise
        except Exception as error:
            return f"its layers do not take rows together ({first_line(error)})"
        is_close = all((row.nan_to_num(1, 1) < TOLERANCE).all() for row in errors)
        return "" if is_close else DIFFERS

    layers: list[Attention] = []
    trial = partial(_packed, modules, rows, layers, context_length)
    if not (reason := fault(trial)):
        decoder: PagedDecoder | PlainDecoder = PagedDecoder(architecture, modules, layers, backend)
    else:
        trials = {cached: partial(_batched, modules, rows, context_length, cached) for cached in (True, False)}
        uses_cache = not fault(trials[True])
        if not uses_cache and (cause := fault(trials[False])):
            cause = "tokens after a row change its logits, so it is not a causal decoder" if cause == DIFFERS else cause
            raise Refusal(f"This model cannot run: {cause}.")
        trial = trials[uses_cache]
        if not uses_cache:
            reason += "; and its cache cannot serve a batch, so every token costs its whole row"
        decoder = PlainDecoder(architecture, Batches(modules, context_length, uses_cache), reason, backend)

    modules.move_to(backend, linears)
    try:
        with backend.active():
            trial()
    except (RuntimeError, AttributeError, IndexError, TypeError, ValueError) as error:
        raise Refusal(f"This model does not run with our linear layers: {first_line(error)}") from None
    return decoder


def _packed(modules: Modules, rows: list[list[int]], layers: list[Attention], context_length: int) -> list[Tensor]:
    """The paged route's trial: half of each row, then the rest in the opposite order. It fills `layers`."""
    places_of_rows = [[(number, at) for at in range(len(row))] for number, row in enumerate(rows)]
    first = [place for row in places_of_rows for place in row[: len(row) // 2]]
    second = [place for row in places_of_rows[::-1] for place in row[len(row) // 2 :]]
    stored: dict[int, list[Tensor]] = {}

    def step(places: list[tuple[int, int]], known: list[tuple[int, int]]) -> dict[tuple[int, int], Tensor]:
        (row, at), (key_row, key_at), numbers = modules.integers(places).T, modules.integers(known).T, count()

        def attend(call: Call) -> Tensor:
            if (index := next(numbers)) == len(layers):
                layers.append(read_attention(call, context_length))
            earlier, attention = stored.get(index, [call.keys[:0]] * 2), layers[index]
            stored[index] = [torch.cat(pair) for pair in zip(earlier, (call.keys, call.values), strict=True)]
            start = modules.integers(attention.first_keys(at.cpu().numpy()))
            mask = (row[:, None] == key_row) & (start[:, None] <= key_at) & (key_at <= at[:, None])
            queries, keys, values = (x.transpose(0, 1) for x in (call.queries, *stored[index]))
            result = scaled_dot_product_attention(queries, keys, values, mask, scale=attention.scale, enable_gqa=True)
            return result.transpose(0, 1)

        tokens = [rows[number][position] for number, position in places]
        result = run_packed(modules, attend, tokens, at.tolist(), list(range(len(places))), [])
        return dict(zip(places, result.logits, strict=True))

    logits = step(first, first) | step(second, first + second)
    return [torch.stack([logits[place] for place in row]) for row in places_of_rows]


def _batched(modules: Modules, rows: list[list[int]], context_length: int, uses_cache: bool) -> list[Tensor]:
    """The plain route's trial: a token at a time, in two batches that take turns, one of them padded."""
    batches, logits = Batches(modules, context_length, uses_cache), [list[Tensor]() for _ in rows]
    for left in (2, 1, 0):
        wanted = [Wanted(tuple(row[: len(row) - left]), [len(row) - left - 1], []) for row in rows if len(row) > left]
        for parts, (found, _) in zip(logits, batches.run(wanted), strict=False):
            parts.append(found)
    return [torch.cat(parts) for parts in logits]
