"""Speculative decoding: drafts save steps, and change no token."""

from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.core.options import SamplingOptions
from pipeline.engine.params import StopConditions
from pipeline.engine.speculative.drafters import NgramDrafter
from pipeline.errors import Refusal
from tests.support.checkpoints import byte_tokenizer, save_tiny
from tests.support.engines import add_generate, generate, held_pages
from tests.support.fake_engine import Oracle, checked_step, fake_engine
from tests.support.jobs import steady


def speculating(drafter, *arguments, **options):
    return fake_engine(*arguments, drafter=drafter, **options)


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
    overlap=st.booleans(),
    ending=st.sampled_from(
        [
            StopConditions(1000),
            StopConditions(20),
            StopConditions(1000, reached_stop=lambda tokens: tokens[-2:] == [2, 2]),
        ]
    ),
)
def test_drafts_change_no_token_and_leave_nothing_wrong_in_the_cache(
    rows, capacity, page_size, sizes, wrong, overlap, ending
):
    drafter, results = NgramDrafter() if wrong is None else Oracle(wrong), []
    for engine in (
        speculating(drafter, capacity // page_size, page_size, overlap=overlap, **sizes),
        fake_engine(200, 1),
    ):
        answers = []
        for index, (prompt, max_tokens, temperature, pause) in enumerate(rows):
            sampling = SamplingOptions(max_tokens, temperature, n=1 + index % 2, repetition_penalty=1.0 + index % 3)
            add_generate(engine, prompt, sampling, ending, str(index))
            answers += [answer for _ in range(pause) for answer in checked_step(engine)]
        while engine.busy:
            answers += checked_step(engine)
        results.append(
            {
                answer.request_id: [(sample.tokens, sample.finish_reason) for sample in answer.samples]
                for answer in answers
            }
        )
        # The fake model checks every slot that these read.
        generate(engine, [[*answer.samples[0].tokens, 0] for answer in answers], 1)
        assert held_pages(engine) == 0
    assert results[0] == results[1]


@pytest.mark.parametrize("overlap", [False, True])
def test_right_drafts_save_steps(overlap):
    engine = speculating(Oracle(wrong=0), 200, 4, overlap=overlap)
    generate(engine, [[1, 2]], 90)
    assert engine.steps <= 14
    assert engine.speculator.num_accepted == engine.speculator.num_drafted >= 75


class Scripted(Oracle):
    """The first `right` tokens of each draft are right, and the rest are wrong. It notes the counts asked for."""

    def __init__(self, right):
        super().__init__(wrong=0)
        self._right, self.counts = right, []

    def draft(self, requests, counts):
        self.counts.append(list(counts))
        drafts = super().draft(requests, counts)
        return [draft[: self._right] + [(token + 1) % 3 for token in draft[self._right :]] for draft in drafts]


@pytest.mark.parametrize("states", [0, 40])
@pytest.mark.parametrize(("right", "lengths"), [(1, [2] * 12), (2, [2, 4] + [3] * 6), (8, [2, 4, 8, 6])])
def test_each_accepted_token_saves_one_step(right, lengths, states):
    """After the prompt's step, 24 tokens are left. A step gives its accepted drafts and one more."""
    drafter = Scripted(right)
    engine = speculating(drafter, 200, 4, states=states)
    generate(engine, [[1, 2]], 25)
    assert engine.steps == 1 + len(lengths) == 25 - engine.speculator.num_accepted
    assert [count for (count,) in drafter.counts][:-1] == lengths[:-1]


@pytest.mark.parametrize(
    ("rows", "chunk_tokens", "longest"), [(1, 99, [8]), (4, 99, [4] * 4), (3, 99, [5, 5, 6]), (3, 9, [2] * 3)]
)
def test_rows_share_the_room_in_a_step(rows, chunk_tokens, longest):
    drafter = Scripted(right=8)
    generate(speculating(drafter, 200, 4, chunk_tokens=chunk_tokens), [[row] * 2 for row in range(rows)], 40)
    assert sorted(max(drafter.counts, key=sum)) == longest


def test_it_backs_off_when_drafts_keep_failing_or_the_step_is_full():
    failing, full = speculating(Oracle(wrong=1), 400, 4), speculating(Oracle(wrong=0), 400, 4)
    generate(failing, [[1, 2]], 200)
    generate(full, [[0] * length for length in range(1, 6)], 40)
    assert (failing.speculator.num_accepted, full.speculator.num_drafted) == (0, 0)
    assert 0 < failing.speculator.num_drafted <= 16


def test_ngrams_draft_what_followed_the_longest_match():
    tokens = [1, 2, 3, 4, 5, 6, 9, 3, 4, 7, 1, 2, 3, 4]
    rows = [SimpleNamespace(tokens=row) for row in (tokens, tokens[4:-4], [*tokens[:-4], 3, 4])]
    assert NgramDrafter().draft(rows, [3, 3, 2]) == [[5, 6, 9], [], [7, 3]]


def test_a_job_keeps_its_answers(run, hardware, tiny):
    """The model is its own draft, whose greedy drafts miss some of the sampled tokens."""
    rows = [{"text": "abab" * 9}, {"text": "Another row"}]
    job = *hardware.overrides(), "sampling.max_tokens=24", "sampling.logprobs=1", "sampling.temperature=0.3"
    plain = run(rows, *job)
    drafted = run(rows, *job, "speculation=draft", f"speculation.model={tiny}")
    assert drafted.table["generated_tokens"] == plain.table["generated_tokens"]
    assert hardware.name != "cpu" or steady(drafted.table) == steady(plain.table)
    assert 0 < drafted.metrics["draft_tokens_accepted"] < drafted.metrics["draft_tokens"]
    assert drafted.metrics["steps"] < plain.metrics["steps"]


def test_refusals(run, tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["other"])
    other = save_tiny(tmp_path / "other", tokenizer=tokenizer)
    for overrides, message in [
        (["speculation=draft", f"speculation.model={other}", "dry_run=true"], "with the tokenizer of"),
        (["speculation=ngram", f"speculation.model={other}"], "speculation=ngram takes no speculation.model"),
        (["speculation=draft", "speculation.model=null"], "speculation=draft needs speculation.model, a small model"),
        (["speculation.max_tokens=3"], "need speculation=ngram"),
        (["speculation=ngram", "dag=score"], "no step of this DAG reads it"),
    ]:
        with pytest.raises(Refusal, match=message):
            run([{"text": "a"}], *overrides)
