"""Every kind of request for the fake model, and the answers to them worked out without an engine."""

from functools import partial

from hypothesis import strategies as st

from pipeline.core.options import SamplingOptions
from pipeline.engine.constraints import Constraints
from pipeline.engine.params import GenerateParams, Prompt, StopConditions
from pipeline.engine.request import NOT_FINITE, Request
from tests.support.engines import PARAMS, Script, held_pages
from tests.support.fake_engine import (
    POISON,
    checked_step,
    logprob,
    next_token,
    state,
)

END = 3
TOKENS = st.integers(0, 2)
CHOICES = st.lists(st.lists(TOKENS, max_size=5).map(lambda tokens: (*tokens, END)), min_size=1, max_size=8).map(tuple)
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
    st.tuples(st.sampled_from(["choose", "search", "walk"]), CHOICES),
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
            uniform = Request(Prompt(history), sampling, ENDING, key).uniform()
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
    if kind == "search":
        scores = expected(prompt, key, "choose", arguments[0])
        return scores.index(max(scores))
    if kind == "walk":
        return walked(prompt, *arguments)
    if kind == "score":
        return logprobs(prompt[:1], prompt[1:])
    states = [state(prompt[: end + 1]) for end in range(len(prompt))]
    return (states[-1] if arguments == ("last",) else sum(states) / len(states)).tolist()


def found(answer, kind, *arguments):
    if kind == "generate":
        wanted = arguments[0].logprobs is not None
        return [(sample.generated, wanted and [token.logprob for token in sample.outputs]) for sample in answer.samples]
    return answer.picked if kind in ("search", "walk") else answer.values


def check_mix(engine, rows, longest_answer=12, is_continued=False):
    """Run the rows, checking the cache's books after every step, and then every answer."""
    finished = []
    for index, (prompt, (kind, *arguments), first, pause) in enumerate(rows):
        if kind == "generate":
            sampling, entries = arguments
            constraints = Constraints((entries and partial(Script, entries, 3)) or None)
            params = GenerateParams(sampling, ENDING, str(index), constraints)
        else:
            params = PARAMS[kind](*arguments)
        asked = Prompt(prompt)
        asked.is_continued = is_continued
        engine.add_request(asked, params, first)
        for _ in range(pause):
            finished += checked_step(engine)
    while engine.busy:
        finished += checked_step(engine)

    assert sorted(answer.request_id for answer in finished) == list(range(len(rows)))
    assert not engine.scheduler.waiting
    assert held_pages(engine) == 0
    for answer in finished:
        prompt, question, _, _ = rows[answer.request_id]
        if error := next((sample.error for sample in answer.samples if sample.error), None):
            too_large = "cache.device_size" in error and len(prompt) + longest_answer - 1 > engine.cache.capacity_tokens
            assert too_large or (NOT_FINITE in error and POISON in prompt)
        else:
            assert found(answer, *question) == expected(prompt, answer.request_id, *question)


LONG_ANSWERS = st.builds(
    lambda max_tokens, n: ("generate", SamplingOptions(max_tokens, n=n), None), st.integers(8, 20), st.integers(1, 3)
)
