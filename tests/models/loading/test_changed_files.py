"""A checkpoint's files change under a job. Its answers stay the same, or it stops."""

import json
import os
import shutil

import pytest
from safetensors.torch import load_file, save

import pipeline
from pipeline.core.options import ModelOptions
from pipeline.engine.engine import Engine
from pipeline.errors import Refusal
from pipeline.models.layers.loader import LayerLoader
from pipeline.models.loading.checkpoint import Checkpoint
from tests.support.checkpoints import save_tiny
from tests.support.hardware import only

ROWS = [{"text": f"row {number}, which is long enough to fill a page"} for number in range(3)]
CHANGED = r"have changed.*model\.safetensors"


def other_weights(file):
    tensors = {name: -tensor for name, tensor in load_file(file).items()}
    return save(tensors, {"format": "pt"})


def rewrite(file):
    """As `cp -p` does: the inode, the size and the modification time all stay."""
    before = file.stat()
    file.write_bytes(other_weights(file))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def replace(file):
    draft = file.with_suffix(".new")
    draft.write_bytes(other_weights(file))
    draft.replace(file)


def truncate(file):
    os.truncate(file, 100)


def before_first_call(monkeypatch, owner, name, action):
    original = getattr(owner, name)

    def once(*arguments):
        monkeypatch.setattr(owner, name, original)
        action()
        return original(*arguments)

    monkeypatch.setattr(owner, name, once)


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


@only("cpu", "mlx", "torch")
@pytest.mark.parametrize("change", [rewrite, truncate])
def test_a_loaded_model_and_its_stored_cache_ignore_the_file(run, copy, tmp_path, monkeypatch, hardware, change):
    expected = run(ROWS, *hardware.overrides()).table["generated_tokens"]
    options = *hardware.overrides(), f"cache.storage={tmp_path}/store"
    before_first_call(monkeypatch, Engine, "step", lambda: change(copy / "model.safetensors"))
    assert run(ROWS, *options, f"model={copy}").table["generated_tokens"] == expected
    from_store = run(ROWS, *options)
    assert from_store.metrics["cached_tokens_storage"] > 0
    assert from_store.table["generated_tokens"] == expected


def test_the_general_route_ignores_the_file(run, tmp_path, monkeypatch):
    folder = save_tiny(tmp_path / "model", "gpt2", head_dim=None)
    expected = run(ROWS, f"model={folder}").table["generated_tokens"]
    before_first_call(monkeypatch, Engine, "step", lambda: rewrite(folder / "model.safetensors"))
    assert run(ROWS, f"model={folder}").table["generated_tokens"] == expected


def test_a_draft_model_ignores_the_file(run, copy, monkeypatch):
    options = "speculation=draft", f"speculation.model={copy}", "sampling.max_tokens=12"
    expected = run(ROWS, *options).metrics["draft_tokens_accepted"]
    before_first_call(monkeypatch, Engine, "step", lambda: rewrite(copy / "model.safetensors"))
    assert run(ROWS, *options).metrics["draft_tokens_accepted"] == expected > 0


def test_an_encoder_ignores_the_file(run, multimodal, tmp_path, monkeypatch):
    folder = shutil.copytree(multimodal("smolvlm"), tmp_path / "model")
    options = f"model={folder}", "dataset=demo_pictures", "dataset.limit=1", "sampling.logprobs=1"
    expected = run(None, *options).table["logprobs"]
    before_first_call(monkeypatch, Engine, "step", lambda: rewrite(folder / "model.safetensors"))
    assert run(None, *options).table["logprobs"] == expected


@pytest.mark.parametrize("change", [rewrite, replace, truncate, os.remove])
def test_a_change_during_loading_stops_the_job(run, copy, monkeypatch, change):
    before_first_call(monkeypatch, LayerLoader, "matrix", lambda: change(copy / "model.safetensors"))
    with pytest.raises(Refusal, match=CHANGED):
        run(ROWS, f"model={copy}")


def test_a_change_before_hashing_stops_the_job(copy):
    checkpoint = Checkpoint(ModelOptions(str(copy)))
    rewrite(checkpoint.weights.files[0])
    with pytest.raises(Refusal, match=CHANGED):
        _ = checkpoint.fingerprint


def test_the_hash_and_the_end_tokens_are_of_the_config_that_was_loaded(copy, tiny):
    checkpoint, original = Checkpoint(ModelOptions(str(copy))), Checkpoint(ModelOptions(str(tiny)))
    config = json.loads((copy / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(config | {"eos_token_id": 7}))
    assert (checkpoint.fingerprint, checkpoint.end_tokens) == (original.fingerprint, original.end_tokens)


def test_an_open_engine_does_not_load_an_encoder_from_other_weights(multimodal, tmp_path):
    folder = shutil.copytree(multimodal("smolvlm"), tmp_path / "model")
    with pipeline.open_engine([f"model={folder}", "hardware=cpu", "sampling.max_tokens=1"]) as engine:
        engine.run(ROWS, [f"output.path={tmp_path}/text"])
        replace(folder / "model.safetensors")
        with pytest.raises(Refusal, match=CHANGED):
            engine.run(None, ["dataset=demo_pictures", f"output.path={tmp_path}/pictures"])


def test_an_open_engine_does_not_take_weights_that_change_while_it_copies_them(tiny, copy, monkeypatch):
    with pipeline.open_engine([f"model={tiny}", "hardware=cpu"]) as engine:
        before_first_call(monkeypatch, shutil, "copy", lambda: rewrite(copy / "model.safetensors"))
        with pytest.raises(Refusal, match=CHANGED):
            engine.replace_weights(copy)
