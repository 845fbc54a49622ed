"""What the shared decoder does with layers that share KV, and with the features that tensor parallelism divides."""

from contextlib import closing

import pytest

from pipeline.errors import Refusal
from tests.support.engines import COLD, bits, branching_prompts, generate, open_engine, results
from tests.support.hardware import Hardware
from tests.support.parity import PROMPTS, logprob_errors, save_named

SAMPLED = {"temperature": 0.9, "n": 2}


@pytest.mark.parametrize("name", ["gemma4_text small", "gemma4_text experts", "gpt_oss"])
def test_a_row_has_the_same_bits_alone_and_in_chunks_among_others(name, tmp_path):
    path, prompts = save_named(name, tmp_path), branching_prompts(6, seed=1)
    together = open_engine(path, scheduler={"chunk_tokens": 37}, hardware={"threads": 2})
    alone = open_engine(path, **COLD)
    assert bits(generate(together, prompts, 5, **SAMPLED)) == bits(generate(alone, prompts, 5, **SAMPLED))
    assert results(together, "score", prompts) == results(alone, "score", prompts)


def test_layers_that_share_kv_have_no_cache_and_run_only_for_outputs(tmp_path, monkeypatch):
    engine, rows = open_engine(save_named("gemma4_text small", tmp_path)), []
    attention = engine.model.backend.attention
    attend = attention.attend
    monkeypatch.setattr(attention, "attend", lambda *call: rows.append(len(call[1])) or attend(*call))
    generate(engine, PROMPTS[:1], 1)
    assert len(engine.model.row_bytes) == 3
    assert rows == [70, 70, 1, 1, 1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings"),
    [("phi3", {}), ("gpt_oss", {"intermediate_size": 48}), ("gemma4_text dense", {}), ("granite", {})],
)
def test_two_ranks(name, settings, tmp_path):
    path = save_named(name, tmp_path, **settings)
    with closing(Hardware("torch").engine(path, hardware={"tensor_parallel": 2})) as engine:
        assert logprob_errors(engine, path, tokens=4).max() < 5e-4


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("gemma4_text small", {}, "has per-layer embeddings"),
        ("gemma4_text experts", {}, "has an MLP and experts that are normalised apart"),
        ("phi3", {"num_key_value_heads": 1}, "must divide the model's 1 key heads"),
    ],
)
def test_what_two_ranks_refuse(name, settings, message, tmp_path):
    with pytest.raises(Refusal, match=message):
        Hardware("torch").engine(save_named(name, tmp_path, **settings), hardware={"tensor_parallel": 2})
