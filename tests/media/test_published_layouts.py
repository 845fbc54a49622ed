"""The newer families with what their published checkpoints have and a tiny one saved by transformers lacks."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from tests.support.media import picture
from tests.support.media_rows import Clip, error_of, row_of
from tests.support.templates import template_source

CONTENT = ["Is", picture(1), "in", Clip(3, seed=1), "?"]
SETTINGS = "sampling.logprobs=3", "cache.dtype=float32"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "template"), [("qwen3_vl_moe", "qwen3_vl"), ("qwen3_5", "qwen3_5_nothink"), ("gemma4 large", "gemma4")]
)
def test_with_the_real_chat_template_and_files(run, multimodal, tmp_path, family, template):
    path = shutil.copytree(multimodal(family), tmp_path / "model")
    (path / "chat_template.jinja").write_text(template_source(template))
    weights = load_file(path / "model.safetensors")
    assert any(name.startswith("model.language_model.layers.0.") for name in weights)
    if family == "qwen3_vl_moe":  # its experts are [experts, inputs, outputs]
        shapes = {"gate_up_proj": (5, 64, 48), "down_proj": (5, 24, 64)}
        for name, tensor in weights.items():
            if ".experts." in name and tensor.shape != shapes[name.rpartition(".")[2]]:
                weights[name] = tensor.transpose(1, 2).contiguous()
        save_file(weights, path / "model.safetensors", {"format": "pt"})
    if family.startswith("qwen"):
        config = json.loads((path / "config.json").read_text())
        rope = config["text_config"].pop("rope_parameters")
        config["text_config"] |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope}
        config["vision_config"]["model_type"] = family
        (path / "config.json").write_text(json.dumps(config))
    (row,) = run([row_of(CONTENT)], f"model={path}", *SETTINGS).table.to_pylist()
    assert error_of(row, path, CONTENT) < 1e-3
