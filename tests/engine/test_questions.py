"""Every kind of request through the scheduler together, against answers worked out without it."""

from collections import Counter
from contextlib import closing
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.core.options import SamplingOptions
from pipeline.core.step import MediaPlaceholder
from pipeline.engine.choice_trie import Trie
from pipeline.engine.params import ChooseParams, EmbedParams, Prompt, ScoreParams
from tests.support.engines import distinct_tokens, outputs, results
from tests.support.fake_engine import (
    Oracle,
    check_host,
    checked_step,
    fake_engine,
    forget_stores,
    new_store,
    tiered,
)
from tests.support.questions import (
    CHOICES,
    END,
    LONG_ANSWERS,
    PROMPTS,
    QUESTIONS,
    TOKENS,
    check_mix,
    expected,
    walked,
)


@pytest.mark.parametrize("overlap", [False, True])
@settings(max_examples=80)
@given(
    rows=st.lists(st.tuples(PROMPTS, QUESTIONS, st.booleans(), st.integers(0, 2)), min_size=6, max_size=16),
    capacity=st.integers(16, 90),
    page_size=st.sampled_from([1, 2, 3, 8]),
    sizes=st.fixed_dictionaries({"chunk_tokens": st.integers(1, 40), "max_running": st.integers(1, 12)}),
    reuse=st.integers(0, 4),
)
def test_a_mix_of_questions_neither_leaks_nor_stalls(overlap, rows, capacity, page_size, sizes, reuse):
    check_mix(fake_engine(capacity // page_size, page_size, reuse, overlap, **sizes), rows)


def test_speculation_and_tiers_together():
    """With preemption, forks and every kind of request. The second engine finds the first one's store."""
    seen = Counter()

    @settings(max_examples=100)
    @given(
        rows=st.lists(
            st.tuples(
                PROMPTS,
                st.booleans().flatmap(lambda long: LONG_ANSWERS if long else QUESTIONS),
                st.booleans(),
                st.integers(0, 4),
            ),
            min_size=5,
            max_size=10,
        ),
        capacity=st.integers(32, 64),
        page_size=st.sampled_from([1, 3, 8]),
        host=st.sampled_from([0, 20, 200]),
        policy=st.sampled_from(["write_through", "write_back", "write_through_selective"]),
        overlap=st.sampled_from([True, False]),
        wrong=st.sampled_from([0.3, 0, 1]),
        sizes=st.fixed_dictionaries({"chunk_tokens": st.integers(3, 40), "max_running": st.integers(2, 5)}),
    )
    def run(rows, capacity, page_size, host, policy, overlap, wrong, sizes):
        lower = host, new_store(), policy
        for _ in range(2):
            engine = tiered(capacity // page_size, page_size, *lower, overlap=overlap, drafter=Oracle(wrong), **sizes)
            with closing(engine):
                check_mix(engine, rows, longest_answer=20)
                check_host(engine.cache)
                engine.cache.flush(is_last=True)
            counts = engine.counts()
            if counts["preemptions"] and 0 < counts["draft_tokens_accepted"] < counts["draft_tokens"]:
                seen.update((overlap, tier) for tier in ("host", "storage") if counts[f"cached_tokens_{tier}"])
        forget_stores()

    run()
    assert len(seen) == 4, "some mix of features never met in one engine"


@pytest.mark.parametrize("question", [("embed", "last"), ("score",), ("choose", ((0, 1, END), (1, END), (2, 2, END)))])
def test_a_request_preempted_during_its_last_step_is_not_queued_again(question):
    """With tiers it stays running until its outputs arrive, and meanwhile the first row runs out of pages."""
    rows = [([0, 1, 0, 1], ("generate", SamplingOptions(10), None), False, 2), ([1] * 8, question, False, 0)]
    for pages in range(14, 19):
        with closing(tiered(pages, 1, 200, None, "write_through", overlap=True, chunk_tokens=5)) as engine:
            check_mix(engine, rows)


@settings(max_examples=40)
@given(
    tails=st.lists(st.lists(TOKENS, max_size=6), min_size=1, max_size=8),
    choices=CHOICES,
    chunk_tokens=st.integers(1, 30),
    pages=st.sampled_from([24, 1000]),
    overlap=st.booleans(),
)
def test_sorted_rows_compute_each_distinct_token_once(tails, choices, chunk_tokens, pages, overlap):
    prompts = sorted([0] * 11 + tail + [7] for tail in tails)
    distinct = sorted(set(map(tuple, prompts)))
    assert Trie(choices).num_tokens == distinct_tokens([choice[:-1] for choice in choices])
    for question, arguments, surplus in (
        ("choose", [choices], Trie(choices).num_tokens * len(distinct)),
        ("score", [], -1),  # nothing comes before the first token
        ("embed", ["last"], 0),
        ("embed", ["mean"], 0),
    ):
        engine = fake_engine(pages, 4, overlap=overlap, chunk_tokens=chunk_tokens)
        results(engine, question, prompts, *arguments)
        assert engine.prefill_tokens == distinct_tokens(prompts) + surplus


def test_five_thousand_choices_pass_through_a_small_pool():
    choices = tuple((10 + index // 100, 10 + index % 100, END) for index in range(5000))
    engine, prompt = fake_engine(40, 2), [1, 2, 0]
    engine.add_request(Prompt(prompt), ChooseParams(choices))
    while not (finished := engine.step()):
        assert len(engine.scheduler.waiting) <= 1
    assert finished[0].values == expected(prompt, "", "choose", choices)
    assert engine.prefill_tokens == 3 + 50 + 5000


@pytest.mark.parametrize("reuse", [True, False])
def test_choices_after_an_item_see_its_embeddings_and_go_on_from_its_rope_positions(reuse):
    engine, choices, turns = fake_engine(100, 4, reuse, chunk_tokens=5), ((0, 1, END), (0, 2, END), (1, END)), set()
    embedder, run = engine.embedder, engine.model.run
    embedder.mrope_positions = lambda length, media: [(0, 0, at // 2) for at in range(length)]

    def recorded(step):
        turns.update((step.positions[at + i], rope) for at, span in step.mrope_positions for i, rope in enumerate(span))
        return run(step)

    engine.model.run = recorded
    item, corrupt = SimpleNamespace(key=-5), SimpleNamespace(key=-1)
    for media in (item, corrupt):
        engine.add_request(Prompt([2] * 7 + [1], [MediaPlaceholder(media, ((0, 7),))]), ChooseParams(choices))
    finished = {}
    while engine.busy:
        finished |= {row.request_id: row.samples[0].error or row.values for row in checked_step(engine)}
    assert finished == {0: expected([*embedder.rows(item), 1], "", "choose", choices), 1: "prefill: corrupt"}
    assert sorted(turns)[7:] == [(7, (0, 0, 3)), (8, (4, 4, 4)), (9, (5, 5, 5))]


def test_a_row_of_choices_reports_as_a_whole():
    engine, choices = fake_engine(100, 4), ((0, 1, END), (1, 1, END), (2, END))
    rows = outputs(engine, [[1, 2, 0], [1, 2, 1], [1, 2, 1]], ChooseParams(choices))
    facts = [(row.samples[0].prompt_length, row.samples[0].cached_tokens, row.is_duplicate) for row in rows]
    assert facts == [(3, 0, False), (3, 2, False), (3, 2, True)]
    assert min(rows[0].samples[0].seconds()) >= 0


@pytest.mark.parametrize(
    ("choices", "steps"),
    [
        (((1, 1, END),), 0),
        (((1, 1, 0, 2, 2, END), (1, 1, 2, 0, 0, END)), 1),
        (tuple((first, 1, 1, second, 2, END) for first in range(3) for second in range(3)), 2),
    ],
)
def test_a_walk_takes_a_step_for_each_fork(choices, steps):
    engine = fake_engine(100, 4)
    assert results(engine, "walk", [[0, 1]], choices) == [walked([0, 1], choices)]
    assert (engine.steps, engine.prefill_tokens) == (steps, 2 if steps else 0)


def test_a_question_can_go_first():
    engine = fake_engine(100, 4, max_running=1)
    last = engine.add_request(Prompt([0, 1]), ScoreParams())
    first = engine.add_request(Prompt([2, 1]), EmbedParams("last"), first=True)
    assert [answer.request_id for _ in range(2) for answer in engine.step()] == [first, last]


def test_a_row_of_several_prompts_has_one_output():
    engine, prompts = fake_engine(100, 4, max_running=1), [[0, 1, 2], [1], [0, 1, 2]]
    request_id = engine.add_requests([(Prompt(prompt), ScoreParams()) for prompt in prompts])
    (output,) = engine.step()
    assert (output.request_id, engine.busy) == (request_id, False)
    assert [part.values for part in output.parts] == [expected(prompt, "", "score") for prompt in prompts]
    assert [part.is_duplicate for part in output.parts] == [False, False, True]


def test_rows_that_need_no_step_cannot_pile_up():
    engine = fake_engine(100, 4, max_running=3)
    for token in range(3):
        engine.add_request(Prompt([token]), ScoreParams())
    assert not engine.wants_rows
    assert [answer.values for answer in engine.step()] == [[]] * 3
    assert (engine.steps, engine.wants_rows) == (0, True)
