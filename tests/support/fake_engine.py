"""An engine over a fake model of three tokens, whose slots remember the whole prefix that made them."""

import itertools
import random
import uuid
from collections import Counter

import fsspec
import numpy as np

from pipeline.backends.draws import draws_of
from pipeline.cache.manager import CacheManager
from pipeline.cache.pool import PagePool
from pipeline.cache.radix import RadixTree
from pipeline.cache.states import StateCache
from pipeline.cache.tiers.controller import Controller, HostPool
from pipeline.cache.tiers.forecast import Forecast
from pipeline.cache.tiers.lower_tiers import LowerTiers
from pipeline.cache.tiers.states import LowerStates, StateStore
from pipeline.cache.tiers.store import Store
from pipeline.cache.tiers.store_folder import StoreFolder
from pipeline.cache.windows import NO_PAGE, WindowCache, least_pages
from pipeline.core.masks import unpacked
from pipeline.core.options import SchedulerOptions
from pipeline.core.step import NO_STATE, TokenOutput
from pipeline.engine.engine import Engine
from pipeline.engine.speculative.speculator import Speculator
from pipeline.errors import RowError

RECORDS, NUMBERS = {}, itertools.count(1)
POISON = 9  # after this token, no number is finite
LONG = 100  # added to a token that is computed with long RoPE


def next_token(history, uniform, allowed=b""):
    tokens = [token for token in range(3) if not allowed or unpacked(allowed, 3)[token]] or [0]
    return tokens[hash((*history, uniform)) % len(tokens)]


def logprob(history, token):
    """A whole number, so that sums are exact."""
    return -float(hash((token, *history)) % 9973)


def state(history):
    return np.array([logprob(history, -1), len(history)])


def _output(history, metadata=None, uniform=0.0, mask=b""):
    if POISON in history:
        return TokenOutput(-1)
    if metadata is None:
        return TokenOutput(0, values=state(history))
    token = next_token(history, uniform, mask)
    return TokenOutput(
        token, logprob(history, token), values=[logprob(history, wanted) for wanted in metadata.logprob_tokens]
    )


class FakeModel:
    """With `is_recurrent`, a slot of its state pool remembers the prefix that made it too."""

    def __init__(self, is_recurrent=False, window=None):
        self.window, self.window_slots = window, {}
        self.slots, self.states, self.is_recurrent = {}, {}, is_recurrent
        self.sampled = []

    def close(self):
        pass

    def run(self, step):
        size = step.page_size
        tokens = [token if token >= 0 else self.sampled[~token] for token in step.tokens]
        for at, rows, first, end in step.embeddings:
            tokens[at : at + end - first] = rows[first:end]
        for at, count in step.long_context:
            tokens[at : at + count] = [token + LONG for token in tokens[at : at + count]]
        writers = {}
        for slot, table in zip(step.slots, step.table_starts, strict=True):
            assert writers.setdefault(slot // size, table) == table, "a page has two writers"
        assert len({*step.slots, *step.copy_to}) == len(step.slots) + len(step.copy_to), "a slot is written twice"

        for slot, token, position in zip(step.slots, tokens, step.positions, strict=True):
            self.slots[slot] = [token, position, None]
        for source, target in zip(step.copy_from, step.copy_to, strict=True):
            self.slots[target] = self.slots[source]

        histories = []
        for slot, position, table in zip(step.slots, step.positions, step.table_starts, strict=True):
            read = [self.slots[step.pages[table + at // size] * size + at % size] for at in range(position + 1)]
            history = tuple(token for token, _, _ in read)
            self.slots[slot][2] = history
            assert [made_by for _, _, made_by in read] == [history[: at + 1] for at in range(position + 1)]
            histories.append(history)
        if self.window:
            self._attend_in_windows(step, histories)
        if self.is_recurrent:
            self._run_spans(step, histories)
        for i, metadata in zip(step.logits_indexes, step.sampling, strict=True):
            penalised = {token if token >= 0 else self.sampled[~token] for token in metadata.penalised}
            assert penalised == (set(histories[i]) if metadata.repetition_penalty != 1 else set())
        draws = draws_of(step, 3)
        outputs = [
            _output(histories[i], draws.rows[row], draws.uniforms[row].item(), draws.mask(row))
            for row, i in enumerate(step.logits_indexes)
        ]
        outputs += [_output(histories[i]) for i in step.state_indexes]
        self.sampled = [max(output.token, 0) for output in outputs[: len(step.logits_indexes)]]
        return lambda: outputs

    def _attend_in_windows(self, step, histories):
        size, slots = step.page_size, self.window_slots

        def mapped(slot):
            assert step.window_pages[slot // size] != NO_PAGE
            return step.window_pages[slot // size] * size + slot % size

        written = [*map(mapped, step.slots + step.copy_to)]
        assert len(set(written)) == len(written), "a window slot is written twice"
        slots.update(zip(map(mapped, step.slots), histories, strict=True))
        slots.update({mapped(to): slots[mapped(of)] for of, to in zip(step.copy_from, step.copy_to, strict=True)})
        for history, table in zip(histories, step.table_starts, strict=True):
            for at in range(max(len(history) - self.window, 0), len(history)):
                assert slots[mapped(step.pages[table + at // size] * size + at % size)] == history[: at + 1]

    def _run_spans(self, step, histories):
        for slot, rows in step.state_loads:
            self.states[slot] = RECORDS[int(rows[0].view(np.int64)[0])]
        spans = step.recurrent_spans
        assert [at for span in spans for at in range(span.first, span.end)] == list(range(len(step.tokens)))
        for first, end, source, target in spans:
            assert first < end
            assert step.table_starts[first] == step.table_starts[end - 1]
            assert (() if source == NO_STATE else self.states[source]) == histories[first][:-1], "a wrong state"
            self.states[target] = histories[end - 1]


class Movable(FakeModel):
    """A row of bytes is the number of a slot's record. So one that is read before it has arrived names nothing."""

    row_bytes, state_bytes = (8, 8), (8,)

    def __init__(self, hazard, is_recurrent):
        super().__init__(is_recurrent)
        self.hazard = hazard

    def read_state(self, slot):
        RECORDS[number := next(NUMBERS)] = self.states[slot]
        assert POISON not in self.states[slot], "a non-finite state leaves the device"
        return lambda: self.hazard("device") or [np.array([number]).view(np.uint8)]

    def read_kv(self, slots):
        numbers = [next(NUMBERS) for _ in slots]
        RECORDS.update({number: list(self.slots[slot]) for number, slot in zip(numbers, slots, strict=True)})
        assert all(POISON not in RECORDS[number][2] for number in numbers), "a non-finite slot leaves the device"
        rows = np.array(numbers)[:, None]
        return lambda: self.hazard("device") or [rows.view(np.uint8), (-rows).view(np.uint8)]

    def stage_kv(self, shape, fill):
        fill(rows := np.empty(shape, np.uint8))
        return self.hazard("device") or rows.view(np.int64).ravel().tolist()

    def run(self, step):
        if step.wait_for_layer:
            first, second = step.wait_for_layer(0), step.wait_for_layer(1)
            assert first == [-number for number in second]
            assert len({*step.load_slots, *step.slots, *step.copy_to}) == len(
                step.load_slots + step.slots + step.copy_to
            )
            self.slots.update(
                {slot: list(RECORDS[number]) for slot, number in zip(step.load_slots, first, strict=True)}
            )
        return super().run(step)


class Unsteady(StoreFolder):
    def read(self, *arguments):
        return self.hazard("storage") or super().read(*arguments)

    def write(self, *arguments, **settings):
        return self.hazard("storage") or super().write(*arguments, **settings)


class Oracle:
    """Knows the fake model's greedy tokens, and is wrong about a share of them."""

    def __init__(self, wrong):
        self._wrong, self._rng = wrong, random.Random(0)

    def draft(self, requests, counts):
        drafts = []
        for request, count in zip(requests, counts, strict=True):
            history = list(request.tokens)
            for _ in range(count):
                history.append((next_token(history, 0.0) + (self._rng.random() < self._wrong)) % 3)
            drafts.append(history[len(request.tokens) :])
        return drafts

    def close(self):
        pass


class FakeEmbedder:
    """An item's rows name it and their place in it. The item -1 cannot be encoded."""

    bidirectional, encoded = False, 0

    def mrope_positions(self, length, media):
        return None

    def expect(self, items):
        pass

    def close(self):
        pass

    def rows(self, item):
        if item.key == -1:
            raise RowError("corrupt")
        return [hash((item.key, row)) for row in range(7)]


def _engine(model, cache, overlap, drafter, options, long_rope_after=None):
    speculator = drafter and Speculator(drafter, max_tokens=8, max_rows=4)
    return Engine(
        model, cache, SchedulerOptions(**options), overlap, FakeEmbedder(), speculator, long_rope_after=long_rope_after
    )


def fake_engine(pages, page_size, reuse=True, overlap=False, drafter=None, states=0, long_rope_after=None, **options):
    """With `states`, the model is recurrent and has a pool of that many."""
    tree = RadixTree(PagePool(pages, page_size))
    cache = CacheManager(tree, reuse=reuse, states=StateCache(tree, states, reuse=reuse) if states else None)
    return _engine(FakeModel(bool(states)), cache, overlap, drafter, options, long_rope_after)


def windowed(pages, page_size, window, spare_pages, chunk, reuse=True, overlap=False, drafter=None, **options):
    """A fake engine whose window layers have the least pool for chunks of `chunk` tokens, and `spare_pages` more."""
    tree = RadixTree(PagePool(pages, page_size))
    windows = WindowCache(tree, PagePool(least_pages(window, chunk, page_size) + spare_pages, page_size), window, chunk)
    return _engine(
        FakeModel(window=window), CacheManager(tree, reuse=reuse, windows=windows), overlap, drafter, options
    )


def tiered(
    pages,
    page_size,
    host,
    url,
    policy,
    hazard=lambda _: None,
    overlap=False,
    drafter=None,
    memory=400,
    states=0,
    forecasts=False,
    **options,
):
    """A fake engine with `host` tokens of host memory and a store at `url`. `hazard` is called before each copy."""
    model, tree = Movable(hazard, bool(states)), RadixTree(PagePool(pages, page_size))
    pool, store, state_store = HostPool(host, model.row_bytes), None, None
    for layer in pool.layers:
        layer[:] = 0
    if url:
        folder = Unsteady(url)
        folder.hazard = hazard
        store = Store(folder, "fake", model.row_bytes, memory)
        state_store = StateStore(store, folder, "fake", model.state_bytes, memory)
    controller, forecast = Controller(model, pool), Forecast(tree, host) if forecasts else None
    lower_states = LowerStates(tree, controller, host // 10, state_store, policy, forecast) if states else None
    tiers = LowerTiers(tree, controller, store, policy, lower_states, forecast)
    cache = CacheManager(tree, tiers, states=StateCache(tree, states, lower_states) if states else None)
    return _engine(model, cache, overlap, drafter, options)


def new_store():
    return f"memory://{uuid.uuid4().hex}"


def forget_stores():
    RECORDS.clear()
    fsspec.filesystem("memory").store.clear()


def check_host(cache):
    nodes = cache.tree.root.descendants()
    assert all(node.slots or node.host_slots for node in nodes), "a node is in no tier"
    assert all(node.parent.slots for node in nodes if node.slots and node.parent.parent), "a gap on the device"
    slots = [slot for node in nodes for slot in node.host_slots]
    assert len(set(slots)) == len(slots) == cache.tiers._host_tokens


def check_books(scheduler):
    tree, pool = scheduler.cache.tree, scheduler.cache.pool
    nodes = tree.root.descendants()
    holders = Counter(page for node in nodes for page in tree.pages_of(node))
    holders.update(page for request in scheduler.running for page in request.pages)
    assert {page: count for page, count in enumerate(pool.ref_counts) if count} == holders
    assert pool.free_pages == pool.pages - len(holders)

    locks = Counter(node for request in scheduler.running for node in request.node.lineage())
    assert {node: node.locks for node in nodes if node.locks} == locks
    open_pages = [
        page for request in scheduler.running for page in request.pages[request.num_computed // pool.page_size :]
    ]
    whole_pages = {
        page for request in scheduler.running for page in request.pages[: request.num_computed // pool.page_size]
    }
    assert len(set(open_pages) - whole_pages) == len(open_pages), "a page is open to two requests"
    if states := scheduler.cache.states:
        check_states(states, nodes, scheduler.running)
    if windows := scheduler.cache.windows:
        check_windows(windows, holders, scheduler.running)


def check_windows(windows, held_pages, running):
    mapped = {page: own for page, own in enumerate(windows.table) if own != NO_PAGE}
    assert set(mapped) <= set(held_pages)
    assert {page: count for page, count in enumerate(windows.pool.ref_counts) if count} == Counter(mapped.values())
    assert set(windows._sequences) == set(running)
    pinned = (
        (*request.pages[window.first : window.end], *window.sources) for request, window in windows._sequences.items()
    )
    assert windows._pins == Counter(itertools.chain(*pinned))
    assert sorted([*windows._pins, *windows._wanted, *windows._unwanted]) == sorted(mapped)


def check_states(states, nodes, running):
    assert set(states._sequences) == set(running)
    assert set(states._saved) == {node for node in nodes if node.state != NO_STATE}
    assert all(node.slots for node in states._saved), "a state outlives its KV"
    holders = Counter(node.state for node in nodes)
    for slots in states._sequences.values():
        holders.update([slots.own, *slots.by_position.values(), *slots.unchecked, slots.continued])
    del holders[NO_STATE]
    assert {slot: count for slot, count in enumerate(states.pool.ref_counts) if count} == holders


def checked_step(engine):
    def progress():
        return engine.steps, engine.scheduler.backlog, len(engine.scheduler._in_flight)

    before, answers = progress(), engine.step()
    check_books(engine.scheduler)
    assert before != progress() or not engine.busy, "stalled"
    return answers
