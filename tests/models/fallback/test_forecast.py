"""A dry run names the route that the run then takes, or refuses as the run does, without the weights."""

import pytest
from transformers import AutoConfig

from pipeline.core.options import ModelOptions
from pipeline.engine.model_loader import forecast_route
from pipeline.errors import Refusal
from pipeline.models.loading.checkpoint import Checkpoint
from tests.support.checkpoints import byte_tokenizer, save_tiny
from tests.support.parity import NO_HEADS, save_named

ROWS = [{"text": "One"}]


@pytest.mark.parametrize(("name", "route"), [("llama", "built_in"), ("olmoe", "general"), ("mamba", "plain")])
def test_the_metrics_and_a_dry_run_name_the_route(run, tmp_path, name, route):
    path = save_named(name, tmp_path / "model")
    assert run(ROWS, f"model={path}").metrics["route"] == route
    (path / "model.safetensors").unlink()
    assert run(ROWS, f"model={path}", "dry_run=true").metrics["route"] == route


@pytest.mark.parametrize(
    ("model_type", "option", "message"),
    [
        ("bert-generation", "dataset.limit=1", "not a causal decoder"),
        ("bloom", "speculation=ngram", "speculation has no effect"),
    ],
)
def test_a_dry_run_refuses_in_the_words_of_the_run(run, tmp_path, model_type, option, message):
    path, messages = save_tiny(tmp_path / "model", model_type, **NO_HEADS), set()
    for is_dry in ("false", "true"):
        with pytest.raises(Refusal, match=message) as refusal:
            run(ROWS, f"model={path}", option, f"dry_run={is_dry}")
        messages.add(str(refusal.value))
    assert len(messages) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "route"), [("cohere", "general"), ("glm4_moe", "general"), ("jamba", "plain")])
def test_a_model_of_tens_of_billions_of_weights(tmp_path, model_type, route):
    AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    assert forecast_route(Checkpoint(ModelOptions(str(tmp_path)))).name == route
