"""The head drafter over the fake model, with a fake head that checks every entry that it attends to."""

from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.core.options import SamplingOptions
from pipeline.engine.params import StopConditions
from pipeline.engine.speculative.head_drafter import HeadDrafter
from tests.support.engines import add_generate, held_pages
from tests.support.fake_engine import Oracle, checked_step, fake_engine, next_token


class FakeHead:
    """A state is the tokens that made it, and an entry is a state and the next token. It is often right."""

    has_multimodal_rope = False

    def __init__(self, model):
        self._model, self._slots = model, {}

    def follow(self, step, source):
        return self._run(step, [self._model.slots[slot][2] for slot in source.slots])

    def go_on(self, step, results, rows):
        return self._run(step, [results[row] for row in rows])

    def predict(self, results):
        return [(next_token(entry, 0.0) + (len(entry) % 5 == 0)) % 3 for entry in results]

    def _run(self, step, states):
        size, entries = step.page_size, [(*state, token) for state, token in zip(states, step.tokens, strict=True)]
        self._slots.update(zip(step.slots, entries, strict=True))
        self._slots.update({to: self._slots[of] for of, to in zip(step.copy_from, step.copy_to, strict=True)})
        for entry, position, table in zip(entries, step.positions, step.table_starts, strict=True):
            read = [self._slots[step.pages[table + at // size] * size + at % size] for at in range(position + 1)]
            assert read == [entry[: at + 2] for at in range(len(entry) - 1)]
        return [entries[index] for index in step.logits_indexes] or None


class CheckedDrafter(HeadDrafter):
    def draft(self, requests, counts):
        drafts = super().draft(requests, counts)
        for request, count, draft in zip(requests, counts, drafts, strict=True):
            assert len(draft) in (0, count)
            assert draft == self.head.predict([(*request.tokens, *draft[:at]) for at in range(len(draft))])
        return drafts


def with_head(*arguments, **options):
    engine = fake_engine(*arguments, drafter=Oracle(0), **options)
    chunk_tokens = engine.scheduler.options.chunk_tokens
    engine.speculator.drafter = CheckedDrafter(FakeHead(engine.model), engine.cache.pool, chunk_tokens)
    return engine


def answers(engine, rows):
    found = []
    for index, (prompt, max_tokens, temperature, pause) in enumerate(rows):
        sampling = SamplingOptions(max_tokens, temperature, n=1 + index % 2)
        add_generate(engine, prompt, sampling, StopConditions(1000), str(index))
        found += [answer for _ in range(pause) for answer in checked_step(engine)]
    while engine.busy:
        found += checked_step(engine)
    return {answer.request_id: [sample.tokens for sample in answer.samples] for answer in found}


PROMPTS = st.lists(st.integers(0, 1), min_size=1, max_size=12)


@settings(max_examples=40)
@given(
    rows=st.lists(st.tuples(PROMPTS, st.integers(1, 24), st.sampled_from([0.0, 1.0]), st.integers(0, 9)), max_size=7),
    capacity=st.integers(40, 90),
    page_size=st.sampled_from([1, 3, 8]),
    options=st.fixed_dictionaries(
        {
            "chunk_tokens": st.integers(2, 30),
            "max_running": st.integers(1, 6),
            "overlap": st.booleans(),
            "reuse": st.booleans(),
            "states": st.sampled_from([0, 12]),
        }
    ),
)
def test_the_head_has_its_exact_context_and_changes_no_token(rows, capacity, page_size, options):
    engine = with_head(capacity // page_size, page_size, **options)
    assert answers(engine, rows) == answers(fake_engine(200, 1), rows)
    engine.speculator.drafter.close()
    assert held_pages(engine) == held_pages(engine.speculator.drafter) == 0


def test_rows_go_on_drafting_once_the_heads_pool_has_filled():
    engine, accepted = with_head(12, 4), [0]
    for row in range(12):
        answers(engine, [([row % 3, row // 3 % 3, row // 9] * 3, 24, 0.0, 0)])
        accepted.append(engine.speculator.num_accepted)
    assert accepted == sorted(set(accepted))
