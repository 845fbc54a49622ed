"""A GGUF file wherever a job can have a checkpoint."""

import pickle
import shutil

import gguf
import numpy as np
import pytest
import torch

import pipeline
from pipeline.core.options import ModelOptions
from pipeline.errors import Refusal
from pipeline.models.loading.checkpoint import Checkpoint
from tests.support.checkpoints import save_tiny
from tests.support.gguf_files import save_gguf

ROWS = [{"text": "one <|im_end|> two"}, {"text": "three"}]
SHORT = ["hardware=cpu", "sampling.max_tokens=4", "sampling.logprobs=0"]


def logprobs(result):
    return result.table["logprobs"].to_pylist()


@pytest.mark.parametrize("overrides", [[], ["sampling.regex=[a-c]{3}"], ["model.precision=int8"]])
def test_a_file_of_floats_gives_the_answers_of_its_original(run, original, save, overrides):
    ours, theirs = (run(ROWS, f"model={model}", *SHORT, *overrides) for model in (save(kind="F32"), original))
    assert logprobs(ours) == logprobs(theirs)


def test_it_drafts_for_a_folder(run, original, save):
    plain, drafted = (
        run(ROWS, f"model={original}", *SHORT, *overrides)
        for overrides in ([], ["speculation=draft", f"speculation.model={save()}"])
    )
    assert logprobs(drafted) == logprobs(plain)
    assert drafted.metrics["draft_tokens_accepted"] > 0


def test_a_job_knows_the_file_by_its_content(run, save, tmp_path):
    path, output = save(), f"output.path={tmp_path}/out"
    first = run(ROWS, f"model={path}", output)
    again = run(ROWS, f"model={shutil.copy(path, tmp_path / 'copy.gguf')}", output)
    assert again.metrics["run_seconds"] == first.metrics["run_seconds"]  # it was found complete
    content = bytearray(path.read_bytes())
    content[-40] ^= 1
    path.write_bytes(content)
    with pytest.raises(Refusal, match="differs in: model content"):
        run(ROWS, f"model={path}", output)


def test_a_file_that_changes_after_its_header_was_read(save):
    checkpoint = Checkpoint(ModelOptions(str(save())))
    save(kind="Q4_0")
    with pytest.raises(Refusal, match="have changed"):
        _ = checkpoint.weights


def test_weights_reach_another_rank_without_the_vocabulary(save):
    weights = Checkpoint(ModelOptions(str(save()))).weights
    assert b"im_end" not in (pickled := pickle.dumps(weights))
    name = "model.layers.1.self_attn.q_proj.weight"
    assert torch.equal(pickle.loads(pickled).read(name), weights.read(name))


def test_an_open_engine_takes_the_weights_of_another_file(run, original, save, tmp_path):
    first, second = save(), save("other.gguf", "Q4_0")
    with pipeline.open_engine([f"model={first}", *SHORT]) as engine:
        for source in (original, {"model.norm.weight": torch.ones(96)}):
            with pytest.raises(Refusal, match=r"another GGUF file|another format"):
                engine.replace_weights(source)
        engine.replace_weights(second)
        replaced = engine.run(ROWS, [f"output.path={tmp_path}/replaced"])
    assert logprobs(replaced) == logprobs(run(ROWS, f"model={second}", *SHORT))


def test_a_type_without_blocks_loads_with_a_note(run, tmp_path, caplog):
    folder = save_tiny(tmp_path / "wide", hidden_size=256, num_attention_heads=4, num_hidden_layers=1)
    path = save_gguf(folder, tmp_path / "ternary.gguf", "TQ2_0")
    assert any(tensor.tensor_type.name == "TQ2_0" for tensor in gguf.GGUFReader(path).tensors)
    assert np.isfinite(logprobs(run(ROWS, f"model={path}", *SHORT))[0]).all()
    assert "of tensors in TQ2_0, which are read as floats" in caplog.text
