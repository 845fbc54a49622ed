"""Recurrent states under a fake model, which checks that every span starts from the state of its own prefix."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.cache.prefixes import WaitingPrompts, shared_length
from pipeline.cache.states import IDLE_STATES
from pipeline.core.options import SamplingOptions
from pipeline.engine.choice_trie import Trie
from pipeline.engine.params import GenerateParams, Prompt
from tests.support.engines import NO_STOP, distinct_tokens, generate, held_pages, random_tokens, results
from tests.support.fake_engine import Oracle, check_host, checked_step, fake_engine, forget_stores, new_store, tiered
from tests.support.questions import CHOICES, LONG_ANSWERS, PROMPTS, QUESTIONS, check_mix

POLICIES = ["write_through_selective", "write_through", "write_back"]
TAILS = st.lists(st.lists(st.integers(0, 2), max_size=7), min_size=1, max_size=30)
ROWS = st.lists(st.tuples(PROMPTS, QUESTIONS | LONG_ANSWERS, st.booleans(), st.integers(0, 3)), min_size=5, max_size=12)
SIZES = st.fixed_dictionaries({"chunk_tokens": st.integers(1, 40), "max_running": st.integers(1, 8)})


def tokens(count, seed):
    return [10 + token for token in random_tokens(count, seed)]


def questions_on_documents(documents, questions, length=60):
    return [[5] * 40 + tokens(length, at) + [question, 7] for at in range(documents) for question in range(questions)]


@given(st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=6), min_size=1, max_size=12), st.integers(0, 3))
def test_branch_points_are_where_the_others_could_resume(prompts, start):
    waiting, (keys, *others) = WaitingPrompts(), prompts
    for prompt in prompts:
        waiting.add(prompt)
    exact = {min(shared_length(keys, other), len(other) - 1) for other in others}
    ends = {len(other) for other in others if keys[: len(other)] == other}  # saved too, though nothing resumes there
    assert {point for point in exact if point > start} <= waiting.branch_points(keys, start) <= exact | ends


@settings(max_examples=120)
@given(
    rows=ROWS,
    capacity=st.integers(32, 90),
    page_size=st.sampled_from([1, 3, 8]),
    states=st.sampled_from([2, 3, 4, 7, 12]),
    sizes=SIZES,
    reuse=st.integers(0, 4),
    overlap=st.booleans(),
    wrong=st.sampled_from([None, 0.3]),
    is_continued=st.booleans(),
)
def test_a_mix_of_questions_in_a_pool_of_a_few_states(
    rows, capacity, page_size, states, sizes, reuse, overlap, wrong, is_continued
):
    engine = fake_engine(capacity // page_size, page_size, reuse, overlap, wrong and Oracle(wrong), states, **sizes)
    check_mix(engine, rows, 20, is_continued)


def test_states_with_speculation_and_tiers(monkeypatch):
    """The second engine finds the first one's store."""
    monkeypatch.setattr("pipeline.cache.tiers.lower_tiers.WORTH_SAVING", 3)
    seen = Counter()

    @settings(max_examples=60)
    @given(
        rows=ROWS,
        capacity=st.integers(32, 64),
        page_size=st.sampled_from([1, 3, 8]),
        states=st.sampled_from([2, 5, 9, 14]),
        host=st.sampled_from([0, 20, 200]),
        policy=st.sampled_from(POLICIES),
        overlap=st.booleans(),
        forecasts=st.booleans(),
        sizes=SIZES,
    )
    def run(rows, capacity, page_size, states, host, policy, overlap, forecasts, sizes):
        lower, settings = (
            (host, new_store(), policy),
            {"overlap": overlap, "states": states, "forecasts": forecasts, **sizes},
        )
        for _ in range(2):
            with closing(tiered(capacity // page_size, page_size, *lower, drafter=Oracle(0.3), **settings)) as engine:
                check_mix(engine, rows, longest_answer=20)
                check_host(engine.cache)
                engine.cache.flush(is_last=True)
            seen.update(name for name, count in engine.counts().items() if count)
        forget_stores()

    run()
    assert {"preemptions", "draft_tokens_accepted", "cached_tokens_host", "cached_tokens_storage"} <= set(seen)


@given(TAILS, SIZES, st.booleans(), st.sampled_from([1, 3]))
def test_sorted_rows_and_their_samples_compute_each_distinct_token_once(tails, sizes, overlap, n):
    prompts = sorted({(*[0] * 11, *tail, 7) for tail in tails})
    engine = fake_engine(1000, 4, overlap=overlap, states=24, **sizes)
    generate(engine, prompts, 3, n=n, temperature=1.0)
    assert engine.prefill_tokens == distinct_tokens(prompts)


@given(TAILS, CHOICES, SIZES, st.booleans())
def test_choices_compute_each_node_of_their_trie_once(tails, choices, sizes, overlap):
    prompts = sorted({(*[0] * 11, *tail, 7) for tail in tails})
    engine = fake_engine(1000, 4, overlap=overlap, states=32, **sizes)
    results(engine, "choose", prompts, choices)
    assert engine.prefill_tokens == distinct_tokens(prompts) + len(prompts) * Trie(choices).num_tokens


@pytest.mark.parametrize("question", [("score",), ("embed", "mean")])
def test_results_at_every_position_share_prefixes_as_they_do_without_states(question):
    prompts = questions_on_documents(5, 3)
    dense, recurrent = fake_engine(1000, 4), fake_engine(1000, 4, states=12)
    assert results(dense, question[0], prompts, *question[1:]) == results(
        recurrent, question[0], prompts, *question[1:]
    )
    assert recurrent.prefill_tokens == dense.prefill_tokens


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("kept", [0, 6])
def test_a_follow_up_resumes_after_the_prompt_or_after_the_reply(overlap, kept):
    """A template may drop the reply's start, as it does a thought. Far more rows end together than idle states stay."""
    engine, params = fake_engine(4000, 4, overlap=overlap, states=200), GenerateParams(SamplingOptions(6), NO_STOP)
    first_turns = {}
    for tokens in questions_on_documents(20, 3):
        prompt = Prompt(tokens)
        prompt.is_continued = True
        first_turns[engine.add_request(prompt, params)] = tokens
    new_tokens = []
    while engine.busy:
        for output in checked_step(engine):
            (sample,) = output.samples
            if output.request_id in first_turns:
                engine.add_request(Prompt([*sample.tokens[: sample.prompt_length + kept], 8, 8]), params, first=True)
            else:
                new_tokens.append(sample.prompt_length - sample.cached_tokens)
    assert len(new_tokens) == 60
    assert max(new_tokens) <= (3 if kept else 2)  # a reply's last token has no KV yet
    assert held_pages(engine) == 0


def test_a_branch_that_the_queue_did_not_show_is_computed_once_more():
    engine, prompts = fake_engine(1000, 4, states=8), questions_on_documents(1, 3)
    assert [generate(engine, [prompt], 1)[0][0].cached_tokens for prompt in prompts] == [0, 0, 100]


def test_states_that_nothing_needs_do_not_spread_over_the_pool():
    engine = fake_engine(10_000, 4, states=500, max_running=2)
    generate(engine, questions_on_documents(100, 2), 2)
    assert len(engine.cache.states.pool.ref_counts) < 2 * IDLE_STATES


def test_unsorted_rows_leave_half_of_the_pool_to_running_ones():
    engine, prompts = fake_engine(10_000, 4, states=16), questions_on_documents(40, 4, length=5)
    random.Random(0).shuffle(prompts)
    generate(engine, prompts, 20)
    assert engine.steps < 160 * 20 / 4


@pytest.mark.parametrize("policy", POLICIES)
def test_a_later_job_resumes_from_the_branch_points_in_storage(policy):
    url, prompts = new_store(), questions_on_documents(4, 3)
    with closing(tiered(1000, 4, 0, url, policy, states=6)) as engine:
        generate(engine, [prompt for prompt in prompts if prompt[-2] < 2], 1)
        engine.cache.flush(is_last=True)
    with closing(tiered(1000, 4, 0, url, policy, states=6)) as engine:
        generate(engine, [prompt for prompt in prompts if prompt[-2] == 2], 1)
        assert engine.prefill_tokens == 4 * 2
    forget_stores()


@pytest.mark.parametrize(("policy", "question", "cached"), [("write_through", 0, 641), (POLICIES[0], 1, 512)])
def test_a_prompt_that_shares_nothing_is_stored_with_states_too(policy, question, cached):
    """They are at its end for the same prompt, and on a grid for another question."""
    url, prompts = new_store(), questions_on_documents(1, 2, length=600)
    for prompt, expected in ((prompts[0], 0), (prompts[question], cached)):
        with closing(tiered(1000, 4, 0, url, policy, states=6)) as engine:
            assert generate(engine, [prompt], 1)[0][0].cached_tokens == expected
            assert engine.cache.flush(is_last=True) == "stored"
    forget_stores()


@pytest.mark.parametrize("policy", POLICIES)
def test_the_host_keeps_states_that_the_device_has_lost(policy):
    prompts = questions_on_documents(8, 3)
    with closing(tiered(40, 4, 1000, None, policy, states=5)) as engine:
        generate(engine, [prompt for prompt in prompts if prompt[-2] < 2], 1)
        assert [samples[0].cached_tokens for samples in generate(engine, prompts[2::3], 1)] == [100] * 8


def test_many_states_in_one_step_do_not_wait_for_a_copy_that_has_not_begun(monkeypatch):
    monkeypatch.setattr("pipeline.cache.tiers.controller.Controller.acknowledge.__defaults__", (1000, True))
    prompts = [[at, *tokens(34, at)] for at in range(300, 340)]
    engine = tiered(4000, 4, 0, new_store(), "write_through", states=100)
    engine.model.state_bytes = (4000,)  # as it is counted in flight
    with ThreadPoolExecutor(1) as thread, closing(engine):
        thread.submit(generate, engine, prompts, 1).result(timeout=60)
    forget_stores()


def test_a_prompt_is_stored_with_its_last_state_though_the_pool_has_no_room_for_all():
    url, prompts = new_store(), [tokens(800, 0)]
    for computed in (800, 1):
        with closing(tiered(1000, 4, 0, url, "write_through", states=3)) as engine:
            generate(engine, prompts, 1)
            assert (engine.prefill_tokens, engine.cache.flush(is_last=True)) == (computed, "stored")
    forget_stores()
