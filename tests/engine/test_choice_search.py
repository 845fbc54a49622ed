"""The best-first search of a trie picks what scoring every choice does, and computes less."""

import random

import pytest

from pipeline.engine.choice_trie import Trie
from pipeline.engine.params import SearchParams
from tests.support import fake_engine as fake
from tests.support.engines import distinct_tokens, held_pages, outputs, random_tokens, results
from tests.support.questions import END

PROMPTS = [[0, 1, first, second] for first in range(3) for second in range(2)]


@pytest.mark.parametrize("levels", [2, 5, 9973])
def test_it_picks_the_first_of_the_highest_scores(monkeypatch, levels):
    """With few `levels` of logprob, most rows have a tie. Some choices are the start of others, and some the same."""
    monkeypatch.setattr(fake, "logprob", lambda history, token: -float(hash((token, *history)) % 9973 % levels))
    for rng in map(random.Random, range(20)):
        choices = tuple(tuple(rng.choices(range(3), k=rng.randint(2, 5))) for _ in range(rng.randint(1, 20)))
        longest = rng.choice([1, 6])
        lengths = tuple(rng.randint(1, longest) for _ in choices)
        engine = fake.fake_engine(200, 2, overlap=rng.random() < 0.5, long_rope_after=rng.choice([None, 6]))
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
