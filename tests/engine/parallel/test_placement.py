"""Which rank a row runs on. The engine and its schedulers are real, and the model only writes ones."""

import random
from collections import Counter, defaultdict

import pytest

from pipeline.cache.manager import CacheManager
from pipeline.cache.pool import PagePool
from pipeline.cache.radix import RadixTree
from pipeline.core.options import SamplingOptions, SchedulerOptions
from pipeline.core.step import TokenOutput
from pipeline.engine.engine import Engine
from pipeline.engine.parallel.experts.caches import RankCaches
from pipeline.engine.parallel.experts.scheduler import RankScheduler
from pipeline.engine.params import ChooseParams, GenerateParams, Prompt, ScoreParams
from tests.support.engines import NO_STOP, distinct_tokens, random_tokens

INSTRUCTION = random_tokens(200, 0)
GENERATE = GenerateParams(SamplingOptions(max_tokens=3), NO_STOP)
FIRST_MARK = 1000  # tokens from here on each belong to one row, or to one document


class Ranks:
    """An engine's model, which notes the ranks that compute each mark."""

    def __init__(self, count, reuse=True, **scheduler):
        caches = RankCaches([CacheManager(RadixTree(PagePool(4096, 16)), reuse=reuse) for _ in range(count)])
        self.engine = Engine(self, caches, SchedulerOptions(**scheduler), True, scheduler_class=RankScheduler)
        self.ranks_of = defaultdict(set)

    def run(self, joint):
        outputs = []
        for rank, step in enumerate(joint.ranks):
            for mark in (token for token in step.tokens if token >= FIRST_MARK):
                self.ranks_of[mark].add(rank)
            outputs += [TokenOutput(1, 0.0, [], [-1.0] * len(row.logprob_tokens)) for row in step.sampling]
        return lambda: outputs

    def answer(self, prompts, params=GENERATE, first=False):
        """Feed the sorted rows as a job does. Returns how many marks each rank computed."""
        for prompt in sorted(prompts):
            self.engine.add_request(Prompt(prompt), params, first)
            while not self.engine.wants_rows:
                self.engine.step()
        while self.engine.busy:
            self.engine.step()
        assert not self.engine.scheduler._placement._keys
        return Counter(rank for ranks in self.ranks_of.values() for rank in ranks)


def rows(count, start=INSTRUCTION):
    return [[*start, *random_tokens(5, row), FIRST_MARK + row] for row in range(count)]


@pytest.mark.parametrize(("count", "max_running"), [(6, 64), (300, 8)])
@pytest.mark.parametrize("reuse", [True, False])
def test_rows_that_all_share_an_instruction_use_every_rank(count, max_running, reuse):
    ranks = Ranks(3, reuse, max_running=max_running)
    shares = ranks.answer(rows(count))
    assert all(0.9 * count <= 3 * shares[rank] <= 1.1 * count for rank in range(3))
    assert not reuse or ranks.engine.prefill_tokens <= 3 * len(INSTRUCTION) + 6 * count


@pytest.mark.parametrize("params", [GENERATE, ScoreParams()], ids=["generate", "score"])
@pytest.mark.parametrize("seed", range(4))
def test_a_document_is_computed_once_and_the_instruction_once_on_each_rank(seed, params):
    rng, prompts = random.Random(seed), []
    for document in range(40):
        start = [*INSTRUCTION, FIRST_MARK + document, *random_tokens(rng.randint(20, 150), document)]
        prompts += [[*start, question, 7, 7] for question in range(rng.randint(1, 8))]
    ranks = Ranks(count := 2 + seed % 2, max_running=32, chunk_tokens=128)
    shares = ranks.answer(prompts, params)
    assert shares.total() == 40 and min(shares[rank] for rank in range(count)) > 40 / count * 0.6
    assert ranks.engine.prefill_tokens <= distinct_tokens(prompts) + (count - 1) * len(INSTRUCTION)


@pytest.mark.parametrize(
    "params",
    [
        GenerateParams(SamplingOptions(max_tokens=3, n=5, temperature=1.0), NO_STOP),
        ChooseParams(((1, 2, 3), (1, 2, 4), (5, 6), (7, 8))),
    ],
    ids=["samples", "choices"],
)
def test_the_requests_of_a_row_stay_together(params):
    ranks = Ranks(3)
    assert ranks.answer(rows(9), params) == {0: 3, 1: 3, 2: 3}


def test_the_prompts_of_one_row_stay_together():
    ranks = Ranks(2)
    ranks.engine.add_requests([(Prompt(prompt), GENERATE) for prompt in rows(4, start=[])])
    assert ranks.answer([]) == {0: 4}


def test_a_follow_up_goes_to_its_history_however_short():
    ranks, prompts = Ranks(3), rows(12)
    ranks.answer(prompts)
    before = ranks.engine.prefill_tokens
    assert ranks.answer([[*prompt, 1, 1, 1, 9] for prompt in prompts[::-1][:10]], first=True).total() == 12
    assert ranks.engine.prefill_tokens - before == 10 * 2
