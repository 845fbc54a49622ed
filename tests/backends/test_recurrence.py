"""Each backend's recurrent operations, against a plain loop over the tokens of every span in turn."""

import random

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize, silu, softplus

from pipeline.backends.device.waves import plan_waves
from pipeline.backends.recurrence import Convolution, Scan, StateSpec
from pipeline.backends.select import open_backend
from pipeline.config.validate import validate
from pipeline.core.step import NO_STATE, RecurrentSpan, Step
from tests.support.hardware import only

BACKENDS = only("cpu", "mlx", "torch", "metal", "cuda")
KINDS = pytest.mark.parametrize("kind", ["convolve", "gated_delta", "mamba2"])
KEY_HEADS, HEADS, KEY_SIZE, VALUE_SIZE, TAPS, SLOTS = 2, 4, 8, 20, 4, 5
KEYS, VALUES = KEY_HEADS * KEY_SIZE, HEADS * VALUE_SIZE
WIDTHS = [KEYS, KEYS, VALUES, VALUES, VALUES, HEADS, HEADS]  # queries, keys, values, two gates, steps, strengths
SPEC = StateSpec(((TAPS - 1, VALUES), (HEADS, VALUE_SIZE, KEY_SIZE)))
LIMITS, EPSILON = (0.1, 1.5), 0.01


def noise(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


FILTER, BIAS, NORM = noise(0, TAPS, VALUES), noise(1, VALUES), noise(2, VALUES)
RATES, STEP_BIAS, SKIP = torch.tensor([-0.01, -0.1, -1, -8]), noise(3, HEADS), noise(4, HEADS)


def rms_norm(groups):
    return (groups / (groups.square().mean(1, keepdim=True) + EPSILON).sqrt()).flatten() * NORM


def advance(kind, state, row):
    """One token's result, and the next state."""
    query, key, value, gate, other_gate, step, strength = row.split(WIDTHS)
    if kind == "convolve":
        inputs = torch.cat([state, (value * gate)[None]])
        return ((inputs * FILTER).sum(0) + BIAS) * other_gate, inputs[1:]
    query, key = (x.reshape(KEY_HEADS, 1, -1).repeat_interleave(HEADS // KEY_HEADS, 0) for x in (query, key))
    value, step = value.reshape(HEADS, -1), softplus(step + STEP_BIAS).clamp(*LIMITS)
    state = state * (step * RATES).exp()[:, None, None]
    if kind == "mamba2":
        state = state + (value * step[:, None])[..., None] * key
        y = ((state * query).sum(2) + value * SKIP[:, None]).flatten() * silu(gate)
        return rms_norm(y.reshape(KEY_HEADS, -1)), state
    query, key = normalize(query, dim=2) / KEY_SIZE**0.5, normalize(key, dim=2)
    state = state + ((value - (state * key).sum(2)) * strength.sigmoid()[:, None])[..., None] * key
    return rms_norm((state * query).sum(2)) * silu(gate), state


def expected(kind, slots, spans, x):
    results = []
    for span in spans:
        state = torch.zeros(SPEC.shapes[kind != "convolve"]) if span.source == NO_STATE else slots[span.source]
        for row in x[span.first : span.end]:
            result, state = advance(kind, state, row)
            results.append(result)
        slots[span.target] = state
    return torch.stack(results)


class Layer:
    def __init__(self, hardware, kind):
        self.backend, self.kind = open_backend(validate(hardware.groups()), []), kind
        self.recurrence = self.backend.recurrence
        self.pool = self.recurrence.allocate(SPEC, SLOTS)

    def run(self, spans, x):
        recurrence, ops, constants = self.recurrence, self.backend.ops, self.recurrence.constants
        device = "cuda" if self.backend.has_own_memory else "cpu"
        with self.backend.active():
            *qkv, gate, other_gate, steps, strengths = (
                ops.from_torch(p.to(device)) for p in x.clone().split(WIDTHS, 1)
            )
            plan = recurrence.plan(Step(1, recurrent_spans=spans))
            scan = Scan(KEY_HEADS, *map(constants, (RATES, STEP_BIAS, NORM)), EPSILON, LIMITS)
            if self.kind == "convolve":
                convolution = Convolution(constants(FILTER), constants(BIAS))
                y = recurrence.convolve(self.pool, qkv[2], convolution, plan, (gate, other_gate))
            elif self.kind == "mamba2":
                y = recurrence.mamba2(self.pool, qkv, steps, constants(SKIP), gate, scan, plan)
            else:
                y = recurrence.gated_delta(self.pool, qkv, steps, strengths, gate, scan, plan)
            return ops.to_torch(y).cpu().clone()


def spans_of(*entries):
    """From the length, source and target of each."""
    ends = np.cumsum([length for length, _, _ in entries]).tolist()
    return [RecurrentSpan(end - length, end, *slots) for end, (length, *slots) in zip(ends, entries, strict=True)]


def inputs(spans, seed=0):
    return noise(seed, spans[-1].end, sum(WIDTHS))


@BACKENDS
@KINDS
def test_spans_act_as_if_run_one_by_one(hardware, kind, monkeypatch):
    """With few slots, most spans read or overwrite what another span of their step wrote or read."""
    monkeypatch.setattr("pipeline.backends.device.waves.BLOCK_TOKENS", 128)
    monkeypatch.setattr("pipeline.backends.device.waves.LENGTHS", (1, 16, 128))
    monkeypatch.setattr("pipeline.backends.torch.recurrence.TorchRecurrence.round_spans", 7)
    layer, slots, rng, written = Layer(hardware, kind), {}, random.Random(0), [NO_STATE]
    for number, lengths in enumerate([[150, 70, 2, 1], [1] * 9, [1, 1, 1, 2, 2, 3, 5, 9, 17, 1, 4, 1], [1] * 9]):
        entries = []
        for length in lengths:
            entries.append((length, rng.choice(written), rng.randrange(NO_STATE, SLOTS)))
            written.append(entries[-1][2])
        x = inputs(spans := spans_of(*entries), number)
        torch.testing.assert_close(layer.run(spans, x), expected(kind, slots, spans, x), atol=2e-4, rtol=0)


@BACKENDS
@KINDS
def test_a_row_that_is_not_finite_spoils_no_other(hardware, kind):
    layer, slots = Layer(hardware, kind), {}
    x = inputs(spans := spans_of((3, NO_STATE, 1), (9, NO_STATE, 0), (5, NO_STATE, 2)))
    x[3:12] = torch.nan
    torch.testing.assert_close(layer.run(spans, x), expected(kind, slots, spans, x), atol=2e-4, rtol=0, equal_nan=True)
    x = inputs(spans := spans_of((1, 1, 1), (1, NO_STATE, 0), (1, 2, 2)))
    torch.testing.assert_close(layer.run(spans, x), expected(kind, slots, spans, x), atol=2e-4, rtol=0)


@BACKENDS
@KINDS
def test_a_state_that_is_read_can_be_written_to_another_pool(hardware, kind):
    first, second = Layer(hardware, kind), Layer(hardware, kind)
    first.run(spans := spans_of((6, NO_STATE, 1)), inputs(spans))
    with first.backend.active():
        wait = first.recurrence.read([first.pool], 1)
    x = inputs(spans := spans_of((4, 1, 1)), seed=1)
    continued = first.run(spans, x)  # before the wait, which must still give the earlier state
    (row,) = wait()
    assert (row.dtype, row.shape) == (np.uint8, (SPEC.slot_bytes,))
    with second.backend.active():
        second.recurrence.write([second.pool], 3, [np.frombuffer(row.tobytes(), np.uint8)])
    assert torch.equal(second.run(spans_of((4, 3, NO_STATE)), x), continued)


@only("cpu")
@KINDS
@pytest.mark.parametrize(
    ("spans", "error"),
    [
        ([(0, 4, NO_STATE, NO_STATE), (4, 5, SLOTS, 0)], IndexError),
        ([(0, 5, NO_STATE, SLOTS)], IndexError),
        ([(0, 5, -2, 0)], IndexError),
        ([(0, 6, NO_STATE, 0)], ValueError),
        ([(0, 2, NO_STATE, 0), (3, 5, 0, 0)], ValueError),
        ([(0, 5, NO_STATE, 0), (5, 5, 0, 1)], ValueError),
    ],
)
def test_the_kernels_refuse_spans_that_do_not_fit(hardware, kind, spans, error):
    with pytest.raises(error, match=r"spans|rows"):
        Layer(hardware, kind).run([RecurrentSpan(*span) for span in spans], noise(0, 5, sum(WIDTHS)))


def test_a_reused_slot_does_not_make_a_span_wait():
    families = [(9, 0, 1), (5, 1, 2)] * 10
    (blocks,) = plan_waves(spans_of(*families), 64, np.asarray).rounds
    assert [block.tokens.shape for block in blocks] == [(10, 9), (10, 5)]
