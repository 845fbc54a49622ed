"""Every type of tensor against the gguf package's own dequantiser, on random bytes."""

import gguf
import numpy as np
import pytest
import torch

from pipeline.errors import Refusal
from pipeline.models.loading.gguf import tensors
from pipeline.models.loading.gguf.block_types import BLOCK_TYPES
from pipeline.models.loading.gguf.files import GgufFiles
from tests.support.quantised import random_blocks

TYPES = gguf.GGMLQuantizationType
KEPT = ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS"]
KEPT += ["MXFP4", "NVFP4"]
WIDENED = ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "TQ1_0", "TQ2_0"]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # random bytes make some scales infinite


def random_bytes(kind, *shape, seed=0):
    content = np.random.default_rng(seed).integers(256, size=gguf.quant_shape_to_byte_shape(shape, kind), dtype="u1")
    # As a scale of FP4, 255 is NaN. No quantiser writes it, and ggml takes it for a number.
    return content % 255 if kind.name.endswith("FP4") else content


def stored(path, kind, content, name="blk.0.ffn_up.weight"):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tensor("before", np.ones(3, np.float32))
    writer.add_tensor(name, content, raw_dtype=kind)
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    return {name: tensor for name, tensor in GgufFiles([path]).open().items() if name != "before"}


@pytest.mark.parametrize("name", ["F32", "F16", "BF16", *KEPT, *WIDENED])
@pytest.mark.parametrize(("rows", "columns"), [(1, 256), (37, 768)])
def test_every_number_is_the_packages(tmp_path, monkeypatch, name, rows, columns):
    monkeypatch.setattr(tensors, "SLICE_WEIGHTS", 8000)
    content = random_bytes(TYPES[name], rows, columns, seed=rows)
    (tensor,) = stored(tmp_path / "a.gguf", TYPES[name], content).values()
    weight = tensor.read()
    np.testing.assert_array_equal(weight.float().numpy(), gguf.dequantize(content, TYPES[name]))
    assert (tensor.shape, tensor.nbytes, tensor.is_quantised) == ((rows, columns), weight.nbytes, name in KEPT)


@pytest.mark.parametrize("name", KEPT)
def test_blocks_have_a_layout_that_the_backends_are_tested_on_and_stay_small(tmp_path, name):
    content = random_bytes(TYPES[name], 2, 512)
    (tensor,) = stored(tmp_path / "a.gguf", TYPES[name], content).values()
    assert tensor.read().layout == random_blocks("NVFP4 of MLX" if name == "NVFP4" else name, 2, 512).layout
    assert content.nbytes <= tensor.nbytes <= 1.2 * content.nbytes
    assert BLOCK_TYPES[TYPES[name]].record.itemsize == gguf.GGML_QUANT_SIZES[TYPES[name]][1]


@pytest.mark.parametrize("name", ["F16", "Q5_0", "Q6_K", "IQ2_S"])
def test_experts_come_apart(tmp_path, name):
    content = random_bytes(TYPES[name], 3, 5, 256)
    experts = stored(tmp_path / "a.gguf", TYPES[name], content, "blk.0.ffn_up_exps.weight")
    assert list(experts) == [f"blk.0.ffn_up_exps.weight.{index}" for index in range(3)]
    found = torch.stack([expert.read().float() for expert in experts.values()])
    np.testing.assert_array_equal(found.numpy(), gguf.dequantize(content, TYPES[name]))


@pytest.mark.parametrize(("name", "shape"), [("Q8_0", (64,)), ("Q8_0", (2, 1, 3, 32)), ("F32", (4, 1, 3))])
def test_what_is_not_a_matrix_stays_whole(tmp_path, name, shape):
    content = random_bytes(TYPES[name], *shape)
    (tensor,) = stored(tmp_path / "a.gguf", TYPES[name], content).values()
    np.testing.assert_array_equal(tensor.read().numpy(), gguf.dequantize(content, TYPES[name]))


def test_a_type_that_nothing_dequantises_is_refused(tmp_path):
    with pytest.raises(Refusal, match=r"blk\.0\.ffn_up\.weight.*Q8_K"):
        stored(tmp_path / "a.gguf", TYPES.Q8_K, random_bytes(TYPES.Q8_K, 1, 256))


def test_a_file_that_is_cut_after_it_was_opened(tmp_path):
    (tensor,) = stored(path := tmp_path / "a.gguf", TYPES.Q8_0, random_bytes(TYPES.Q8_0, 8, 64)).values()
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(Refusal, match=r"blk\.0\.ffn_up\.weight.*ends within it"):
        tensor.read()
