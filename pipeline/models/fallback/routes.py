"""Chooses the fastest route on which a model gives what it gives for each row alone."""

import random
from collections.abc import Callable
from functools import partial
from itertools import count

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from pipeline.backends.protocol import Attention, Backend
from pipeline.errors import Refusal, first_line
from pipeline.models.architecture import Architecture
from pipeline.models.fallback.attention import Call, read_attention, run_packed
from pipeline.models.fallback.modules import Modules
from pipeline.models.fallback.paged import GeneralDecoder
from pipeline.models.fallback.plain import Batches, PlainDecoder, Wanted

LENGTHS = (12, 8, 2)
TOLERANCE = 2e-3  # in logprob, for float32 summed in another order
DIFFERS = "its tokens also meet outside attention"


def open_general(architecture: Architecture, modules: Modules, backend: Backend) -> GeneralDecoder | PlainDecoder:
    """The trials run in float32 on the CPU, where the bound can be tight whatever the job's number types."""
    rng, context_length = random.Random(0), architecture.context_length
    rows = [rng.choices(range(architecture.vocabulary_size), k=length) for length in LENGTHS]
    try:
        alone = [modules.run(range(len(row)), [], input_ids=modules.integers([row]), use_cache=False) for row in rows]
        linears = modules.linears_called(rows[0])
    except Exception as error:  # each model raises its own kinds
        raise Refusal(f"transformers cannot run this model as a decoder: {first_line(error)}") from None
    expected = [each.logits.log_softmax(-1) for each in alone]

    def fault(trial: Callable[[], list[Tensor]]) -> str:
        try:
            errors = [
                (got.log_softmax(-1) - want[-len(got) :]).abs() for got, want in zip(trial(), expected, strict=True)
            ]
        except NotImplementedError as error:
            return first_line(error)
        except MemoryError:
            raise
        except Exception as error:
            return f"its layers do not take rows together ({first_line(error)})"
        is_close = all((each.nan_to_num(1, 1) < TOLERANCE).all() for each in errors)
        return "" if is_close else DIFFERS

    layers: list[Attention] = []
    trial = partial(_packed, modules, rows, layers, context_length)
    if not (reason := fault(trial)):
        decoder: GeneralDecoder | PlainDecoder = GeneralDecoder(architecture, modules, layers, backend)
    else:
        trials = {each: partial(_batched, modules, rows, context_length, each) for each in (True, False)}
        remembers = not fault(trials[True])
        if not remembers and (cause := fault(trials[False])):
            cause = "tokens after a row change its logits, so it is not a causal decoder" if cause == DIFFERS else cause
            raise Refusal(f"This model cannot run: {cause}.")
        trial = trials[remembers]
        reason += "" if remembers else "; and its cache cannot serve a batch, so every token costs its whole row"
        decoder = PlainDecoder(architecture, Batches(modules, context_length, remembers), reason, backend)

    modules.move_to(backend, linears)
    try:
        with backend.active():
            trial()
    except (RuntimeError, AttributeError, IndexError, TypeError, ValueError) as error:
        raise Refusal(f"This model does not run with our linear layers: {first_line(error)}") from None
    return decoder


def _packed(modules: Modules, rows: list[list[int]], layers: list[Attention], context_length: int) -> list[Tensor]:
    """In two steps, with the rows in opposite orders. Fills `layers`."""
    halves = [[(number, at) for at in range(len(row))] for number, row in enumerate(rows)]
    first = [place for each in halves for place in each[: len(each) // 2]]
    second = [place for each in halves[::-1] for place in each[len(each) // 2 :]]
    stored: dict[int, list[Tensor]] = {}

    def step(places: list[tuple[int, int]], known: list[tuple[int, int]]) -> dict[tuple[int, int], Tensor]:
        (row, at), (key_row, key_at), numbers = modules.integers(places).T, modules.integers(known).T, count()

        def attend(call: Call) -> Tensor:
            if (index := next(numbers)) == len(layers):
                layers.append(read_attention(call, context_length))
            earlier, attention = stored.get(index, [call.keys[:0]] * 2), layers[index]
            stored[index] = [torch.cat(each) for each in zip(earlier, (call.keys, call.values), strict=True)]
            start = modules.integers(attention.first_keys(at.cpu().numpy()))
            mask = (row[:, None] == key_row) & (start[:, None] <= key_at) & (key_at <= at[:, None])
            queries, keys, values = (each.transpose(0, 1) for each in (call.queries, *stored[index]))
            result = scaled_dot_product_attention(queries, keys, values, mask, scale=attention.scale, enable_gqa=True)
            return result.transpose(0, 1)

        tokens = [rows[number][position] for number, position in places]
        result = run_packed(modules, attend, tokens, at.tolist(), list(range(len(places))), [])
        return dict(zip(places, result.logits, strict=True))

    logits = step(first, first) | step(second, first + second)
    return [torch.stack([logits[place] for place in each]) for each in halves]


def _batched(modules: Modules, rows: list[list[int]], context_length: int, remembers: bool) -> list[Tensor]:
    """A token at a time, in two batches that take turns, one of them padded."""
    batches, logits = Batches(modules, context_length, remembers), [list[Tensor]() for _ in rows]
    for left in (2, 1, 0):
        wanted = [Wanted(tuple(row[: len(row) - left]), [len(row) - left - 1], []) for row in rows if len(row) > left]
        for each, (found, _) in zip(logits, batches.run(wanted), strict=False):
            each.append(found)
    return [torch.cat(each) for each in logits]
