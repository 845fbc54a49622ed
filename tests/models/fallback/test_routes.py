"""Models that are not built in. tests/conformance holds those that run on our pages to transformers."""

import json
from dataclasses import replace

import pytest
import torch

from pipeline.engine.model_loader import route_of
from pipeline.errors import Refusal
from pipeline.models.fallback.paged import Layer
from tests.support.checkpoints import reference_model, save_tiny
from tests.support.engines import bits, generate, open_engine, results
from tests.support.hardware import only
from tests.support.media_rows import row_of
from tests.support.parity import PLAIN, PROMPTS, logprob_errors, save_named

ROWS = [{"text": "One"}, {"text": "Two"}]
EXACT = {"cache": {"dtype": "float32"}}
ATTENTION_FEATURES = {"vaultgemma": {"attn_logit_softcapping": 2.0}, "granite_swa": {"sliding_window": 19}}
REASONS = {"mamba": "outside attention", "jamba": "outside attention", "bloom": "mask by itself"}


@pytest.mark.parametrize("name", PLAIN)
def test_a_model_that_pages_cannot_serve_runs_in_plain_batches(name, tmp_path, caplog):
    path = save_named(name, tmp_path)
    engine = open_engine(path, scheduler={"max_running": 4})
    assert "Prefixes are not reused" in caplog.text
    assert REASONS.get(name, "costs its whole row") in caplog.text
    assert logprob_errors(engine, path, tokens=4).max() < 5e-4
    assert engine.steps == 2 * 4
    # RWKV ignores the mask, so padding would reach its state.
    assert engine.model.batches.uses_cache == (name != "rwkv") == (engine.prefill_tokens == sum(map(len, PROMPTS)))


@only("mlx", "torch", "metal", "cuda")
def test_plain_batches_on_other_backends(hardware, tmp_path):
    path = save_named("mamba", tmp_path)
    engine = open_engine(path, hardware=hardware.groups()["hardware"])
    assert logprob_errors(engine, path, tokens=3).max() < 5e-4


def test_a_search_of_choices_in_plain_batches(run, tmp_path):
    rows, choices = [{"text": f"Ticket {at * 37}"} for at in range(4)], "classify.choices=[ab,ac,ba,bc,ca,cb]"
    job = f"model={save_named('mamba', tmp_path / 'model')}", "dag=classify", choices, "prompt.chat=false"
    exact, best = run(rows, *job), run(rows, *job, "classify.method=best")
    assert (best.metrics["route"], best.metrics["rows_failed"]) == ("plain", 0)
    assert best.table["choice"] == exact.table["choice"]


def test_rows_that_leave_a_plain_batch_do_not_disturb_the_others(tmp_path):
    path, limits = save_named("jamba", tmp_path), [2, 9, 1, 6, 4]
    found = [
        generate(open_engine(path, scheduler={"max_running": rows}), PROMPTS, limits, n=2, temperature=1.0)
        for rows in (1, 16)
    ]
    tokens = [[[choice.token for choice in sample] for row in bits(rows) for sample in row] for rows in found]
    assert tokens[0] == tokens[1]


@pytest.mark.parametrize("name", ["hyperclovax", "jamba"])
@torch.inference_mode()
def test_scores_and_embeddings(name, tmp_path):
    path = save_named(name, tmp_path)
    engine, model = open_engine(path, **EXACT if name == "hyperclovax" else {}), reference_model(path)
    scores, means = results(engine, "score", PROMPTS), results(engine, "embed", PROMPTS, "mean")
    for prompt, score, mean in zip(PROMPTS, scores, means, strict=True):
        output = model(torch.tensor([prompt]), output_hidden_states=True)
        logprobs = output.logits[0].log_softmax(-1)[range(len(prompt) - 1), prompt[1:]]
        assert score == pytest.approx(logprobs.tolist(), abs=5e-4)
        assert mean == pytest.approx(output.hidden_states[-1][0].mean(0).tolist(), abs=5e-4)


def test_a_built_in_type_with_a_feature_that_we_lack_takes_the_general_route(tmp_path):
    path = save_tiny(tmp_path, hidden_act="relu")
    engine = open_engine(path, **EXACT)
    assert logprob_errors(engine, path, tokens=3).max() < 5e-4
    assert engine.prefill_tokens < sum(map(len, PROMPTS))


@pytest.mark.slow
@only("cpu", "mlx", "torch", "torch flash")
@pytest.mark.parametrize("model_type", ATTENTION_FEATURES)
def test_soft_caps_and_sinks_run_on_our_pages(hardware, tmp_path, model_type):
    path = save_tiny(tmp_path, model_type, **ATTENTION_FEATURES[model_type])
    engine = hardware.engine(path, scheduler={"chunk_tokens": 23})
    assert logprob_errors(engine, path, tokens=2).max() < 5e-4
    assert engine.prefill_tokens < sum(map(len, PROMPTS))


@pytest.mark.parametrize("model_type", ATTENTION_FEATURES)
def test_the_bound_catches_a_lost_cap_or_sink(tmp_path, model_type):
    path = save_tiny(tmp_path, model_type, **ATTENTION_FEATURES[model_type])
    engine = open_engine(path, **EXACT)
    model = engine.model
    model.layers = [Layer(replace(layer.attention, soft_cap=None), None) for layer in model.layers]
    model._sinks = [None] * len(model.layers)
    model.allocate_cache(engine.cache.capacity_tokens)
    assert logprob_errors(engine, path, tokens=2).max() > 0.01


def test_a_config_whose_layers_differ_in_head_size(tmp_path):
    path = save_named("gemma4_text small", tmp_path, hidden_activation="relu")
    engine = open_engine(path, **EXACT)
    assert route_of(engine.model).name == "general"
    assert logprob_errors(engine, path, tokens=2).max() < 5e-4


def test_its_linear_layers_are_our_kernels(tmp_path):
    path = save_named("gpt2", tmp_path)
    engine = open_engine(path, model={"precision": "int8"})
    assert 1e-3 < logprob_errors(engine, path, tokens=3).mean() < 0.1


def test_a_decoder_that_attends_both_ways_is_refused(run, tmp_path):
    with pytest.raises(Refusal, match="not a causal decoder"):
        run(ROWS, f"model={save_tiny(tmp_path / 'model', is_causal=False)}")


@pytest.mark.parametrize("option", ["cache.host_size=1MiB", "speculation=ngram"])
def test_what_plain_batches_cannot_honour_is_refused(run, tmp_path, option):
    with pytest.raises(Refusal, match=f"plain batches.*{option.partition('=')[0]} has no effect"):
        run(ROWS, f"model={save_named('mamba', tmp_path / 'model')}", option)


@pytest.mark.slow
def test_plain_batches_take_no_pictures(run, tmp_path):
    from tests.support.image_text import WIDE, save_image_text  # its imports take a second

    model = f"model={save_image_text('lfm3_vl', tmp_path / 'model')}"
    with pytest.raises(Refusal, match=r"plain batches.*take no media"):
        run([{"image": WIDE, "text": "What?"}], model)
    errors = run([row_of(["Only text"]), row_of([WIDE, "What?"])], model).table["error"].to_pylist()
    assert errors[0] is None
    assert "take no media" in errors[1]


CODE = """
import pathlib
from transformers import LlamaConfig, LlamaForCausalLM

pathlib.Path({mark!r}).touch()

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_checkpoints_code_runs_only_when_trusted(run, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    path, mark = save_tiny(tmp_path / "model"), tmp_path / "it-ran"
    expected = run(ROWS, f"model={path}").table["generated_tokens"]
    (path / "own.py").write_text(CODE.format(mark=str(mark)))
    config = json.loads((path / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    (path / "config.json").write_text(json.dumps(config | {"model_type": "own"}))
    with pytest.raises(Refusal, match=r"add model\.trust_remote_code=true"):
        run(ROWS, f"model={path}")
    assert not mark.exists()
    assert run(ROWS, f"model={path}", "model.trust_remote_code=true").table["generated_tokens"] == expected
    assert mark.exists()
