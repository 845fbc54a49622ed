"""What the shared decoder does with layers that share KV, and with the features that tensor parallelism divides."""

from contextlib import closing
from functools import partial

import pytest

from pipeline.errors import Refusal
from tests.support.checkpoints import reference_model
from tests.support.engines import COLD, bits, branching_prompts, generate, open_engine, results
from tests.support.hardware import Hardware
from tests.support.hybrids import FULL, save_hybrid
from tests.support.media import picture
from tests.support.media_rows import error_of, row_of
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


@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_a_token_takes_two_operations_for_each_weight_that_it_meets(name, tmp_path):
    path = save_named(name, tmp_path)
    model, weights = reference_model(path), 0
    for key, matrix in model.model.layers.named_parameters():
        if ".experts." in key:
            weights += matrix.numel() * model.config.num_experts_per_tok // model.config.num_experts
        elif key.endswith("proj.weight"):
            weights += matrix.numel()
    assert open_engine(path).model.architecture.flops_per_token == 2 * weights


@pytest.mark.slow
@pytest.mark.parametrize(
    "save",
    [
        partial(save_named, "phi3"),
        partial(save_named, "gpt_oss", intermediate_size=48),
        partial(save_named, "gemma4_text dense"),
        partial(save_hybrid, "qwen3_next", layer_types=[FULL] * 3, moe_intermediate_size=32),
    ],
    ids=["fused projections", "sinks and biases", "keys as values", "gates and a shared expert"],
)
def test_two_ranks(save, tmp_path):
    path = save(tmp_path)
    with closing(Hardware("torch").engine(path, hardware={"tensor_parallel": 2})) as engine:
        assert logprob_errors(engine, path, tokens=4).max() < 5e-4


@pytest.mark.slow
def test_two_ranks_add_deepstack_rows_once(run, multimodal):
    path, content = multimodal("qwen3_vl"), [picture(1), "What is it?"]
    settings = f"model={path}", "sampling.logprobs=5", "scheduler.chunk_tokens=7", *Hardware("torch").overrides()
    (row,) = run([row_of(content)], *settings, "hardware.tensor_parallel=2").table.to_pylist()
    assert error_of(row, path, content) < 1e-3


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (partial(save_named, "gemma4_text small"), "has per-layer embeddings"),
        (partial(save_named, "gemma4_text experts"), "has an MLP and experts that are normalised apart"),
        (partial(save_named, "phi3", num_key_value_heads=1), "must divide the model's 1 key heads"),
        (partial(save_hybrid, "lfm2"), "has recurrent layers"),
    ],
)
def test_what_two_ranks_refuse(save, message, tmp_path):
    with pytest.raises(Refusal, match=message):
        Hardware("torch").engine(save(tmp_path), hardware={"tensor_parallel": 2})


@pytest.mark.parametrize(
    "name",
    ["phi3 longrope", *(pytest.param(name, marks=pytest.mark.slow) for name in ["granite", "smollm3", "ministral3"])],
)
def test_kv_that_the_general_route_stored_is_read_rightly(run, name, tmp_path, monkeypatch):
    job = f"model={save_named(name, tmp_path / 'model')}", "cache.dtype=float32", "sampling.logprobs=0"
    rows, storage = [{"text": "A row that is long enough to be stored. " * 2}], f"cache.storage={tmp_path}/store"
    with monkeypatch.context() as patches:
        patches.setattr("pipeline.models.families.built_in_architecture", lambda config: None)
        assert run(rows, *job, storage).metrics["route"] == "general"
    warm, cold = run(rows, *job, storage), run(rows, *job)
    assert warm.metrics["route"] == "built_in"
    assert warm.metrics["cached_tokens_storage"] > 60
    assert warm.table["logprobs"][0].as_py() == pytest.approx(cold.table["logprobs"][0].as_py(), abs=1e-4)
