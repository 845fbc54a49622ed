"""Drives the scheduler and the cache with a fake model whose slots remember the whole prefix that made them."""

from collections import Counter
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.cache.pool import PagePool
from pipeline.cache.radix import NoReuseCache, RadixCache
from pipeline.engine.engine import MOST_BORROWERS, Engine
from pipeline.engine.request import Ending
from pipeline.engine.scheduler import Scheduler
from pipeline.errors import RowError
from pipeline.options import SamplingOptions, SchedulerOptions
from pipeline.step import Choice, Placed
from tests.support.engines import generate, held_pages


def next_token(history, uniform):
    return hash((*history, uniform)) % 3


class FakeModel:
    def __init__(self):
        self.slots = {}
        self.chosen = []

    def run(self, step):
        size = step.page_size
        tokens = [token if token >= 0 else self.chosen[~token] for token in step.tokens]
        for at, rows, first, end in step.embeddings:
            tokens[at : at + end - first] = rows[first:end]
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
        for i, draw in zip(step.outputs, step.draws, strict=True):
            penalised = {token if token >= 0 else self.chosen[~token] for token in draw.penalised}
            assert penalised == (set(histories[i]) if draw.repetition_penalty != 1 else set())
        chosen = [next_token(histories[i], draw.uniform) for i, draw in zip(step.outputs, step.draws, strict=True)]
        self.chosen = chosen
        return lambda: [Choice(token) for token in chosen]


class FakeEmbedder:
    """An item's rows name it and their place in it. The item -1 cannot be encoded."""

    def axes(self, length, media):
        return None

    def expect(self, items):
        pass

    def rows(self, item):
        if item.key == -1:
            raise RowError("corrupt")
        return [hash((item.key, row)) for row in range(7)]


def fake_engine(pages, page_size, reuse=True, ahead=False, **options):
    cache = (RadixCache if reuse else NoReuseCache)(PagePool(pages, page_size))
    return Engine(FakeModel(), Scheduler(cache, SchedulerOptions(**options), FakeEmbedder()), ahead)


def check_books(scheduler):
    cache, pool = scheduler.cache, scheduler.pool
    nodes = list(cache.root.children.values())
    for node in nodes:
        nodes.extend(node.children.values())
    holders = Counter(page for node in nodes for page in cache.pages_of(node))
    holders.update(page for request in scheduler.running for page in request.pages)
    assert {page: count for page, count in enumerate(pool.holders) if count} == holders
    assert pool.free_pages == pool.pages - len(holders)

    locks = Counter(node for request in scheduler.running for node in request.lock.lineage())
    assert {node: node.locks for node in nodes if node.locks} == locks
    open_pages = [page for each in scheduler.running for page in each.pages[each.computed // pool.page_size :]]
    whole_pages = {page for each in scheduler.running for page in each.pages[: each.computed // pool.page_size]}
    assert len(set(open_pages) - whole_pages) == len(open_pages), "a page is open to two requests"


ROWS = st.lists(
    st.tuples(
        st.integers(0, 24),  # length of the shared prefix
        st.lists(st.integers(0, 2), min_size=1, max_size=12),
        st.integers(1, 10),  # max_tokens
        st.sampled_from([1, 1, 3]),  # n
        st.sampled_from([0.0, 1.0]),
        st.integers(0, 2),  # steps before the next row arrives
    ),
    min_size=4,
    max_size=24,
)


ENDINGS = [Ending(1000), Ending(1000, frozenset({0})), Ending(38)]


def alone(prompt, sampling, ending, key):
    engine = fake_engine(100, 1, reuse=False)
    engine.generate(engine.submit(prompt), sampling, ending, key)
    while not (answers := engine.step()):
        pass
    return answers[0].samples


@pytest.mark.parametrize("ahead", [False, True])
@settings(max_examples=400)
@given(
    rows=ROWS,
    capacity=st.integers(8, 120),
    page_size=st.sampled_from([1, 2, 3, 8]),
    sizes=st.fixed_dictionaries({"chunk_tokens": st.integers(1, 40), "max_running": st.integers(1, 12)}),
    reuse=st.integers(0, 4),
    ending=st.sampled_from(ENDINGS),
)
def test_no_page_leaks_or_has_two_writers(ahead, rows, capacity, page_size, sizes, reuse, ending):
    engine = fake_engine(capacity // page_size, page_size, reuse, ahead, **sizes)
    asked, answers = {}, []

    def progress():
        return engine.steps, len(engine.scheduler.waiting), len(engine.scheduler._choosing)

    def step():
        before = progress()
        answers.extend(engine.step())
        check_books(engine.scheduler)
        assert before != progress() or not engine.busy, "stalled"

    for index, (shared, tail, max_tokens, n, temperature, pause) in enumerate(rows):
        prompt = [at % 3 for at in range(shared)] + tail
        handle = engine.submit(prompt)
        sampling = SamplingOptions(max_tokens, temperature, n=n, repetition_penalty=1.0 + index % 2)
        asked[handle] = prompt, sampling, ending, str(index)
        engine.generate(handle, *asked[handle][1:])
        for _ in range(pause):
            step()
    while engine.busy:
        step()

    assert sorted(answer.handle for answer in answers) == list(asked)
    for answer in answers:
        for sample, cold in zip(answer.samples, alone(*asked[answer.handle]), strict=True):
            if len(cold.tokens) - 1 <= engine.scheduler.pool.capacity_tokens:
                assert (sample.tokens, sample.finish_reason) == (cold.tokens, cold.finish_reason)
            else:
                assert "cache.device_size" in sample.error
    assert held_pages(engine) == 0


@given(st.lists(st.lists(st.integers(0, 2), max_size=9), min_size=1, max_size=30), st.integers(1, 20), st.booleans())
def test_sorted_rows_compute_each_distinct_token_once(tails, chunk_tokens, ahead):
    prompts = sorted([0] * 11 + tail + [7] for tail in tails)
    engine = fake_engine(1000, 4, ahead=ahead, chunk_tokens=chunk_tokens)
    generate(engine, prompts, 2)
    assert engine.prefill_tokens == len({tuple(each[: end + 1]) for each in prompts for end in range(len(each))})


@settings(max_examples=200)
@given(
    rows=st.lists(st.lists(st.integers(-4, 1), min_size=1, max_size=4), min_size=2, max_size=16),
    capacity=st.integers(48, 120),
    page_size=st.sampled_from([1, 2, 8]),
    chunk_tokens=st.integers(1, 20),
    ahead=st.booleans(),
)
def test_items_are_scattered_by_position_and_never_mistaken(rows, capacity, page_size, chunk_tokens, ahead):
    """A negative entry is an item, as two runs of one placeholder. The others are tokens."""
    engine, expected = fake_engine(capacity // page_size, page_size, ahead=ahead, chunk_tokens=chunk_tokens), {}
    for row in rows:
        tokens, history, media = [], [], []
        for entry in row:
            if entry < 0:
                media.append(Placed(SimpleNamespace(key=entry), ((len(tokens), 3), (len(tokens) + 4, 4))))
            embeddings = [hash((entry, at)) for at in range(7)]
            tokens += [entry] if entry >= 0 else [2, 2, 2, 0, 2, 2, 2, 2]
            history += [entry] if entry >= 0 else [*embeddings[:3], 0, *embeddings[3:]]
        for _ in range(9):
            history.append(next_token(history, 0.0))
        engine.generate(handle := engine.submit(tokens, media), SamplingOptions(max_tokens=9), Ending(1000))
        expected[handle] = "prefill: corrupt" if -1 in row else history[-9:]
    found = {}
    while engine.busy:
        found |= {each.handle: each.samples[0].error or each.samples[0].generated for each in engine.step()}
        check_books(engine.scheduler)
    assert found == expected
    assert held_pages(engine) == 0


def test_running_ahead_hands_over_a_step_before_it_waits_for_the_last():
    engine, events = fake_engine(100, 4, ahead=True), []
    run = engine.model.run

    def recorded(step):
        number, outcome = engine.steps, run(step)
        events.append(f"run {number}")
        return lambda: events.append(f"wait {number}") or outcome()

    engine.model.run = recorded
    generate(engine, [[1, 2]], 3)
    assert events == ["run 0", "run 1", "wait 0", "run 2", "wait 1", "wait 2"]


def test_a_step_mixes_decoding_with_prefill():
    engine = fake_engine(100, 4, chunk_tokens=8)
    for prompt in ([1, 2], [2] * 30):
        engine.generate(engine.submit(prompt), SamplingOptions(max_tokens=9), Ending(100))
    engine.step()
    assert list(engine.scheduler.schedule().positions) == [2, *range(6, 13)]


def test_eviction_takes_the_prefix_used_longest_ago():
    engine = fake_engine(25, 1)
    old, recent = [0] * 10, [1] * 10
    for prompt in (old, recent, [2] * 10):
        generate(engine, [prompt], 1)
    assert [generate(engine, [prompt], 1)[0][0].cached_tokens for prompt in (recent, old)] == [9, 0]


def test_freed_pages_are_used_before_fresh_ones():
    engine = fake_engine(1000, 4, reuse=False, max_running=1)
    generate(engine, [[index] * 7 for index in range(50)], 2)
    assert len(engine.scheduler.pool.holders) == 2


def test_duplicates_cannot_pile_up_without_bound():
    engine = fake_engine(10, 4)
    for _ in range(MOST_BORROWERS + 1):
        engine.generate(engine.submit([1]), SamplingOptions(max_tokens=1), Ending(100))
    assert not engine.wants_rows
    assert (len(engine.step()), engine.wants_rows) == (MOST_BORROWERS + 1, True)
