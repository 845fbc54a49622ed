"""An engine over a fake model of three tokens, whose slots remember the whole prefix that made them."""

from collections import Counter

import numpy as np

from pipeline.cache.pool import PagePool
from pipeline.cache.radix import NoReuseCache, RadixCache
from pipeline.core.options import SchedulerOptions
from pipeline.core.step import TokenOutput
from pipeline.engine.engine import Engine
from pipeline.engine.scheduler import Scheduler
from pipeline.errors import RowError

POISON = 9  # after this token, no number is finite


def next_token(history, uniform, allowed=b""):
    tokens = [token for token in range(3) if not allowed or allowed[token]] or [0]
    return tokens[hash((*history, uniform)) % len(tokens)]


def logprob(history, token):
    """A whole number, so that sums are exact."""
    return -float(hash((token, *history)) % 9973)


def state(history):
    return np.array([logprob(history, -1), len(history)])


def _choice(history, draw):
    if POISON in history:
        return TokenOutput(-1)
    if draw is None:
        return TokenOutput(0, values=state(history))
    token = next_token(history, draw.uniform, draw.allowed)
    return TokenOutput(token, logprob(history, token), values=[logprob(history, each) for each in draw.logprob_tokens])


class FakeModel:
    def __init__(self):
        self.slots = {}
        self.chosen = []

    def close(self):
        pass

    def run(self, step):
        size = step.page_size
        tokens = [token if token >= 0 else self.chosen[~token] for token in step.tokens]
        for at, rows, first, end in step.embeddings:
            tokens[at : at + end - first] = rows[first:end]
        writers = {}
        for slot, table in zip(step.slots, step.table_starts, strict=True):
            assert writers.setdefault(slot // size, table) == table, "a page has two writers"
        assert len({*step.slots, *step.copy_to}) == len(step.slots) + len(step.copy_to), "a slot is written twice"

        for slot, token, position in zip(step.slots, tokens, step.positions, strict=True):
            self.slots[slot] = [token, position, None]
        for source, target in zip(step.copy_from, step.copy_to, strict=True):
            self.slots[target] = self.slots[source]

        histories = []
        for slot, position, table in zip(step.slots, step.positions, step.table_starts, strict=True):
            read = [self.slots[step.pages[table + at // size] * size + at % size] for at in range(position + 1)]
            history = tuple(token for token, _, _ in read)
            self.slots[slot][2] = history
            assert [made_by for _, _, made_by in read] == [history[: at + 1] for at in range(position + 1)]
            histories.append(history)
        for i, draw in zip(step.logits_indexes, step.sampling, strict=True):
            penalised = {token if token >= 0 else self.chosen[~token] for token in draw.penalised}
            assert penalised == (set(histories[i]) if draw.repetition_penalty != 1 else set())
        draws = step.sampling + [None] * len(step.state_indexes)
        choices = [_choice(histories[i], draw) for i, draw in zip(step.output_indexes, draws, strict=True)]
        self.chosen = [max(choice.token, 0) for choice in choices[: len(step.logits_indexes)]]
        return lambda: choices


class FakeEmbedder:
    """An item's rows name it and their place in it. The item -1 cannot be encoded."""

    bidirectional = False

    def mrope_positions(self, length, media):
        return None

    def expect(self, items):
        pass

    def close(self):
        pass

    def rows(self, item):
        if item.key == -1:
            raise RowError("corrupt")
        return [hash((item.key, row)) for row in range(7)]


def fake_engine(pages, page_size, reuse=True, ahead=False, **options):
    cache = (RadixCache if reuse else NoReuseCache)(PagePool(pages, page_size))
    return Engine(FakeModel(), Scheduler(cache, SchedulerOptions(**options), FakeEmbedder()), ahead)


def check_books(scheduler):
    cache, pool = scheduler.cache, scheduler.pool
    nodes = cache.root.descendants()
    holders = Counter(page for node in nodes for page in cache.pages_of(node))
    holders.update(page for request in scheduler.running for page in request.pages)
    assert {page: count for page, count in enumerate(pool.holders) if count} == holders
    assert pool.free_pages == pool.pages - len(holders)

    locks = Counter(node for request in scheduler.running for node in request.lock.lineage())
    assert {node: node.locks for node in nodes if node.locks} == locks
    open_pages = [page for each in scheduler.running for page in each.pages[each.computed // pool.page_size :]]
    whole_pages = {page for each in scheduler.running for page in each.pages[: each.computed // pool.page_size]}
    assert len(set(open_pages) - whole_pages) == len(open_pages), "a page is open to two requests"


def checked_step(engine):
    def progress():
        return engine.steps, engine.scheduler.backlog, len(engine.scheduler._in_flight)

    before, answers = progress(), engine.step()
    check_books(engine.scheduler)
    assert before != progress() or not engine.busy, "stalled"
    return answers
