"""Sliding-window layers in a pool of their own, which is smaller than the rows."""

import pytest

from pipeline.engine import cache_setup
from tests.support.engines import (
    COLD,
    bits,
    branching_prompts,
    generate,
    held_pages,
    merged,
    open_engine,
    random_tokens,
)
from tests.support.parity import logprob_errors, save_named

PROMPTS = sorted(branching_prompts(8, seed=2))
SMALL = {"scheduler": {"chunk_tokens": 23}, "cache": {"page_size": 4, "device_size": "8MiB"}}


@pytest.fixture
def fifteen_pages(monkeypatch):
    monkeypatch.setattr(cache_setup, "_window_pages", lambda *_: 15)


@pytest.mark.parametrize("name", ["gemma4_text small", "llama4_text"])
def test_pages_are_freed_behind_the_window(hardware, name, tmp_path, fifteen_pages):
    engine = hardware.engine(save_named(name, tmp_path), **SMALL)
    assert engine.cache.windows.pool.capacity_tokens < max(map(len, PROMPTS))
    assert logprob_errors(engine, tmp_path, PROMPTS, 12).max() < 5e-4
    assert engine.scheduler.preemptions
    assert held_pages(engine) == 0


def test_no_bit_changes(tmp_path, fifteen_pages, monkeypatch):
    sampling, path = {"n": 2, "temperature": 1.0}, save_named("gpt_oss", tmp_path)
    found = bits(generate(open_engine(path, **SMALL), PROMPTS, **sampling))
    monkeypatch.undo()
    assert found == bits(generate(open_engine(path, **COLD), PROMPTS, **sampling))


def test_the_same_memory_holds_a_longer_row_unless_a_lower_tier_needs_every_layer(tmp_path):
    path = save_named("gemma3_text", tmp_path)
    token_bytes = sum(open_engine(path).model.row_bytes)
    groups = merged(SMALL, {"scheduler": {"max_running": 1}, "cache": {"device_size": 400 * token_bytes}})
    engine, row = open_engine(path, **groups), [random_tokens(500, 0)]
    main, windows = engine.cache.pool.capacity_tokens, engine.cache.windows.pool.capacity_tokens
    assert main + 2 * windows <= 3 * 400  # two of its three layers have a window
    assert generate(engine, row, 2)[0][0].error is None
    with_host = open_engine(path, **merged(groups, {"cache": {"host_size": "1MiB"}}))
    assert "cache.device_size" in generate(with_host, row, 2)[0][0].error
    with_host.close()


def test_ample_memory_keeps_every_window_for_later_rows(tmp_path):
    engine, document = (
        open_engine(save_named("gemma3_text", tmp_path), scheduler={"max_running": 1}),
        random_tokens(900, 0),
    )
    generate(engine, [document], 1)
    assert generate(engine, [[*document[:100], 7]], 1)[0][0].cached_tokens == 100


def test_a_model_with_a_window_in_every_layer_gives_them_all_its_memory(tmp_path):
    path = save_named("mistral", tmp_path)
    size = 200 * sum(open_engine(path).model.row_bytes)
    engine = open_engine(path, **merged(SMALL, {"cache": {"device_size": size}}))
    assert engine.cache.windows.pool.capacity_tokens == 200
    assert generate(engine, [random_tokens(900, 0)], 2)[0][0].error is None
