"""Each backend's recurrent operations, against a plain loop over the tokens of every span in turn."""

import random

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize, silu, softplus

from pipeline.backends.device.waves import plan_waves
from pipeline.backends.recurrence import Convolution, Scan, StateSpec
from pipeline.backends.select import open_backend
from pipeline.backends.torch.chains import Field, plan_chains
from pipeline.config.validate import validate
from pipeline.core.step import NO_STATE, RecurrentSpan, Step
from pipeline.models.layers.recurrent import split_columns
from tests.support.hardware import only

BACKENDS = only("cpu", "mlx", "torch", "torch triton", "metal", "cuda")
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
        with self.backend.active():
            self.recurrence.expect_layer(SPEC, sum(WIDTHS), self.mix)

    def mix(self, x, pool, plan):
        recurrence, constants = self.recurrence, self.recurrence.constants
        *qkv, gate, other_gate, steps, strengths = split_columns(x, *WIDTHS)
        if self.kind == "convolve":
            convolution = Convolution(constants(FILTER), constants(BIAS))
            return recurrence.convolve(pool, qkv[2], convolution, plan, (gate, other_gate))
        scan = Scan(KEY_HEADS, *map(constants, (RATES, STEP_BIAS, NORM)), EPSILON, LIMITS)
        if self.kind == "mamba2":
            return recurrence.mamba2(pool, qkv, steps, constants(SKIP), gate, scan, plan)
        return recurrence.gated_delta(pool, qkv, steps, strengths, gate, scan, plan)

    def run(self, spans, x):
        ops, device = self.backend.ops, "cuda" if self.backend.has_own_memory else "cpu"
        with self.backend.active():
            plan = self.recurrence.plan(Step(1, recurrent_spans=spans))
            return ops.to_torch(self.mix(ops.from_torch(x.to(device, copy=True)), self.pool, plan)).cpu().clone()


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


@only("torch triton", "cuda")
@KINDS
def test_decoding_rows_update_their_states_in_place(hardware, kind, monkeypatch):
    layer, slots = Layer(hardware, kind), {}
    assert [outcome.fault for outcome in layer.backend.trials.outcomes] == [""]
    for states in layer.pool:  # as unwritten memory may be
        states.rows.fill_(torch.nan)
    # Beside prompts, and then alone: a fork whose source is overwritten, a draft token, and padding.
    x = inputs(spans := spans_of((3, NO_STATE, 0), (1, NO_STATE, 2), (1, 0, 1), (2, NO_STATE, NO_STATE)))
    torch.testing.assert_close(layer.run(spans, x), expected(kind, slots, spans, x), atol=2e-4, rtol=0)
    monkeypatch.setattr(layer.recurrence, "_run", lambda *arguments: pytest.fail("it took the stock path"))
    for entries in ([(0, 3), (1, 0), (2, 2), (2, 1), (NO_STATE, NO_STATE)], [(slot, NO_STATE) for slot in range(4)]):
        x = inputs(spans := spans_of(*((1, *entry) for entry in entries)), seed=1)
        torch.testing.assert_close(layer.run(spans, x), expected(kind, slots, spans, x), atol=2e-4, rtol=0)
    assert all(states.rows[4].isnan().all() for states in layer.pool)


@only("cuda")
@KINDS
def test_many_rows_that_share_slots_do_not_race(hardware, kind):
    layer, slots, rng = Layer(hardware, kind), {}, random.Random(0)
    entries = [(1, NO_STATE, slot) for slot in range(SLOTS)]
    entries += [(1, rng.randrange(SLOTS), rng.randrange(NO_STATE, SLOTS)) for _ in range(500)]
    x = inputs(spans := spans_of(*entries))
    torch.testing.assert_close(layer.run(spans, x), expected(kind, slots, spans, x), atol=2e-4, rtol=0)


@pytest.mark.parametrize("seed", range(40))
def test_chains_give_the_same_states_in_any_order(seed):
    """A state here is the list of the tokens that it has seen."""
    rng, count = random.Random(seed), 3 + seed
    entries = [(rng.choice([1] * 9 + [3]), *rng.choices(range(NO_STATE, count), k=2)) for _ in range(20)]
    table, other_tokens, other_spans = plan_chains(spans := spans_of(*entries))

    def run(spans):
        states, seen = {slot: [f"slot {slot}"] for slot in range(count)}, {}
        for tokens, source, target in spans:
            seen[tokens[0]] = states.get(source, []) + tokens
            states |= {} if target == NO_STATE else {target: seen[tokens[0]]}
        return states, seen

    chains = [[(other_tokens[first:end].tolist(), *slots) for first, end, *slots in other_spans]]
    for row in np.flatnonzero(table[:, Field.IS_FIRST]):
        chains.append([])
        while row >= 0:
            token, source, target, row, _ = table[row].tolist()
            chains[-1].append(([token], source, target))
    in_turn = run([(list(range(first, end)), *slots) for first, end, *slots in spans])
    for order in (chains, chains[::-1]):
        assert run([span for chain in order for span in chain]) == in_turn


def test_rows_that_only_read_one_slot_or_none_run_at_once():
    table = plan_chains(spans_of((1, 0, 1), (1, 0, 2), (1, 3, 3), *[(1, NO_STATE, NO_STATE)] * 2)).table
    assert table[:, Field.IS_FIRST].all()
