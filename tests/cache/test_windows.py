"""The pool of sliding-window layers under a fake model, which checks every position that a token's window holds."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.engines import distinct_tokens, generate, random_tokens
from tests.support.fake_engine import Oracle, windowed
from tests.support.questions import LONG_ANSWERS, PROMPTS, QUESTIONS, check_mix


def tokens(count, seed):
    return [10 + seed] + [10 + token for token in random_tokens(count - 1, seed)]


@settings(max_examples=120)
@given(
    rows=st.lists(
        st.tuples(PROMPTS, QUESTIONS | LONG_ANSWERS, st.booleans(), st.integers(0, 3)), min_size=5, max_size=12
    ),
    capacity=st.sampled_from([40, 70, 400]),
    page_size=st.sampled_from([1, 2, 3, 8]),
    pool=st.tuples(st.integers(1, 12), st.integers(0, 12), st.integers(1, 12)),
    sizes=st.fixed_dictionaries({"chunk_tokens": st.integers(1, 30), "max_running": st.integers(1, 8)}),
    reuse=st.integers(0, 4),
    overlap=st.booleans(),
    wrong=st.sampled_from([None, 0.3]),
)
def test_a_mix_of_questions_in_a_small_pool(rows, capacity, page_size, pool, sizes, reuse, overlap, wrong):
    engine = windowed(capacity // page_size, page_size, *pool, reuse, overlap, wrong and Oracle(wrong), **sizes)
    check_mix(engine, rows, longest_answer=20)


@pytest.mark.parametrize("overlap", [False, True])
def test_documents_far_longer_than_the_pool_still_share_every_prefix(overlap):
    prompts = [tokens(30, 0) + tokens(150, at) + tokens(20, question) for at in range(4) for question in range(3)]
    engine = windowed(1000, 4, window=8, spare_pages=16, chunk=16, overlap=overlap, chunk_tokens=16, max_running=2)
    generate(engine, prompts, 3, n=2, temperature=1.0)
    assert engine.cache.windows.pool.capacity_tokens < 100
    assert engine.prefill_tokens == distinct_tokens(prompts)


def test_a_lost_window_is_computed_once_more_and_then_shared_again():
    """Nothing showed that a row would branch at 40, so the first row's later pages took that window's place."""
    prompts = [tokens(40, 0) + tokens(60, question) for question in range(3)]
    engine = windowed(1000, 4, window=8, spare_pages=2, chunk=8)
    assert [generate(engine, [prompt], 1)[0][0].cached_tokens for prompt in prompts] == [0, 0, 40]
