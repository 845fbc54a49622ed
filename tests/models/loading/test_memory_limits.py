"""A model is loaded if it fits the process's limits, and refused with the sizes if it does not."""

import resource
import sys
from contextlib import contextmanager

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from pipeline.core import machine
from pipeline.core.options import ModelOptions
from pipeline.errors import Refusal
from pipeline.models.decoder import Decoder
from pipeline.models.loading.checkpoint import Checkpoint
from tests.support.checkpoints import save_tiny
from tests.support.draft_heads import save_eagle, save_eagle_target
from tests.support.hardware import only
from tests.support.hybrids import edit_weights
from tests.support.parity import save_named

MIB = 2**20
ROWS = [{"text": "a"}]
SIZES = r"needs about [\d.]+ MiB .* container's limit of [\d.]+ MiB"
CGROUP_FILES = {
    "0::/": ("memory.max", "memory.current"),
    "4:memory:/": ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes"),
}
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """23.9 MiB in bfloat16."""
    sizes = {"hidden_size": 256, "intermediate_size": 5120, "head_dim": 64}
    return save_tiny(tmp_path_factory.mktemp("model"), dtype=torch.bfloat16, num_attention_heads=4, **sizes)


@pytest.fixture
def container(tmp_path, monkeypatch):
    def limit(size, membership="0::/"):
        (tmp_path / "memory").mkdir(exist_ok=True)
        for name, content in zip(("membership", *CGROUP_FILES[membership]), (membership, size, 0), strict=True):
            (tmp_path / name).write_text(str(content))
        monkeypatch.setattr(machine, "CGROUPS", tmp_path)
        monkeypatch.setattr(machine, "MEMBERSHIP", tmp_path / "membership")

    return limit


@contextmanager
def address_space(room):
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + room, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


@pytest.mark.parametrize("membership", CGROUP_FILES)
def test_a_model_past_the_containers_limit_is_refused_before_loading(run, model, container, membership, monkeypatch):
    container(20 * MIB, membership)
    monkeypatch.setattr(Decoder, "_load_vocabulary", lambda *_: pytest.fail("it began to load"))
    with pytest.raises(Refusal, match=rf"{SIZES}.*model\.precision=int8"):
        run(ROWS, f"model={model}")


@pytest.mark.parametrize(("precision", "mebibytes"), [("full", 25), ("int16", 25), ("int8", 14), ("int4", 8)])
def test_each_precision_has_its_own_size(run, model, container, precision, mebibytes):
    options = f"model={model}", f"model.precision={precision}"
    container((mebibytes - 2) * MIB)
    with pytest.raises(Refusal, match=SIZES):
        run(ROWS, *options)
    container(mebibytes * MIB)
    assert run(ROWS, *options).metrics["rows"] == 1


@only("torch")
def test_torch_is_offered_a_lower_precision_and_fits_in_it(run, model, container, hardware):
    container(15 * MIB)
    with pytest.raises(Refusal, match=r"With model\.precision=int8 it needs about 1[23]\.\d MiB"):
        run(ROWS, f"model={model}", *hardware.overrides("float32"))
    assert run(ROWS, f"model={model}", "model.precision=int8", *hardware.overrides("float32")).metrics["rows"] == 1


@only("mlx", "torch")
def test_weights_that_are_widened_count_at_that_width(run, model, container, hardware):
    container(40 * MIB)
    with pytest.raises(Refusal, match=SIZES):
        run(ROWS, f"model={model}", *hardware.overrides("float32"))


def test_the_general_route_needs_the_checkpoints_size_at_any_precision(run, container, tmp_path):
    folder = save_tiny(tmp_path / "gpt2", "gpt2", torch.bfloat16, head_dim=None, hidden_size=384)  # 11.1 MiB
    container(10 * MIB)
    with pytest.raises(Refusal, match=SIZES):
        run(ROWS, f"model={folder}", "model.precision=int4")
    container(12 * MIB)
    assert run(ROWS, f"model={folder}").metrics["rows"] == 1


def test_a_table_for_each_layer_is_not_rounded(run, container, tmp_path):
    sizes = {"vocab_size_per_layer_input": 2**15, "hidden_size_per_layer_input": 32}  # 10 MiB
    folder = save_named("gemma4_text small", tmp_path / "model", dtype=torch.bfloat16, **sizes)
    container(9 * MIB)
    with pytest.raises(Refusal, match=SIZES):
        run(ROWS, f"model={folder}", "model.precision=int4")


@pytest.mark.parametrize(
    ("model_type", "unused"),
    [("llama", "model.layers.3.eh_proj.weight"), ("olmo2", "mtp.fc.weight"), ("olmo2", "vision_tower.fc.weight")],
)
def test_weights_that_are_not_loaded_do_not_count(run, container, tmp_path, model_type, unused):
    file = save_tiny(tmp_path / "model", model_type) / "model.safetensors"
    save_file(load_file(file) | {unused: torch.zeros(2048, 2048)}, file, {"format": "pt"})
    container(8 * MIB)
    assert run(ROWS, f"model={file.parent}").metrics["rows"] == 1


def test_a_draft_head_counts(run, container, tmp_path):
    model = save_eagle_target("qwen3", tmp_path / "model")
    head = save_eagle("original", tmp_path / "head")
    edit_weights(head, lambda tensors: tensors | {"fc.weight": torch.zeros(2048, 2048, dtype=torch.bfloat16)})
    container(8 * MIB)
    with pytest.raises(Refusal, match=r"needs about .* for its weights"):
        run(ROWS, f"model={model}", "speculation=eagle", f"speculation.model={head}")


def test_a_draft_model_counts(run, model, container):
    container(20 * MIB)
    with pytest.raises(Refusal, match=SIZES):
        run(ROWS, "speculation=draft", f"speculation.model={model}")


@on_linux
def test_a_limit_on_address_space_bounds_free_memory():
    with address_space(200 * MIB):
        assert 100 * MIB < machine.free_memory() < 300 * MIB


@on_linux
def test_a_file_larger_than_the_address_space_is_refused(model):
    checkpoint = Checkpoint(ModelOptions(str(model)))
    with pytest.raises(Refusal, match=r"takes 23.9 MiB.*ulimit -v leaves"), address_space(10 * MIB):
        _ = checkpoint.weights


@on_linux
def test_tensors_take_no_more_address_space_than_their_bytes(model):
    weights = Checkpoint(ModelOptions(str(model))).weights
    with address_space(40 * MIB):
        tensors = [weights.get(name, *shape) for name, shape in weights.shapes.items()]
    assert sum(tensor.nbytes for tensor in tensors) > 23 * MIB
