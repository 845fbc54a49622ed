"""A sequence past `long_rope_after` is computed with the long frequencies at every position, as in transformers."""

from functools import partial

from hypothesis import given
from hypothesis import strategies as st

from pipeline.core.options import SamplingOptions
from pipeline.engine.constraints import Constraints
from tests.support.engines import NO_STOP, Script, add_generate, bits, generate, held_pages, results
from tests.support.fake_engine import LONG, Oracle, checked_step, fake_engine, logprob, next_token

LIMIT = 12


def as_computed(tokens):
    return [token + LONG for token in tokens] if len(tokens) > LIMIT else tokens


@given(
    rows=st.lists(st.tuples(st.integers(6, 15), st.integers(1, 9), st.sampled_from([1, 2])), min_size=1, max_size=8),
    capacity=st.integers(24, 80),
    overlap=st.booleans(),
    drafts=st.booleans(),
    chunk_tokens=st.integers(2, 30),
)
def test_rows_that_are_short_long_or_become_long(rows, capacity, overlap, drafts, chunk_tokens):
    drafter = Oracle(0.1) if drafts else None
    engine = fake_engine(capacity // 2, 2, True, overlap, drafter, long_rope_after=LIMIT, chunk_tokens=chunk_tokens)
    expected, found = {}, {}
    for length, max_tokens, n in rows:
        tokens = [at % 3 for at in range(length)]
        request_id = add_generate(engine, tokens, SamplingOptions(max_tokens, n=n), NO_STOP)
        for _ in range(max_tokens):
            tokens.append(next_token(as_computed(tokens), 0.0))
        expected[request_id] = [tokens] * n
    while engine.busy:
        found |= {output.request_id: [sample.tokens for sample in output.samples] for output in checked_step(engine)}
    assert found == expected
    assert held_pages(engine) == 0


@given(
    lengths=st.lists(st.integers(7, 12), min_size=1, max_size=4),
    entries=st.lists(st.just({0, 1, 2}) | st.lists(st.integers(0, 2), min_size=1, max_size=3), min_size=2, max_size=6),
    max_tokens=st.integers(2, 9),
    pages=st.integers(11, 40),
    n=st.sampled_from([1, 2]),
    logprobs=st.sampled_from([0, 0, None]),
)
def test_overlap_changes_nothing_where_forced_tokens_make_a_row_long(lengths, entries, max_tokens, pages, n, logprobs):
    def answers(overlap):
        engine = fake_engine(pages, 2, overlap=overlap, long_rope_after=LIMIT)
        prompts, constraints = [[1] * length for length in lengths], Constraints(partial(Script, entries, 3))
        rows = generate(engine, prompts, max_tokens, constraints=constraints, logprobs=logprobs, n=n, temperature=1.0)
        assert held_pages(engine) == 0
        return bits(rows)

    assert answers(True) == answers(False)


def test_a_long_text_is_scored_apart_from_its_short_start():
    prompts = [[1] * LIMIT, [1] * (LIMIT + 1)]
    expected = [[logprob(as_computed(prompt)[:at], 1) for at in range(1, len(prompt))] for prompt in prompts]
    assert results(fake_engine(100, 2, long_rope_after=LIMIT), "score", prompts) == expected
