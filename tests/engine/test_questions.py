"""Every kind of request through the scheduler together, against answers worked out without it."""

from functools import partial
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.core.options import SamplingOptions
from pipeline.core.step import MediaPlaceholder
from pipeline.engine.constraints import Constraints
from pipeline.engine.engine import trie_tokens
from pipeline.engine.request import NOT_FINITE, Prompt, Request, StopConditions
from tests.support.engines import Script, answers, distinct_tokens, held_pages, results
from tests.support.fake_engine import POISON, checked_step, fake_engine, logprob, next_token, state

END = 3
TOKENS = st.integers(0, 2)
CHOICES = st.lists(st.lists(TOKENS, max_size=5).map(lambda each: (*each, END)), min_size=1, max_size=8).map(tuple)
SCRIPTS = st.lists(st.lists(TOKENS, min_size=1, max_size=6) | st.sets(TOKENS, min_size=1), max_size=5)
SAMPLINGS = st.builds(
    SamplingOptions,
    max_tokens=st.integers(1, 12),
    temperature=st.sampled_from([0.0, 1.0]),
    n=st.sampled_from([1, 3]),
    logprobs=st.sampled_from([None, 0]),
)
QUESTIONS = st.one_of(
    st.tuples(st.just("generate"), SAMPLINGS, st.none()),
    st.tuples(st.just("generate"), SAMPLINGS, SCRIPTS),
    st.tuples(st.sampled_from(["choose", "walk"]), CHOICES),
    st.tuples(st.just("embed"), st.sampled_from(["last", "mean"])),
    st.just(("score",)),
)
PROMPTS = st.builds(
    lambda shared, tail: [at % 3 for at in range(shared)] + tail,
    st.integers(0, 20),
    st.lists(st.sampled_from([0, 1, 2] * 12 + [POISON]), min_size=1, max_size=6),
)
ENDING = StopConditions(1000, reached_stop=lambda tokens: tokens[-2:] == [2, 2])


def logprobs(prompt, tokens):
    return [logprob([*prompt, *tokens[:at]], token) for at, token in enumerate(tokens)]


def generated(prompt, sampling, entries, key):
    script, tokens = Script(entries or [], 3), []
    while True:
        if not (run := script.forced()):
            history = [*prompt, *tokens]
            uniform = Request(Prompt(history), sampling, ENDING, key).draw(0).uniform
            run = [next_token(history, uniform, script.allowed())]
            script.accept(run[0])
        for token in run:
            tokens.append(token)
            if ENDING.reached_stop(tokens) or len(tokens) == sampling.max_tokens:
                return tokens, sampling.logprobs is not None and logprobs(prompt, tokens)


def walked(prompt, choices):
    path = ()
    while path not in choices:
        rivals = sorted({choice[len(path)] for choice in choices if choice[: len(path)] == path})
        path += (max(rivals, key=partial(logprob, [*prompt, *path])),)
    return choices.index(path)


def expected(prompt, key, kind, *arguments):
    if kind == "generate":
        return [generated(prompt, *arguments, f"{key}/{index}") for index in range(arguments[0].n)]
    if kind == "choose":
        return [sum(logprobs(prompt, choice)) for choice in arguments[0]]
    if kind == "walk":
        return walked(prompt, *arguments)
    if kind == "score":
        return logprobs(prompt[:1], prompt[1:])
    states = [state(prompt[: end + 1]) for end in range(len(prompt))]
    return (states[-1] if arguments == ("last",) else sum(states) / len(states)).tolist()


def found(answer, kind, *arguments):
    if kind == "generate":
        wanted = arguments[0].logprobs is not None
        return [(each.generated, wanted and [choice.logprob for choice in each.choices]) for each in answer.samples]
    return answer.picked if kind == "walk" else answer.values


@pytest.mark.parametrize("ahead", [False, True])
@settings(max_examples=80)
@given(
    rows=st.lists(st.tuples(PROMPTS, QUESTIONS, st.booleans(), st.integers(0, 2)), min_size=6, max_size=16),
    capacity=st.integers(16, 90),
    page_size=st.sampled_from([1, 2, 3, 8]),
    sizes=st.fixed_dictionaries({"chunk_tokens": st.integers(1, 40), "max_running": st.integers(1, 12)}),
    reuse=st.integers(0, 4),
)
def test_a_mix_of_questions_neither_leaks_nor_stalls(ahead, rows, capacity, page_size, sizes, reuse):
    engine, finished = fake_engine(capacity // page_size, page_size, reuse, ahead, **sizes), []
    for prompt, (kind, *arguments), first, pause in rows:
        handle = engine.submit(prompt)
        if kind == "generate":
            sampling, entries = arguments
            arguments = sampling, ENDING, str(handle), Constraints((entries and partial(Script, entries, 3)) or None)
        getattr(engine, kind)(handle, *arguments, first=first)
        for _ in range(pause):
            finished += checked_step(engine)
    while engine.busy:
        finished += checked_step(engine)

    assert sorted(answer.handle for answer in finished) == list(range(len(rows)))
    assert held_pages(engine) == 0
    for answer in finished:
        prompt, question, _, _ = rows[answer.handle]
        if error := next((each.error for each in answer.samples if each.error), None):
            too_large = "cache.device_size" in error and len(prompt) + 11 > engine.scheduler.pool.capacity_tokens
            assert too_large or (NOT_FINITE in error and POISON in prompt)
        else:
            assert found(answer, *question) == expected(prompt, answer.handle, *question)


@settings(max_examples=40)
@given(
    tails=st.lists(st.lists(TOKENS, max_size=6), min_size=1, max_size=8),
    choices=CHOICES,
    chunk_tokens=st.integers(1, 30),
    pages=st.sampled_from([24, 1000]),
    ahead=st.booleans(),
)
def test_sorted_rows_compute_each_distinct_token_once(tails, choices, chunk_tokens, pages, ahead):
    prompts = sorted([0] * 11 + tail + [7] for tail in tails)
    distinct = sorted(set(map(tuple, prompts)))
    assert trie_tokens(choices) == distinct_tokens([choice[:-1] for choice in choices])
    for question, arguments, surplus in (
        ("choose", [choices], trie_tokens(choices) * len(distinct)),
        ("score", [], -1),  # nothing comes before the first token
        ("embed", ["last"], 0),
        ("embed", ["mean"], 0),
    ):
        engine = fake_engine(pages, 4, ahead=ahead, chunk_tokens=chunk_tokens)
        results(engine, question, prompts, *arguments)
        assert engine.prefill_tokens == distinct_tokens(prompts) + surplus


def test_five_thousand_choices_pass_through_a_small_pool():
    choices = tuple((10 + index // 100, 10 + index % 100, END) for index in range(5000))
    engine, prompt = fake_engine(40, 2), [1, 2, 0]
    engine.choose(engine.submit(prompt), choices)
    while not (finished := engine.step()):
        assert len(engine.scheduler.waiting) <= 1
    assert finished[0].values == expected(prompt, "", "choose", choices)
    assert engine.prefill_tokens == 3 + 50 + 5000


@pytest.mark.parametrize("reuse", [True, False])
def test_choices_after_an_item_see_its_embeddings_and_go_on_from_its_axes(reuse):
    engine, choices, turns = fake_engine(100, 4, reuse, chunk_tokens=5), ((0, 1, END), (0, 2, END), (1, END)), set()
    embedder, run = engine.scheduler.embedder, engine.model.run
    embedder.mrope_positions = lambda length, media: [(0, 0, at // 2) for at in range(length)]

    def recorded(step):
        turns.update((step.positions[at + i], each) for at, axes in step.mrope_positions for i, each in enumerate(axes))
        return run(step)

    engine.model.run = recorded
    item, corrupt = SimpleNamespace(key=-5), SimpleNamespace(key=-1)
    for each in (item, corrupt):
        engine.choose(engine.submit([2] * 7 + [1], [MediaPlaceholder(each, ((0, 7),))]), choices)
    finished = {}
    while engine.busy:
        finished |= {each.handle: each.samples[0].error or each.values for each in checked_step(engine)}
    assert finished == {0: expected([*embedder.rows(item), 1], "", "choose", choices), 1: "prefill: corrupt"}
    assert sorted(turns)[7:] == [(7, (0, 0, 3)), (8, (4, 4, 4)), (9, (5, 5, 5))]


def test_a_row_of_choices_reports_as_a_whole():
    engine, choices = fake_engine(100, 4), ((0, 1, END), (1, 1, END), (2, END))
    rows = answers(engine, [[1, 2, 0], [1, 2, 1], [1, 2, 1]], lambda handle, _: engine.choose(handle, choices))
    facts = [(each.samples[0].prompt_length, each.samples[0].cached_tokens, each.borrowed) for each in rows]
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


def test_a_question_can_go_first_and_a_prompt_can_be_dropped():
    engine = fake_engine(100, 4, max_running=1)
    handles = [engine.submit([token, 1]) for token in range(3)]
    engine.score(handles[0])
    engine.drop(handles[1])
    engine.embed(handles[2], "last", first=True)
    assert [answer.handle for _ in range(2) for answer in engine.step()] == [handles[2], handles[0]]
    with pytest.raises(KeyError):
        engine.score(handles[1])


def test_rows_that_need_no_step_cannot_pile_up():
    engine = fake_engine(100, 4, max_running=3)
    for token in range(3):
        engine.score(engine.submit([token]))
    assert not engine.wants_rows
    assert [answer.values for answer in engine.step()] == [[]] * 3
    assert (engine.steps, engine.wants_rows) == (0, True)
