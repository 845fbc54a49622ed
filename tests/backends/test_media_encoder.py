"""The CPU's stand-ins for the modules of a media encoder."""

import copy

import prefold_native as native
import pytest
import torch
from torch import nn
from transformers import SiglipVisionConfig, WhisperConfig
from transformers.activations import ACT2FN
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VLRMSNorm
from transformers.models.siglip.modeling_siglip import SiglipEncoderLayer
from transformers.models.whisper.modeling_whisper import WhisperEncoderLayer

from pipeline.backends.cpu.media_encoder.modules import Convolution, InBands, LayerNorm, Patches
from pipeline.backends.cpu.weights import CpuWeightLoader
from pipeline.models.families.towers import siglip_layers, whisper_layers

pytestmark = pytest.mark.usefixtures("one_torch_thread")


@pytest.fixture
def one_torch_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with torch.inference_mode():
        yield
    torch.set_num_threads(before)


def randomised(module):
    for weight in module.parameters():
        weight.normal_(std=weight[0].numel() ** -0.5)
    return module.eval().requires_grad_(False)


def swapped(module, layers_of=lambda _: {}, precision="full", cache_dtype="float16", threads=3, short_sums=True):
    modules = nn.ModuleList([copy.deepcopy(module)])
    loader = CpuWeightLoader(native.Device(threads), precision, short_sums, cache_dtype, threads)
    loader.place(modules, layers_of(modules))
    return modules[0]


def error(found, expected):
    assert found.shape == expected.shape
    return float((found - expected).norm() / expected.norm())


def siglip(width):
    sizes = {"hidden_size": width, "intermediate_size": 1001, "num_attention_heads": 2}
    return randomised(SiglipEncoderLayer(SiglipVisionConfig(**sizes, attn_implementation="sdpa"))), siglip_layers


def whisper(width):
    sizes = {"d_model": width, "encoder_ffn_dim": 1001, "encoder_attention_heads": 2}
    return randomised(WhisperEncoderLayer(WhisperConfig(**sizes, attn_implementation="sdpa"))), whisper_layers


@pytest.mark.parametrize("name", ["gelu", "gelu_pytorch_tanh", "gelu_new", "silu", "quick_gelu", "layer", "rms"])
@pytest.mark.parametrize("shape", [(1, 777, 1001), (5001, 3, 37), (1, 5)])
def test_bands_keep_torchs_bits(name, shape):
    norms = {"layer": nn.LayerNorm, "rms": Qwen2_5_VLRMSNorm}
    module, x = randomised(norms[name](shape[-1]) if name in norms else ACT2FN[name]), 3 * torch.randn(shape)
    banded, before = swapped(module), x.clone()
    assert isinstance(banded, InBands)
    assert torch.equal(banded(x), module(x))
    assert torch.equal(x, before)


@pytest.mark.parametrize(
    ("precision", "short_sums"), [("full", True), ("int16", True), ("int8", False), ("int8", True)]
)
@pytest.mark.parametrize("width", [32, 40])
@pytest.mark.parametrize("make", [siglip, whisper])
def test_a_whole_layer_has_the_bits_of_its_parts(make, width, precision, short_sums):
    (layer, layers_of), x = make(width), torch.randn(2, width, 150).mT
    mask = (torch.arange(150) < torch.tensor([[150], [70]]))[:, None, None]
    whole = swapped(layer, layers_of, precision, short_sums=short_sums)(x.clone(), mask)
    parts = swapped(layer, precision=precision, threads=1, short_sums=short_sums)
    assert torch.equal(whole, parts(x, mask))
    assert error(whole, layer(x, mask)) < (1e-5 if precision == "full" else 0.05)


@pytest.mark.parametrize("make", [siglip, whisper])
def test_a_layer_in_integers_is_close_and_the_same_on_any_threads(make):
    (layer, layers_of), x = make(40), torch.randn(1, 150, 40)
    one, three = (swapped(layer, layers_of, "int8", "k16v8", threads)(x.clone(), None) for threads in (1, 3))
    assert torch.equal(one, three)
    assert not torch.equal(one, swapped(layer, layers_of, "int8")(x.clone(), None))
    assert error(one - x, layer(x, None) - x) < 0.05


def test_a_whole_layer_refuses_a_mask_with_holes():
    layer, layers_of = siglip(32)
    with pytest.raises(ValueError, match="mask"):
        swapped(layer, layers_of)(torch.randn(1, 4, 32), torch.eye(4, dtype=torch.bool)[None, None])


@pytest.mark.parametrize(
    ("make", "shape", "kind"),
    [
        (lambda: nn.LayerNorm(37), (2, 9, 37), LayerNorm),
        (lambda: nn.LayerNorm(37, bias=False), (2, 9, 37), InBands),
        (lambda: nn.Conv2d(3, 20, (4, 2), (4, 2)), (2, 3, 18, 11), Patches),
        (lambda: nn.Conv3d(3, 20, (2, 4, 4), (2, 4, 4), bias=False), (7, 3, 2, 4, 4), Patches),
        (lambda: nn.Conv1d(5, 20, 3, padding=1), (1, 5, 31), Convolution),
        (lambda: nn.Conv1d(5, 20, 4, 3, bias=False), (2, 5, 31), Convolution),
        (lambda: nn.Conv1d(5, 20, 3, dilation=2), (1, 5, 31), nn.Conv1d),
        (lambda: nn.Conv1d(5, 20, 3, padding=1, padding_mode="reflect"), (1, 5, 31), nn.Conv1d),
        (lambda: nn.Conv2d(3, 20, 4, 2), (1, 3, 16, 16), nn.Conv2d),
        (lambda: nn.Conv2d(3, 20, 4, 4, padding=1), (1, 3, 16, 16), nn.Conv2d),
    ],
)
def test_the_kernels_of_a_model_in_integers_round_no_norm_or_patch(make, shape, kind):
    module, x = randomised(make()), torch.randn(shape)
    stand_in = swapped(module, precision="int8", cache_dtype="k16v8")
    assert type(stand_in) is kind
    assert stand_in.weight.dtype == torch.float32
    assert error(stand_in(x), module(x)) < 1e-5
    assert type(swapped(module, precision="int8")) in (InBands, type(module))


def test_a_later_convolution_is_rounded_like_any_product():
    module, x = randomised(nn.Conv1d(40, 40, 3, 2, 1)), torch.randn(1, 40, 50)
    assert 1e-4 < error(swapped(module, precision="int8", cache_dtype="k16v8")(x), module(x)) < 0.03
