"""The general route keeps weights as they are stored, and computes as if they were float32."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.functional import embedding, linear

from pipeline.errors import Refusal
from pipeline.models.fallback.stored import StoredWeight
from pipeline.models.loading.weights import Weights
from tests.support.any_type import save_any, tiny_config
from tests.support.checkpoints import save_tiny
from tests.support.engines import open_engine
from tests.support.hardware import only
from tests.support.parity import logprob_errors, save_named

VALUES = torch.randn(3, 7, 5, generator=torch.Generator().manual_seed(0)).bfloat16()
X = torch.randn(2, 5, generator=torch.Generator().manual_seed(1))
USES = {
    "an expert's product": lambda w: linear(X, w[torch.tensor(1)], torch.ones(7)),
    "a transposed product": lambda w: X @ w[2].T,
    "a batched product": lambda w: torch.bmm(X.expand(3, 2, 5), w.transpose(1, 2)),
    "a table": lambda w: embedding(torch.tensor([[4, 0]]), w[0]),
    "gathered rows": lambda w: w[torch.tensor([2, 0])],
    "arithmetic": lambda w: (w * 1.1).exp(),
    "joined to activations": lambda w: torch.cat([w[0], X]),
    "fused and parted": lambda w: torch.cat([w, w.flip(0)], 1).chunk(2, 2)[1] + 0,
    "stacked": lambda w: torch.stack(w.unbind(1)).reshape(-1, 5).split(4)[1] + 0,
    "its bits": lambda w: w.view(torch.int32),
    "a cast": lambda w: w.to(torch.float64),
}


@pytest.mark.parametrize("is_held", [False, True])
@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_every_use_gives_what_float32_does(use, is_held, monkeypatch):
    monkeypatch.setattr("pipeline.models.fallback.stored.SLICE_WEIGHTS", 10)
    weight = StoredWeight.unread(VALUES.shape, lambda: VALUES)
    if is_held:
        weight.hold()
    torch.testing.assert_close(use(weight), use(VALUES.float()), rtol=0, atol=1e-6)


def test_a_weight_that_a_model_changes_stays_changed():
    weight = nn.Parameter(StoredWeight.of(VALUES), requires_grad=False)
    weight.data.div_(3)
    assert torch.equal(weight.widened(), VALUES.float() / 3)
    with pytest.raises(NotImplementedError, match="a part of a weight"):
        weight[0].zero_()


def test_no_matrix_is_widened_and_a_float32_tensor_is_not_rounded(tmp_path):
    path = save_named("olmoe", tmp_path)
    stored = load_file(file := path / "model.safetensors")
    mixed = {name: x if "norm" in name or "mlp.gate." in name else x.bfloat16() for name, x in stored.items()}
    save_file(mixed, file, {"format": "pt"})
    engine = open_engine(path, cache={"dtype": "float32"})
    assert logprob_errors(engine, path, tokens=3).max() < 5e-4
    model = engine.model._modules.model
    assert all(parameter.ndim < 2 for parameter in model.parameters())
    table = model.model.embed_tokens.weight
    assert (table.is_held, table.read().dtype) == (True, torch.bfloat16)
    assert model.model.layers[0].mlp.experts.gate_up_proj is None  # packed, and not kept as well


@only("mlx", "torch", "metal", "cuda")
def test_experts_on_a_backend_that_computes_in_16_bits(hardware, tmp_path):
    path = save_named("olmoe", tmp_path, dtype=torch.bfloat16, tie_word_embeddings=True)
    assert logprob_errors(hardware.engine(path, "bfloat16"), path, tokens=2).median() < 0.06


def test_an_encoder_is_not_read_for_text_alone(tmp_path, monkeypatch):
    config, names, read = tiny_config("llava"), [], Weights.read
    config.text_config = tiny_config("olmo2")
    save_any("llava", tmp_path, config)
    monkeypatch.setattr(Weights, "read", lambda self, name: names.append(self.tensors[name].name) or read(self, name))
    assert open_engine(tmp_path).model.architecture.is_fallback
    stored = load_file(tmp_path / "model.safetensors").keys()
    assert sorted(names) == sorted(name for name in stored if "language_model" in name or "lm_head" in name)
    assert len(names) < len(stored)


def test_a_weight_of_another_shape_is_named(tmp_path):
    path = save_named("starcoder2", tmp_path / "model")
    narrower = save_tiny(tmp_path / "other", "starcoder2", intermediate_size=50)
    (narrower / "config.json").replace(path / "config.json")
    with pytest.raises(Refusal, match=r"c_fc\.bias has shape \(100,\), but config\.json implies \(50,\)"):
        open_engine(path)
