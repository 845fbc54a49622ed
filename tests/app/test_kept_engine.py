import shutil
from itertools import count

import pytest
import torch

import pipeline
from pipeline.errors import BrokenRun, Refusal
from tests.support.checkpoints import reference_model, save_tiny
from tests.support.hardware import only
from tests.support.jobs import break_after, steady
from tests.support.parity import save_named

ROWS = [{"text": f"The same long start, which a cache or a store would keep for us. {end}"} for end in "AB"]
DOWN = "model.layers.0.mlp.down_proj.weight"


@pytest.fixture
def opened(tiny, tmp_path):
    """An engine, and a function that runs the rows on it."""
    engines, numbers = [], count()

    def open_with(*overrides):
        engines.append(engine := pipeline.open_engine([f"model={tiny}", "hardware=cpu", *overrides]))
        settings = ["sampling.max_tokens=4", "sampling.logprobs=0"]
        return engine, lambda *more: engine.run(ROWS, [*settings, f"output.path={tmp_path}/{next(numbers)}", *more])

    yield open_with
    for engine in engines:
        engine.close()


def logprobs(result):
    return pytest.approx([each for row in result.table["logprobs"].to_pylist() for each in row], abs=1e-4)


@only("cpu", "mlx", "torch", "metal", "cuda")
def test_case_c3_new_weights_never_meet_old_keys(opened, hardware, run, tiny, tmp_path):
    engine, ask = opened(*hardware.overrides(), f"cache.storage={tmp_path}/store")
    first, second = ask(), ask()
    assert (second.metrics["prefill_tokens"], second.metrics["cached_tokens_storage"]) == (2, 0)

    model = reference_model(tiny)
    model.state_dict()[DOWN].neg_()
    model.save_pretrained(save_tiny(tmp_path / "trained"))
    engine.replace_weights({DOWN: model.state_dict()[DOWN]})
    model.state_dict()[DOWN].zero_()  # the engine has its own copy
    third = ask()
    assert third.metrics["prefill_tokens"] == first.metrics["prefill_tokens"]
    fresh = run(ROWS, f"model={tmp_path}/trained", "sampling.logprobs=0", *hardware.overrides())
    assert logprobs(third).expected == logprobs(fresh) != logprobs(first).expected

    engine.replace_weights(tiny)
    assert logprobs(ask()).expected == logprobs(first)


def test_a_result_of_the_old_weights_is_not_taken_for_the_new(opened, tiny, tmp_path):
    engine, ask = opened()
    ask(f"output.path={tmp_path}/same")
    engine.replace_weights({DOWN: torch.zeros(72, 100)})
    with pytest.raises(Refusal, match="differs in: model content"):
        ask(f"output.path={tmp_path}/same")


def test_a_whole_state_dict_with_a_tied_head(opened, run, tmp_path):
    path = save_tiny(tmp_path / "tied", tie_word_embeddings=True)
    (engine, ask), model = opened(f"model={path}"), reference_model(path)
    for _ in range(2):
        model.state_dict()["lm_head.weight"].mul_(0.8)
        engine.replace_weights(model.state_dict())
    model.save_pretrained(save_tiny(tmp_path / "trained"))
    assert steady(ask().table) == steady(run(ROWS, f"model={tmp_path}/trained", "sampling.logprobs=0").table)


def test_a_loaded_model_with_fused_experts_and_a_folder_that_goes_away(opened, run, tmp_path):
    path = save_named("mixtral", tmp_path / "experts")
    (engine, ask), model = opened(f"model={path}"), reference_model(path)
    before = ask()
    model.state_dict()["model.layers.0.mlp.experts.down_proj"].neg_()
    engine.replace_weights(model)
    model.save_pretrained(save_tiny(tmp_path / "trained"))
    expected = run(ROWS, f"model={tmp_path}/trained", "sampling.logprobs=0")
    assert steady(ask().table) == steady(expected.table) != steady(before.table)
    engine.replace_weights(path)
    shutil.rmtree(path)
    assert steady(ask().table) == steady(before.table)


def test_some_tensors_are_not_laid_over_a_checkpoint_that_has_changed(opened, tmp_path):
    engine, ask = opened(f"model={save_tiny(tmp_path / 'model')}")
    ask()
    save_tiny(tmp_path / "model", dtype=torch.float16)
    with pytest.raises(Refusal, match="have changed since they were first read"):
        engine.replace_weights({DOWN: torch.zeros(72, 100)})


def test_refusals_leave_the_engine_as_it_was(opened, tmp_path):
    engine, ask = opened()
    before = ask()
    for source, message in [
        ({DOWN[:-1]: torch.zeros(72, 100)}, "Did you mean"),
        ({DOWN: torch.zeros(100, 72)}, r"of shape \(72, 100\)"),
        (save_tiny(tmp_path / "other", num_hidden_layers=2), "num_hidden_layers differs"),
        (save_tiny(tmp_path / "relu", hidden_act="relu"), "hidden_act differs"),
    ]:
        with pytest.raises(Refusal, match=message):
            engine.replace_weights(source)
    for option in (
        "model.precision=int8",
        "cache.page_size=4",
        "scheduler.share_attention=false",
        f"model={tmp_path}/other",
    ):
        with pytest.raises(Refusal, match="is fixed when an engine is opened"):
            ask(option)
    assert steady(ask().table) == steady(before.table)
    engine.close()
    with pytest.raises(Refusal, match="closed"):
        ask()


def test_a_run_that_breaks_off_does_not_spoil_the_next(opened, run, monkeypatch):
    _, ask = opened()
    with monkeypatch.context() as patch:
        patch.setattr("pipeline.models.paged.PagedModel.run", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            ask()
    break_after(monkeypatch, 1)
    with pytest.raises(BrokenRun):
        ask()
    assert steady(ask().table) == steady(run(ROWS, "sampling.logprobs=0").table)
