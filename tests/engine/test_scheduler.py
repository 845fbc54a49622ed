"""Drives the scheduler and the cache with a fake model."""

from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.core.options import SamplingOptions
from pipeline.core.step import MediaPlaceholder
from pipeline.engine.engine import MAX_DUPLICATES
from pipeline.engine.params import ChooseParams, GenerateParams, Prompt, StopConditions
from pipeline.engine.request import Request
from pipeline.engine.step_builder import StepBuilder
from tests.support.engines import NO_STOP, add_generate, distinct_tokens, generate, held_pages
from tests.support.fake_engine import check_books, checked_step, fake_engine, next_token, tiered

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


ENDINGS = [StopConditions(1000), StopConditions(1000, frozenset({0})), StopConditions(38)]


def alone(prompt, sampling, ending, key):
    engine = fake_engine(100, 1, reuse=False)
    add_generate(engine, prompt, sampling, ending, key)
    while not (answers := engine.step()):
        pass
    return answers[0].samples


@pytest.mark.parametrize("overlap", [False, True])
@settings(max_examples=400)
@given(
    rows=ROWS,
    capacity=st.integers(8, 120),
    page_size=st.sampled_from([1, 2, 3, 8]),
    sizes=st.fixed_dictionaries({"chunk_tokens": st.integers(1, 40), "max_running": st.integers(1, 12)}),
    reuse=st.integers(0, 4),
    ending=st.sampled_from(ENDINGS),
    states=st.sampled_from([0, 0, 0, 2, 3, 6]),
)
def test_no_page_leaks_or_has_two_writers(overlap, rows, capacity, page_size, sizes, reuse, ending, states):
    engine = fake_engine(capacity // page_size, page_size, reuse, overlap, states=states, **sizes)
    asked, answers = {}, []

    for index, (shared, tail, max_tokens, n, temperature, pause) in enumerate(rows):
        prompt = [at % 3 for at in range(shared)] + tail
        sampling = SamplingOptions(max_tokens, temperature, n=n, repetition_penalty=1.0 + index % 2)
        row = prompt, sampling, ending, str(index)
        asked[add_generate(engine, *row)] = row
        for _ in range(pause):
            answers += checked_step(engine)
    while engine.busy:
        answers += checked_step(engine)

    assert sorted(answer.request_id for answer in answers) == list(asked)
    for answer in answers:
        for sample, cold in zip(answer.samples, alone(*asked[answer.request_id]), strict=True):
            if len(cold.tokens) - 1 <= engine.cache.pool.capacity_tokens:
                assert (sample.tokens, sample.finish_reason) == (cold.tokens, cold.finish_reason)
            else:
                assert "cache.device_size" in sample.error
    assert held_pages(engine) == 0


@given(st.lists(st.lists(st.integers(0, 2), max_size=9), min_size=1, max_size=30), st.integers(1, 20), st.booleans())
def test_sorted_rows_compute_each_distinct_token_once(tails, chunk_tokens, overlap):
    prompts = sorted([0] * 11 + tail + [7] for tail in tails)
    engine = fake_engine(1000, 4, overlap=overlap, chunk_tokens=chunk_tokens)
    generate(engine, prompts, 2)
    assert engine.prefill_tokens == distinct_tokens(prompts)


@settings(max_examples=200)
@given(
    rows=st.lists(st.lists(st.integers(-4, 1), min_size=1, max_size=4), min_size=2, max_size=16),
    capacity=st.integers(48, 120),
    page_size=st.sampled_from([1, 2, 8]),
    chunk_tokens=st.integers(1, 20),
    overlap=st.booleans(),
)
def test_items_are_scattered_by_position_and_never_mistaken(rows, capacity, page_size, chunk_tokens, overlap):
    """A negative entry is an item, as two runs of one placeholder. The others are tokens."""
    engine, expected = fake_engine(capacity // page_size, page_size, overlap=overlap, chunk_tokens=chunk_tokens), {}
    for row in rows:
        tokens, history, media = [], [], []
        for entry in row:
            if entry < 0:
                media.append(MediaPlaceholder(SimpleNamespace(key=entry), ((len(tokens), 3), (len(tokens) + 4, 4))))
            embeddings = [hash((entry, at)) for at in range(7)]
            tokens += [entry] if entry >= 0 else [2, 2, 2, 0, 2, 2, 2, 2]
            history += [entry] if entry >= 0 else [*embeddings[:3], 0, *embeddings[3:]]
        for _ in range(9):
            history.append(next_token(history, 0.0))
        request_id = add_generate(engine, tokens, SamplingOptions(max_tokens=9), StopConditions(1000), media=media)
        expected[request_id] = "prefill: corrupt" if -1 in row else history[-9:]
    found = {}
    while engine.busy:
        found |= {row.request_id: row.samples[0].error or row.samples[0].generated for row in engine.step()}
        check_books(engine.scheduler)
    assert found == expected
    assert held_pages(engine) == 0


def test_overlap_scheduling_hands_over_a_step_before_it_waits_for_the_last():
    engine, events = fake_engine(100, 4, overlap=True), []
    run = engine.model.run

    def recorded(step):
        number, outcome = engine.steps, run(step)
        events.append(f"run {number}")
        return lambda: events.append(f"wait {number}") or outcome()

    engine.model.run = recorded
    generate(engine, [[1, 2]], 3)
    assert events == ["run 0", "run 1", "wait 0", "run 2", "wait 1", "wait 2"]


@pytest.mark.parametrize("states", [0, 8])
@pytest.mark.parametrize("overlap", [False, True])
def test_steady_rows_make_the_steps_that_they_would_make_one_by_one(monkeypatch, overlap, states):
    def steps():
        engine, made = fake_engine(30, 3, overlap=overlap, states=states, long_rope_after=20, chunk_tokens=7), []
        engine.observer = SimpleNamespace(added=lambda *_: None, stepped=lambda step, _: made.append(step))
        generate(engine, [[0] * 6 + [row % 3] * row for row in range(6)], 25, temperature=1.0)
        assert engine.scheduler.preemptions
        return [replace(step, catch_up=None) for step in made]

    in_bulk, add_steady = [], StepBuilder.add_steady
    monkeypatch.setattr(StepBuilder, "add_steady", lambda *given: in_bulk.extend(given[1]) or add_steady(*given))
    found = steps()
    assert len(in_bulk) > 6 * 20
    monkeypatch.setattr(Request, "begin_steady", lambda _: None)
    assert found == steps()


@pytest.mark.parametrize(
    "params",
    [ChooseParams(tuple(product(range(2), repeat=3))), GenerateParams(SamplingOptions(max_tokens=3), NO_STOP)],
    ids=["choose", "generate"],
)
@pytest.mark.parametrize("has_states", [False, True], ids=["host tier", "states"])
def test_a_request_that_stays_for_the_next_turn_is_not_scheduled_again(has_states, params):
    def tokens_computed(overlap):
        engine = fake_engine(99, 4, overlap=overlap, states=40)
        engine = engine if has_states else tiered(99, 4, 400, None, "write_back", overlap=overlap)
        counts, prompt = [], Prompt([1, 2, 0])
        engine.observer = SimpleNamespace(
            added=lambda *_: None, stepped=lambda step, _: counts.append(len(step.tokens))
        )
        prompt.is_continued = True
        engine.add_request(prompt, params)
        while engine.busy:
            engine.step()
        engine.close()
        return sum(counts)

    assert tokens_computed(overlap=True) == tokens_computed(overlap=False)


def test_an_engine_is_idle_once_it_has_given_its_last_output():
    """Or a kept model would take the job to have broken off, and load its weights again."""
    engine = fake_engine(100, 4, overlap=True)
    add_generate(engine, [1, 2], SamplingOptions(max_tokens=9), StopConditions(100, frozenset(range(3))))
    while not engine.step():
        pass
    assert (engine.steps, engine.busy) == (2, False)


def test_a_step_mixes_decoding_with_prefill():
    engine = fake_engine(100, 4, chunk_tokens=8)
    for prompt in ([1, 2], [2] * 30):
        add_generate(engine, prompt, SamplingOptions(max_tokens=9), StopConditions(100))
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
    assert len(engine.cache.pool.ref_counts) == 2


def test_duplicates_cannot_pile_up_without_bound():
    engine = fake_engine(10, 4)
    for _ in range(MAX_DUPLICATES + 1):
        add_generate(engine, [1], SamplingOptions(max_tokens=1), StopConditions(100))
    assert not engine.wants_rows
    assert (len(engine.step()), engine.wants_rows) == (MAX_DUPLICATES + 1, True)
