"""The three tiers under a fake model, with copies that are late or fail."""

import random
import threading
import time
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.cache.tiers import controller
from pipeline.core.options import SamplingOptions
from pipeline.engine.constraints import Constraints
from pipeline.engine.params import Prompt, ScoreParams, StopConditions
from pipeline.errors import BrokenRun
from tests.support.engines import Script, add_generate, distinct_tokens, generate, random_tokens, results
from tests.support.fake_engine import (
    POISON,
    check_host,
    checked_step,
    fake_engine,
    forget_stores,
    new_store,
    next_token,
    tiered,
)

POLICIES = ["write_through_selective", "write_through", "write_back"]


def hazards(seed, failing=None):
    rng = random.Random(seed)

    def hazard(where):
        if rng.random() < 0.2:
            time.sleep(0.001)
        if where == failing and rng.random() < 0.1:
            raise OSError("out of order")

    return hazard


@pytest.fixture(autouse=True)
def forgetting():
    yield
    forget_stores()


def continuation(prompt, tokens):
    history = list(prompt)
    for _ in range(tokens):
        history.append(next_token(history, 0.0))
    return history[len(prompt) :]


STEMS = [random.Random(seed).choices(range(3), k=45) for seed in range(4)]
ROWS = st.tuples(
    st.sampled_from(STEMS),
    st.integers(0, 45),
    st.lists(st.sampled_from([0, 1, 2] * 9 + [POISON]), min_size=1, max_size=6),
    st.integers(0, 6),
)


@settings(max_examples=150)
@given(
    rows=st.lists(ROWS, min_size=6, max_size=20),
    capacity=st.integers(64, 120),
    page_size=st.sampled_from([1, 3, 8]),
    host=st.sampled_from([0, 20, 70, 1000]),
    stores=st.booleans(),
    policy=st.sampled_from(POLICIES),
    failing=st.sampled_from([None, None, "storage", "device"]),
    overlap=st.booleans(),
    forecasts=st.booleans(),
    sizes=st.fixed_dictionaries({"chunk_tokens": st.integers(5, 60), "max_running": st.integers(1, 6)}),
    transfer=st.sampled_from([64, 2**20]),
    seed=st.integers(0, 99),
)
def test_no_leak_stall_or_read_of_a_page_in_flight(
    rows, capacity, page_size, host, stores, policy, failing, overlap, forecasts, sizes, transfer, seed
):
    threads, url = threading.active_count(), new_store() if stores or not host else None
    for _ in range(2):  # the second engine finds the first one's store
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(controller, "TRANSFER_BYTES", transfer)
            engine = tiered(
                capacity // page_size,
                page_size,
                host,
                url,
                policy,
                hazards(seed, failing),
                overlap,
                forecasts=forecasts,
                **sizes,
            )
        cache, expected, answers = engine.cache, {}, []
        with closing(engine):
            try:
                for stem, length, tail, pause in rows:
                    prompt = stem[:length] + tail
                    request_id = add_generate(engine, prompt, SamplingOptions(max_tokens=4), StopConditions(1000))
                    expected[request_id] = [] if POISON in tail else continuation(prompt, 4)
                    answers += [answer for _ in range(pause) for answer in checked_step(engine)]
                    check_host(cache)
                while engine.busy:
                    answers += checked_step(engine)
                assert {answer.request_id: answer.samples[0].generated for answer in answers} == expected
                engine.cache.flush(is_last=True)
                empty(cache)
                assert not cache.tree.root.children
                assert all(pool.free_pages == pool.pages for pool in (cache.pool, cache.tiers.host))
            except BrokenRun as error:
                assert (failing, "out of order" in str(error)) == ("device", True)
    assert threading.active_count() == threads


def empty(cache):
    cache.tiers.controller.wait_for_writes()
    cache.begin_step()
    for node in cache.tree.root.descendants():
        node.should_save = False
    cache.evict_all()
    for node in list(cache.tree.root.children.values()):
        cache.tiers._evict_from_host(node)


DOCUMENTS = [[index, *random_tokens(99, index)] for index in range(10, 30)]
QUESTIONS = [document + [question] * 5 for question in range(3) for document in DOCUMENTS]
QUESTIONS = [[token + 10 for token in prompt] for prompt in QUESTIONS]  # and so no poison


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("tier", ["host", "storage"])
def test_a_pool_of_a_tenth_computes_each_distinct_token_once(policy, tier):
    lower = (10_000, None) if tier == "host" else (0, new_store())
    with closing(tiered(230, 1, *lower, policy, max_running=2)) as engine:
        generate(engine, QUESTIONS, 2)
        assert engine.prefill_tokens == distinct_tokens(QUESTIONS)
        assert engine.cache.hits[tier] > 35 * 99


@pytest.mark.parametrize(
    ("policy", "before", "after"), [(POLICIES[0], 105, 105), (POLICIES[1], 110, 110), (POLICIES[2], 0, 110)]
)
def test_what_each_policy_writes_and_when(policy, before, after):
    first, second = QUESTIONS[0], QUESTIONS[len(DOCUMENTS)]

    def stored():
        cache.tiers.controller.wait_for_writes()
        lengths = [sum(len(rows[0]) for rows in cache.tiers.store.read(keys, 0, len(keys))) for keys in (first, second)]
        return sum(lengths) - min(*lengths, 100)

    with closing(tiered(1000, 4, 0, new_store(), policy)) as engine:
        cache = engine.cache
        generate(engine, [first, second], 9)
        assert stored() == before
        engine.cache.flush(is_last=True)
        assert stored() == after


def test_small_pages_go_in_one_transfer():
    with closing(tiered(4000, 1, 4000, None, "write_through", chunk_tokens=4000)) as engine:
        take, sizes = engine.model.read_kv, []
        engine.model.read_kv = lambda slots: sizes.append(len(slots)) or take(slots)
        generate(engine, QUESTIONS, 2)
        assert sizes == [distinct_tokens(QUESTIONS)]


def test_the_next_rows_are_read_ahead_by_other_threads(monkeypatch):
    monkeypatch.setattr("pipeline.cache.tiers.store.TRUSTED_SECONDS", 10**9)  # or what was read could expire meanwhile
    url = new_store()
    with closing(tiered(1000, 4, 0, url, "write_through")) as engine:
        generate(engine, QUESTIONS[:8], 1)
        engine.cache.flush(is_last=True)
    with closing(tiered(1000, 4, 0, url, "write_through", memory=2**20, max_running=1)) as engine:
        store = engine.cache.tiers.store
        for prompt in QUESTIONS[:8]:
            add_generate(engine, prompt, SamplingOptions(max_tokens=9), StopConditions(1000))
        engine.step()
        engine.cache.tiers.controller.fetchers.shutdown()
        store.folder.read = None  # so that any further read fails
        while engine.busy:
            engine.step()
        assert engine.prefill_tokens == 8


def test_eviction_spares_what_a_waiting_row_needs():
    engine = fake_engine(25, 1, max_running=1)
    old, recent, new = [0] * 10, [1] * 10, [2] * 10
    generate(engine, [old, recent], 1)
    assert [samples[0].cached_tokens for samples in generate(engine, [new, old], 1)] == [0, 9]


def long_prompts(system):
    return [[10] * 9 + [system] * 20 + [20 + row] * 300 for row in range(3)]


@pytest.mark.parametrize("local", [False, True])
def test_two_jobs_that_race_for_one_name_both_keep_their_prompts(tmp_path, local):
    url = str(tmp_path) if local else new_store()
    first, second = (tiered(2000, 4, 0, url, "write_back") for _ in range(2))
    for system, engine in enumerate((first, second), 11):  # each has now seen the store empty
        generate(engine, long_prompts(system), 1)
    for engine in (first, second):
        with closing(engine):
            engine.cache.flush(is_last=True)
    with closing(tiered(2000, 4, 0, url, "write_back")) as engine:
        generate(engine, long_prompts(11) + long_prompts(12), 1)
        assert engine.prefill_tokens == 6


def test_overlap_scheduling_in_a_small_pool_loses_no_prompt():
    url = new_store()
    for computed in (distinct_tokens(QUESTIONS[:8]), 8):
        with closing(tiered(140, 1, 0, url, "write_through", overlap=True)) as engine:
            results(engine, "embed", QUESTIONS[:8], "last")
            engine.cache.flush(is_last=True)
            assert engine.prefill_tokens == computed


def test_no_kind_of_request_lets_a_non_finite_slot_leave_the_device():
    """The model refuses to hand one over."""
    non_finite = [0] * 40 + [POISON, 1]
    with closing(tiered(500, 4, 500, None, "write_through")) as engine:
        generate(engine, [non_finite], 4, constraints=Constraints(lambda: Script([[1, 2]], 3)))
        engine.add_request(Prompt(non_finite[:-1]), ScoreParams())
        generate(engine, [non_finite], 4)
        engine.cache.flush(is_last=True)
        assert engine.cache.tiers._host_tokens == 40
