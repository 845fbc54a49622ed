import json
import shutil

import pytest
from transformers import CONFIG_MAPPING

import pipeline
from pipeline.errors import Refusal
from pipeline.models.families import MEDIA_FAMILIES, TEXT_FAMILIES

ROWS = [{"text": "a"}]
UPGRADE = r"which transformers 5\.\S+ does not know.*`pip install --upgrade transformers`\."
MUSIC = {"model_type": "musicgen", "text_encoder": {"model_type": "t5"}, "audio_encoder": {"model_type": "encodec"}}
MUSIC |= {"decoder": {}}


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "marmot"}, f"marmot model, {UPGRADE}$"),
        ({"model_type": "marmot", "auto_map": {"AutoConfig": "own.Config"}}, f"{UPGRADE}.*trust_remote_code=true"),
        ({"model_type": "llava", "text_config": {"model_type": "marmot"}}, f"A part of .* marmot model, {UPGRADE}"),
        ({"model_type": "t5"}, "t5 model: not a text decoder"),
        ({"model_type": "phi"}, "no weight lm_head.bias"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "already quantised"),
        ({"intermediate_size": 50}, r"has shape \(100, 72\)"),
        ({"per_layer_config": {"1": {"num_key_value_heads": 3}}}, "k_proj.weight has shape|transformers cannot load"),
        (MUSIC, "Multiple valid text configs"),
        ({"num_hidden_layers": 4}, "no weight model.layers.3"),
    ],
)
def test_a_config_that_we_cannot_run_is_refused(run, copy, change, message):
    (copy / "config.json").write_text(json.dumps(json.loads((copy / "config.json").read_text()) | change))
    with pytest.raises(Refusal, match=message):
        run(ROWS, f"model={copy}")


def test_transformers_knows_every_built_in_family():
    """Under `make test-lowest`, this says when a new family must raise the bound on transformers."""
    assert [name for name in (*TEXT_FAMILIES, *MEDIA_FAMILIES) if name not in CONFIG_MAPPING] == []


@pytest.mark.parametrize(
    ("name", "message"),
    [("config.json", "no config.json"), ("model.safetensors", "Only safetensors"), ("tokenizer.json", "tokenizer")],
)
def test_a_missing_file_is_named(run, copy, name, message):
    (copy / name).unlink()
    with pytest.raises(Refusal, match=message):
        run(ROWS, f"model={copy}")


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_file_cut_short_is_named(run, copy, name):
    (copy / name).write_bytes((copy / name).read_bytes()[:200])
    with pytest.raises(Refusal, match=f"Cannot read .*{name}"):
        run(ROWS, f"model={copy}")


def test_a_missing_folder_is_refused(run, tmp_path):
    with pytest.raises(Refusal, match="not a preset or a folder"):
        run(ROWS, f"model={tmp_path}/absent")


@pytest.mark.parametrize("ending", ["", ".gguf", ":Q8_0"])
def test_too_long_a_name_is_refused(run, ending):
    with pytest.raises(Refusal, match=r"not a preset or a folder|no such file"):
        run(ROWS, f"model={'a' * 300}{ending}")


def test_the_home_of_an_unknown_user_is_refused(run):
    with pytest.raises(Refusal, match="not a preset or a folder"):
        run(ROWS, "model=~nobody-here/a/model")
    with pytest.raises(Refusal, match="unknown user"):
        pipeline.run(ROWS, config_dir="~nobody-here/conf")


def test_a_dry_run_needs_no_weights(run, copy):
    (copy / "model.safetensors").unlink()
    result = run([{"text": "abc"}, {"text": "abd"}], f"model={copy}", "dry_run=true", "prompt.chat=false")
    assert (result.path, result.metrics["input_tokens"], result.metrics["prefill_tokens_optimal"]) == (None, 6, 4)


def test_a_pool_without_a_page_is_refused(run):
    with pytest.raises(Refusal, match=r"cache\.device_size"):
        run(ROWS, "cache.device_size=1KiB")
