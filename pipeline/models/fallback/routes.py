"""Picks the fastest route on which a model's logits for several rows together match those for each row alone."""

import math
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor

from pipeline.backends.protocols import Backend
from pipeline.errors import Refusal, first_line
from pipeline.models.architecture import Architecture
from pipeline.models.fallback import build
from pipeline.models.fallback.modules import Modules
from pipeline.models.fallback.paged import Call, Layer, PagedDecoder, read_layer, run_packed
from pipeline.models.fallback.plain import Batches, PlainDecoder, Wanted
from pipeline.models.loading.checkpoint import Checkpoint

LENGTHS = (12, 8, 2)  # of the trial's rows
TOLERANCE = 2e-3  # in logprob, for float32 summed in another order
DIFFERS = "its tokens also meet, or are counted, outside attention"


class Verdict(NamedTuple):
    """The route that a model's trial has chosen."""

    trial: Callable[[], list[Tensor]]  # the one that it passed
    layers: list[Layer]  # on the paged route
    not_paged: str = ""  # on the plain route, the reason why
    uses_cache: bool = False  # on the plain route, whether its own cache serves a batch


def open_fallback(checkpoint: Checkpoint, backend: Backend) -> PagedDecoder | PlainDecoder:
    architecture = checkpoint.architecture
    model, missing = build.with_weights(checkpoint.config, checkpoint.weights, checkpoint.trusts_code)
    with _running_alone():
        modules = Modules(model, missing)
    verdict = _try_routes(architecture, modules)
    modules.move_to(backend)
    try:
        with backend.active():
            verdict.trial()
    except (RuntimeError, AttributeError, IndexError, TypeError, ValueError) as error:
        raise Refusal(f"This model does not run with our linear layers: {first_line(error)}") from None
    if not verdict.not_paged:
        return PagedDecoder(architecture, modules, verdict.layers, backend)
    batches = Batches(modules, architecture.context_length, verdict.uses_cache)
    return PlainDecoder(architecture, batches, verdict.not_paged, backend)


def forecast(checkpoint: Checkpoint) -> Verdict:
    """The same trial with stand-ins for the weights, which are therefore neither fetched nor read."""
    model = build.with_stand_ins(checkpoint.config, checkpoint.trusts_code)
    with _running_alone():
        modules = Modules(model, set())
    return _try_routes(checkpoint.architecture, modules)


@contextmanager
def _running_alone() -> Iterator[None]:
    try:
        yield
    except (MemoryError, Refusal):
        raise
    except NotImplementedError as error:
        raise Refusal(f"This model cannot run: {first_line(error)}.") from None
    except Exception as error:  # each model raises its own kinds
        raise Refusal(f"transformers cannot run this model as a text decoder: {first_line(error)}") from None


def _try_routes(architecture: Architecture, modules: Modules) -> Verdict:
    """Try each route on a few random rows. This runs in float32 on the CPU, so the tolerance can be tight."""
    rng, context_length = random.Random(0), architecture.context_length
    rows = [rng.choices(range(architecture.vocabulary_size), k=length) for length in LENGTHS]
    with _running_alone():
        alone = [modules.run(range(len(row)), [], input_ids=modules.integers([row]), use_cache=False) for row in rows]
    expected = [result.logits.log_softmax(-1) for result in alone]

    def fault(trial: Callable[[], list[Tensor]]) -> str:
        try:
            pairs = zip(trial(), expected, strict=True)
            errors = [(got.log_softmax(-1) - want[-len(got) :]).abs() for got, want in pairs]
        except NotImplementedError as error:
            return first_line(error)
        except (MemoryError, Refusal):
            raise
        except Exception as error:
            return f"its layers do not take rows together ({first_line(error)})"
        is_close = all((row.nan_to_num(1, 1) < TOLERANCE).all() for row in errors)
        return "" if is_close else DIFFERS

    layers: list[Layer] = []
    packed = partial(_packed, modules, rows, layers, context_length)
    if not (reason := fault(packed)):
        return Verdict(packed, layers)
    cached, recomputed = (partial(_batched, modules, rows, context_length, uses_cache) for uses_cache in (True, False))
    if not fault(cached):
        return Verdict(cached, [], reason, uses_cache=True)
    if cause := fault(recomputed):
        cause = "tokens after a row change its logits, so it is not a causal decoder" if cause == DIFFERS else cause
        raise Refusal(f"This model cannot run: {cause}.")
    return Verdict(recomputed, [], f"{reason}; and its cache cannot serve a batch, so every token costs its whole row")


def _packed(modules: Modules, rows: list[list[int]], layers: list[Layer], context_length: int) -> list[Tensor]:
    """The paged route's trial: half of each row, then the rest in the opposite order. It fills `layers`."""
    places_of_rows = [[(number, at) for at in range(len(row))] for number, row in enumerate(rows)]
    first = [place for row in places_of_rows for place in row[: len(row) // 2]]
    second = [place for row in places_of_rows[::-1] for place in row[len(row) // 2 :]]
    stored: dict[int, list[Tensor]] = {}

    def step(places: list[tuple[int, int]], known: list[tuple[int, int]]) -> dict[tuple[int, int], Tensor]:
        (row, at), (key_row, key_at), numbers = modules.integers(places).T, modules.integers(known).T, count()

        def attend(call: Call) -> Tensor:
            if (index := next(numbers)) == len(layers):
                layers.append(read_layer(call, context_length))
            earlier, layer = stored.get(index, [call.keys[:0]] * 2), layers[index]
            keys, values = stored[index] = [
                torch.cat(pair) for pair in zip(earlier, (call.keys, call.values), strict=True)
            ]
            start = modules.integers(layer.attention.first_keys(at.cpu().numpy()))
            mask = (row[:, None] == key_row) & (start[:, None] <= key_at) & (key_at <= at[:, None])
            return _attention(layer, call.queries, keys, values, mask)

        tokens = [rows[number][position] for number, position in places]
        result = run_packed(modules, attend, tokens, [at.tolist()], range(len(places)), [])
        return dict(zip(places, result.logits, strict=True))

    logits = step(first, first) | step(second, first + second)
    return [torch.stack([logits[place] for place in row]) for row in places_of_rows]


def _attention(layer: Layer, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """What our kernels compute for this layer, in torch."""
    attention = layer.attention
    keys, values = (x.repeat_interleave(attention.heads // x.shape[1], 1) for x in (keys, values))
    scores = torch.einsum("qhd,khd->hqk", queries, keys) * attention.softmax_scale
    if cap := attention.soft_cap:
        scores = cap * torch.tanh(scores / cap)
    scores = scores.masked_fill(~mask, -math.inf)
    if layer.sinks is not None:
        scores = torch.cat([scores, layer.sinks.to(scores).reshape(-1, 1, 1).expand(-1, len(queries), 1)], -1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(keys)], values)


def _batched(modules: Modules, rows: list[list[int]], context_length: int, uses_cache: bool) -> list[Tensor]:
    """The plain route's trial: a token at a time, in two batches that take turns, one of them padded."""
    batches, logits = Batches(modules, context_length, uses_cache), [list[Tensor]() for _ in rows]
    for left in (2, 1, 0):
        wanted = [Wanted(tuple(row[: len(row) - left]), [len(row) - left - 1], []) for row in rows if len(row) > left]
        for parts, (found, _) in zip(logits, batches.run(wanted), strict=False):
            parts.append(found)
    return [torch.cat(parts) for parts in logits]
