import random
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.core.options import SamplingOptions
from pipeline.engine.request import StopConditions
from pipeline.engine.speculative.speculator import NgramDrafter, Speculator
from pipeline.errors import Refusal
from tests.support.checkpoints import byte_tokenizer, save_tiny
from tests.support.engines import generate, held_pages
from tests.support.fake_engine import checked_step, fake_engine, next_token
from tests.support.jobs import steady


class Oracle:
    """Knows the fake model's greedy tokens, and is wrong about a share of them."""

    def __init__(self, wrong, seed=0):
        self._wrong, self._rng = wrong, random.Random(seed)

    def guess(self, requests, counts):
        guesses = []
        for request, count in zip(requests, counts, strict=True):
            history = list(request.tokens)
            for _ in range(count):
                history.append((next_token(history, 0.0) + (self._rng.random() < self._wrong)) % 3)
            guesses.append(history[len(request.tokens) :])
        return guesses


def speculating(drafter, *arguments, **options):
    engine = fake_engine(*arguments, **options)
    engine.scheduler.speculator = Speculator(drafter, most_guesses=8, most_rows=4)
    return engine


ROWS = st.tuples(
    st.lists(st.integers(0, 2), min_size=1, max_size=12),
    st.integers(1, 30),
    st.sampled_from([0.0, 0.0, 1.0]),
    st.integers(0, 9),
)


@settings(max_examples=200)
@given(
    rows=st.lists(ROWS, min_size=1, max_size=8),
    capacity=st.integers(48, 120),
    page_size=st.sampled_from([1, 3, 8]),
    sizes=st.fixed_dictionaries({"chunk_tokens": st.integers(1, 30), "max_running": st.integers(1, 5)}),
    wrong=st.sampled_from([0, 0.2, 1, None]),
    ahead=st.booleans(),
    ending=st.sampled_from(
        [
            StopConditions(1000),
            StopConditions(20),
            StopConditions(1000, reached_stop=lambda tokens: tokens[-2:] == [2, 2]),
        ]
    ),
)
def test_guesses_change_no_token_and_leave_nothing_wrong_in_the_cache(
    rows, capacity, page_size, sizes, wrong, ahead, ending
):
    drafter, results = NgramDrafter() if wrong is None else Oracle(wrong), []
    for engine in (speculating(drafter, capacity // page_size, page_size, ahead=ahead, **sizes), fake_engine(200, 1)):
        answers = []
        for index, (prompt, max_tokens, temperature, pause) in enumerate(rows):
            sampling = SamplingOptions(max_tokens, temperature, n=1 + index % 2, repetition_penalty=1.0 + index % 3)
            engine.generate(engine.submit(prompt), sampling, ending, str(index))
            answers += [answer for _ in range(pause) for answer in checked_step(engine)]
        while engine.busy:
            answers += checked_step(engine)
        results.append(
            {each.handle: [(sample.tokens, sample.finish_reason) for sample in each.samples] for each in answers}
        )
        # The fake model checks every slot that these read.
        generate(engine, [[*answer.samples[0].tokens, 0] for answer in answers], 1)
        assert held_pages(engine) == 0
    assert results[0] == results[1]


@pytest.mark.parametrize("ahead", [False, True])
def test_right_guesses_save_steps(ahead):
    engine = speculating(Oracle(wrong=0), 200, 4, ahead=ahead)
    generate(engine, [[1, 2]], 90)
    assert engine.steps <= 14
    assert engine.scheduler.speculator.accepted == engine.scheduler.speculator.guessed >= 75


def test_it_backs_off_when_guesses_keep_failing_or_the_step_is_full():
    failing, full = speculating(Oracle(wrong=1), 400, 4), speculating(Oracle(wrong=0), 400, 4)
    generate(failing, [[1, 2]], 200)
    generate(full, [[0] * length for length in range(1, 6)], 40)
    assert (failing.scheduler.speculator.accepted, full.scheduler.speculator.guessed) == (0, 0)
    assert 0 < failing.scheduler.speculator.guessed <= 16


def test_ngrams_guess_what_followed_the_longest_match():
    tokens = [1, 2, 3, 4, 5, 6, 9, 3, 4, 7, 1, 2, 3, 4]
    rows = [SimpleNamespace(tokens=each) for each in (tokens, tokens[4:-4], [*tokens[:-4], 3, 4])]
    assert NgramDrafter().guess(rows, [3, 3, 2]) == [[5, 6, 9], [], [7, 3]]


def test_a_job_keeps_its_answers(run, hardware, tiny):
    """The model is its own draft, whose greedy guesses miss some of the sampled tokens."""
    rows = [{"text": "abab" * 9}, {"text": "Another row"}]
    job = *hardware.overrides(), "sampling.max_tokens=24", "sampling.logprobs=1", "sampling.temperature=0.3"
    plain = run(rows, *job)
    guessed = run(rows, *job, "speculation=draft", f"speculation.model={tiny}")
    assert guessed.table["generated_tokens"] == plain.table["generated_tokens"]
    assert hardware.name != "cpu" or steady(guessed.table) == steady(plain.table)
    assert 0 < guessed.metrics["draft_tokens_accepted"] < guessed.metrics["draft_tokens"]
    assert guessed.metrics["steps"] < plain.metrics["steps"]


def test_refusals(run, tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["other"])
    other = save_tiny(tmp_path / "other", tokenizer=tokenizer)
    for overrides, message in [
        (["speculation=draft", f"speculation.model={other}", "dry_run=true"], "with the tokenizer of"),
        (["speculation=ngram", f"speculation.model={other}"], "Give both or neither"),
        (["speculation.max_tokens=3"], "need speculation=ngram"),
        (["speculation=ngram", "dag=score"], "no step of this DAG reads it"),
    ]:
        with pytest.raises(Refusal, match=message):
            run([{"text": "a"}], *overrides)
