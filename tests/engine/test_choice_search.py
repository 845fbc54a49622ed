"""The best-first search of a trie picks what scoring every choice does, and computes less."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.engine.choice_trie import Trie
from pipeline.engine.params import SearchParams
from tests.support import fake_engine as fake
from tests.support.engines import distinct_tokens, held_pages, outputs, random_tokens, results
from tests.support.questions import END, TOKENS

# With no token to end them, some are the start of others, and some are the same.
CHOICES = st.lists(st.tuples(st.lists(TOKENS, min_size=1, max_size=5).map(tuple), st.integers(1, 4)), min_size=1)
PROMPTS = [[0, 1, first, second] for first in range(2) for second in range(2)]


@settings(max_examples=80)
@given(CHOICES, st.booleans(), st.sampled_from([2, 4, 9973]), st.sampled_from([None, 6]), st.booleans())
def test_it_picks_the_first_of_the_highest_scores(pairs, is_normalised, levels, long_rope_after, overlap):
    """With few `levels` of logprob, most rows have a tie."""
    choices, lengths = zip(*pairs, strict=True)
    lengths = lengths if is_normalised else (1,) * len(choices)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fake, "logprob", lambda history, token: -float(hash((token, *history)) % levels))
        engine = fake.fake_engine(200, 2, overlap=overlap, long_rope_after=long_rope_after)
        rows = results(engine, "choose", PROMPTS, choices)
        scores = [[logprob / length for logprob, length in zip(row, lengths, strict=True)] for row in rows]
        assert results(engine, "search", PROMPTS, choices, lengths) == [row.index(max(row)) for row in scores]
    assert held_pages(engine) == 0


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("states", [0, 24], ids=["attention", "recurrent"])
def test_it_leaves_most_of_a_large_trie_alone_and_computes_each_prompt_once(states, overlap):
    rng, positions = random.Random(0), []
    choices = tuple({(*rng.choices(range(10, 16), k=3), END) for _ in range(150)})
    prompts = sorted([5] * 10 + [10 + token for token in random_tokens(10, seed)] for seed in range(24))
    engine = fake.fake_engine(4000, 4, overlap=overlap, states=states, max_running=8)
    run = engine.model.run
    engine.model.run = lambda step: positions.extend(step.positions) or run(step)
    searched = sum(row.choice_tokens for row in outputs(engine, prompts, SearchParams(choices)))
    assert sum(position < 20 for position in positions) == distinct_tokens(prompts)
    assert searched <= sum(position >= 20 for position in positions) < len(prompts) * Trie(choices).num_tokens / 2
    assert states or engine.prefill_tokens == distinct_tokens(prompts) + searched
