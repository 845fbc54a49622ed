"""Whole jobs on a model with recurrent layers: what they compute, and that no tier or draft changes an answer."""

import logging
from contextlib import closing

import pytest

import pipeline
from pipeline.errors import Refusal
from tests.support.engines import COLD, bits, generate, open_engine, random_tokens
from tests.support.graphs import ask
from tests.support.hardware import only
from tests.support.hybrids import save_hybrid
from tests.support.jobs import steady
from tests.support.parity import logprob_errors

TOPICS = ["rivers", "roads", "bridges", "tunnels"]
ROWS = [
    {"text": f"A passage about {topic}, long enough to be worth a state of its own. {question}"}
    for question in ("Who?", "Where?", "When?")
    for topic in TOPICS
]
DOCUMENTS = [random_tokens(70 + seed, seed) for seed in range(3)]


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return save_hybrid("qwen3_5_text", tmp_path_factory.mktemp("hybrid"))


def questions(*seeds):
    return [[*document, seed, 1, 2] for document in DOCUMENTS for seed in seeds]


@pytest.mark.parametrize(
    "settings",
    [[], ["sampling.n=3", "sampling.temperature=1"], ["dag=classify", "classify.choices=[card,card_lost,cash,fee]"]],
)
def test_each_distinct_token_is_computed_once(run, hybrid, settings):
    result = run(ROWS, f"model={hybrid}", "scheduler.max_running=4", *settings)
    assert result.metrics["prefill_tokens"] == result.metrics["prefill_tokens_optimal"]
    assert steady(result.table) == steady(run(ROWS, f"model={hybrid}", "cache.enabled=false", *settings).table)


def test_a_search_finds_the_label_of_the_highest_score(run, hybrid):
    choices = "classify.choices=[card,card_lost,card_left,cash,fee,fees,top_up,top_out]"
    settings = f"model={hybrid}", "dag=classify", choices, "classify.normalize=tokens"
    exact, best = run(ROWS, *settings), run(ROWS, *settings, "classify.method=best")
    assert best.table["choice"] == exact.table["choice"]
    assert len(exact.table["choice"].unique()) > 1


def test_a_follow_up_resumes_after_the_reply(run_graph, hybrid):
    rows = [{"text": f"{index} opens a row."} for index in range(40)]
    nodes = {"draft": ask("{{ text }}", "load", tokens=9), "judge": ask("Sure?", "draft", follows="draft")}
    result, cold = (run_graph(rows, nodes, f"model={hybrid}", f"cache.enabled={reuses}") for reuses in (True, False))
    assert 0 <= result.metrics["prefill_tokens"] - result.metrics["prefill_tokens_optimal"] <= len(rows)
    assert steady(result.table) == steady(cold.table)


def test_draft_tokens_change_no_bit(hybrid):
    prompts = questions(5)[:2]
    engine = open_engine(hybrid, speculation={"method": "draft", "model": str(hybrid)})
    sampling = {"max_tokens": 24, "temperature": 0.3}
    assert bits(generate(engine, prompts, **sampling)) == bits(
        generate(open_engine(hybrid, **COLD), prompts, **sampling)
    )
    assert 0 < engine.speculator.num_accepted < engine.speculator.num_drafted


@only("cpu", "mlx", "torch", "torch triton", "metal", "cuda")
def test_states_come_back_from_the_host_and_from_storage(hardware, hybrid, tmp_path):
    lower = {"host_size": "4MiB", "storage": str(tmp_path)}
    with (
        closing(hardware.engine(hybrid, cache=lower)) as first,
        closing(hardware.engine(hybrid, cache=lower)) as second,
    ):
        generate(first, questions(5, 6), 1)
        first.cache.flush()
        first.cache.evict_all()
        for engine, tier in ((first, "host"), (second, "storage")):
            assert logprob_errors(engine, hybrid, questions(7), 2).max() < 5e-4
            assert engine.cache.hits[tier] == sum(map(len, DOCUMENTS))


def test_a_damaged_state_is_a_miss(hybrid, tmp_path, caplog):
    with closing(open_engine(hybrid, cache={"storage": str(tmp_path)})) as engine:
        generate(engine, questions(5, 6), 1)
        engine.cache.flush()
    sizes = {file: file.stat().st_size - sum(engine.model.state_bytes) for file in tmp_path.rglob("*.kv")}
    states = [file for file, header in sizes.items() if 0 < header < 64]
    assert len(states) == len(DOCUMENTS)
    for file in states:
        file.write_bytes(file.read_bytes()[:-1] + b"\xaa")
    with closing(open_engine(hybrid, cache={"storage": str(tmp_path)})) as engine:
        assert bits(generate(engine, questions(7))) == bits(generate(open_engine(hybrid, **COLD), questions(7)))
    assert "has a damaged entry" in caplog.text


def test_prefill_and_decode_apart(run, hybrid, tmp_path, caplog):
    settings = f"model={hybrid}", f"cache.storage={tmp_path}/store"
    run(ROWS, *settings, "dag=prefill")
    with caplog.at_level(logging.WARNING):
        result = run(ROWS, *settings, "dag=decode")
    assert "lacked" not in caplog.text
    assert result.metrics["prefill_tokens"] < result.metrics["prefill_tokens_optimal"] * 0.6
    assert result.table["generated_tokens"] == run(ROWS, settings[0]).table["generated_tokens"]


def test_states_count_against_the_sizes(hybrid):
    engine = open_engine(hybrid, cache={"device_size": 2**20})
    state, token = sum(engine.model.state_bytes), sum(engine.model.row_bytes)
    assert 0.99 < (engine.cache.states.pool.pages * state + engine.cache.capacity_tokens * token) / 2**20 <= 1
    with pytest.raises(Refusal, match="and 2 recurrent states"):
        open_engine(hybrid, cache={"device_size": 2 * state})
    with pytest.raises(Refusal, match="and one recurrent state"):
        open_engine(hybrid, cache={"host_size": state})


def test_a_kept_engine_makes_room_for_more_running_rows(hybrid, tmp_path):
    rows, job = [{"text": str(at)} for at in range(60)], ["sampling.max_tokens=8", "sampling.ignore_eos=true"]
    with pipeline.open_engine([f"model={hybrid}", "hardware=cpu"]) as engine:
        engine.run(rows[:1], [*job, "scheduler.max_running=1", f"output.path={tmp_path}/few"])
        assert engine.run(rows, [*job, f"output.path={tmp_path}/many"]).metrics["steps"] <= 12
