"""The default host tier of a GPU, which takes only the prefixes that will return."""

from contextlib import closing

import pytest

from pipeline.backends.cpu.backend import CpuBackend
from pipeline.cache.tiers.controller import Controller
from pipeline.core.options import SamplingOptions
from pipeline.engine.params import GenerateParams, Prompt
from tests.support.engines import NO_STOP, distinct_tokens, generate, open_engine, random_tokens
from tests.support.fake_engine import forget_stores, new_store, tiered
from tests.support.graphs import ask

DOCUMENTS = [[10 + token for token in (index, *random_tokens(99, index))] for index in range(8)]
HYBRID_OR_NOT = pytest.mark.parametrize("states", [0, 6])


def asking(question):
    return [document + [question] * 5 for document in DOCUMENTS]


@pytest.fixture
def copied(monkeypatch):
    """The number of tokens in each copy to the host. A state counts as one."""
    counts, to_host, read_state = [], Controller.to_host, Controller.read_state
    monkeypatch.setattr(Controller, "to_host", lambda *given: counts.append(len(given[1])) or to_host(*given))
    monkeypatch.setattr(Controller, "read_state", lambda *given: counts.append(1) or read_state(*given))
    yield counts
    forget_stores()


def small(states=0, url=None, host=10_000):
    """Its device holds two documents."""
    policy = "write_through_selective" if url else "write_back"
    return closing(tiered(60, 4, host, url, policy, overlap=True, states=states, forecasts=True, max_running=2))


@HYBRID_OR_NOT
def test_sorted_rows_copy_nothing(copied, states):
    prompts = sorted(asking(1) + asking(2))
    with small(states) as engine:
        generate(engine, prompts, 2)
        assert (engine.prefill_tokens, copied) == (distinct_tokens(prompts), [])


@HYBRID_OR_NOT
def test_what_waiting_rows_need_is_computed_once(states):
    prompts = asking(1) + asking(2)
    with small(states) as engine:
        generate(engine, prompts, 2)
        assert engine.prefill_tokens == distinct_tokens(prompts)


def test_a_full_host_keeps_what_it_has_for_the_waiting_rows(copied):
    with small(host=320) as engine:
        generate(engine, asking(1) + asking(2), 2)
        assert (sum(copied), engine.cache.hits["host"]) == (3 * 105, 3 * 100)


def test_a_prefix_that_returns_unforeseen_is_kept_from_then_on(copied):
    with small() as engine:
        generate(engine, asking(1), 2)
        assert not copied
        generate(engine, asking(2), 2)
        assert all(samples[0].cached_tokens == 100 for samples in generate(engine, asking(3)[2:], 2))


@HYBRID_OR_NOT
def test_a_prompt_waits_on_the_host_for_its_next_turn_and_the_last_turn_is_not_copied(copied, states):
    with small(states) as engine:
        for tokens in asking(1):
            prompt = Prompt(tokens)
            prompt.is_continued = prompt.will_return = True
            engine.add_request(prompt, GenerateParams(SamplingOptions(2), NO_STOP))
        while engine.busy:
            engine.step()
        turns = generate(engine, [tokens + [2] * 40 for tokens in asking(1)], 2)
        assert [samples[0].cached_tokens >= 105 for samples in turns] == [True] * len(DOCUMENTS)
        assert sum(copied) <= (105 + 1) * len(DOCUMENTS)


def test_a_preempted_row_finds_its_prompt_on_the_host():
    with small() as engine:
        generate(engine, asking(1)[:2], 60)
        assert engine.scheduler.preemptions
        assert engine.prefill_tokens == 2 * 105


def test_storage_still_takes_every_prompt(copied):
    url = new_store()
    for computed in (105 * len(DOCUMENTS), len(DOCUMENTS)):
        with small(url=url) as engine:
            generate(engine, asking(1), 2)
            engine.cache.flush(is_last=True)
            assert (engine.prefill_tokens, copied) == (computed, [])


@pytest.mark.parametrize(
    ("cache", "copies"), [({}, False), ({"host_size": "4MiB"}, True), ({"write_policy": "write_back"}, True)]
)
def test_a_tier_that_was_asked_for_takes_every_prompt(tiny, monkeypatch, copied, cache, copies):
    monkeypatch.setattr(CpuBackend, "has_own_memory", True)
    with closing(open_engine(tiny, cache={"device_size": "128KiB"} | cache)) as engine:
        assert engine.cache.tiers.host.pages > engine.cache.capacity_tokens
        generate(engine, [random_tokens(100, seed) for seed in range(4)], 1)
        assert bool(copied) == copies


@pytest.mark.parametrize(
    ("peak_flops", "cache", "has_tier"),
    [
        (1e9, {}, True),
        (1e15, {}, False),
        (1e15, {"host_size": "4MiB"}, True),
        (1e15, {"write_policy": "write_back"}, True),
    ],
)
def test_a_gpu_that_outruns_the_hosts_copies_has_no_tier_unless_asked(tiny, monkeypatch, peak_flops, cache, has_tier):
    monkeypatch.setattr(CpuBackend, "has_own_memory", True)
    monkeypatch.setattr(CpuBackend, "peak_flops", peak_flops)
    with closing(open_engine(tiny, cache={"device_size": "128KiB"} | cache)) as engine:
        assert bool(engine.cache.tiers) == has_tier


@pytest.mark.parametrize(
    ("later", "is_expected"),
    [
        (ask("Sure?", "first", follows="first"), True),
        (ask("{{text}} Why?", "first"), True),
        (ask("Why? {{ text }}", "first"), False),
        (ask("Sure?", "first", follows="first", when="text == 'Other'"), False),
    ],
)
def test_the_plan_says_which_prompts_a_later_task_starts_with(run_graph, monkeypatch, later, is_expected):
    expected = []
    monkeypatch.setattr("pipeline.cache.manager.CacheManager.expect", lambda _, request: expected.append(request))
    run_graph([{"text": "One"}], {"first": ask("{{ text }} Who?", "load"), "later": later})
    assert [request.noise_key.partition("/")[0] for request in expected] == ["first"] * is_expected
