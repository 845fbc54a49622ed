"""What mlx-lm makes of each family, on each backend, against transformers on the same numbers."""

import re
import shutil
from functools import cache

import pytest

from pipeline.errors import Refusal
from tests.support.hardware import only, slow_on
from tests.support.hybrids import edit_weights
from tests.support.media import picture
from tests.support.media_rows import error_of, noise, row_of
from tests.support.mlx_conversions import MULTIMODAL, TEXT, error_against, save_converted, save_original

BOUND = 1e-3
QUICK = ["deepseek_v3", "gpt_oss", "granitemoehybrid moe", "qwen3_5_moe"]  # between them, most of what MLX changes
EVERY = [*TEXT, *MULTIMODAL]
# Those whose names or shapes MLX changes, other than by a prefix.
REARRANGED = [*QUICK, "gemma4_text experts", "granitemoehybrid", "lfm2_moe", "llama4", "mixtral", "qwen3_next"]


def by_module(path, module):
    """A format of its own for each kind of module, and none for some."""
    formats = {"gate_proj": (2, 32), "up_proj": (5, 64), "down_proj": (6, 32), "q_proj": (3, 64), "v_proj": (8, 32)}
    if found := formats.get(path.rpartition(".")[2]):
        return {"bits": found[0], "group_size": found[1]}
    return not path.endswith(("k_proj", "lm_head"))


def mxfp4_experts(path, module):
    return True if ".experts." in path else {"bits": 8, "group_size": 64, "mode": "affine"}


def scaled_experts(path, module):
    return {"bits": 4, "group_size": 16, "mode": "nvfp4", "global_scale": True} if "switch_mlp" in path else True


RECIPES = {
    "4 bits": {"q_group_size": 32},
    "unquantised": {},
    "by module": {"q_group_size": 32, "quant_predicate": by_module},
    "mixed_3_6": {"q_group_size": 32, "quant_predicate": "mixed_3_6"},
    "mxfp4 experts": {"q_mode": "mxfp4", "quant_predicate": mxfp4_experts},
    "mxfp8": {"q_mode": "mxfp8"},
    "nvfp4": {"q_mode": "nvfp4"},
    "scaled nvfp4": {"q_mode": "nvfp4", "quant_predicate": scaled_experts},
}


@pytest.fixture(scope="module")
def error(tmp_path_factory):
    original = cache(lambda name: save_original(name, tmp_path_factory.mktemp("original")))
    saved = cache(
        lambda name, recipe: save_converted(original(name), tmp_path_factory.mktemp("mlx"), **RECIPES[recipe])
    )

    def largest(hardware, name, recipe="4 bits"):
        converted, reference = saved(name, recipe)
        return error_against(reference, hardware.engine(converted))

    return largest


@only("cpu")
@pytest.mark.parametrize("name", [pytest.param(one, marks=[] if one in QUICK else pytest.mark.slow) for one in EVERY])
def test_every_family(error, hardware, name):
    assert error(hardware, name) < BOUND


@slow_on("mlx", "torch", "metal", "cuda")
@pytest.mark.parametrize("name", EVERY)
def test_families_on_devices(error, hardware, name):
    assert error(hardware, name) < BOUND


@slow_on("cpu")
@pytest.mark.parametrize("name", REARRANGED)
def test_unquantised_conversions(error, hardware, name):
    assert error(hardware, name, "unquantised") < BOUND


@slow_on("cpu", "mlx", "torch", "metal", "cuda")
@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        ("qwen3_next", "by module"),
        ("deepseek_v2", "mixed_3_6"),
        ("gpt_oss", "mxfp4 experts"),
        ("deepseek_v3", "mxfp8"),
        ("llama4", "nvfp4"),
        ("qwen3_moe", "scaled nvfp4"),
    ],
)
def test_recipes(error, hardware, name, recipe):
    assert error(hardware, name, recipe) < BOUND


def as_mlx_vlm_saves(tensors):
    """Its names and axes for an encoder. It is not installed, as it brings a web server and OpenCV with it."""
    renames = {r"^model\.text_model\.": "language_model.", r"^(model\.)?visual\.": "vision_tower."}
    renames |= {r"^model\.(language_model\.|(?=layers|norm|embed_tokens))": "language_model.model.", r"^model\.": ""}
    renames |= {r"^lm_head\.": "language_model.lm_head.", r"^embed_vision\.(?=patch|pos)": "vision_embedder."}
    saved = {}
    for name, tensor in tensors.items():
        for pattern, replacement in renames.items():
            name = re.sub(pattern, replacement, name)
        saved[name] = tensor.movedim(1, -1) if tensor.dim() > 3 or "depthwise_conv1d.weight" in name else tensor
    return saved


@pytest.mark.slow
@pytest.mark.parametrize("name", ["idefics3", "gemma3", "gemma4", "gemma4_unified", "qwen2_5_vl", "qwen3_vl"])
def test_the_encoders_of_mlx_vlm(run, multimodal, tmp_path, name):
    converted = shutil.copytree(multimodal(name), tmp_path / "converted")
    edit_weights(converted, as_mlx_vlm_saves)
    content = [picture(1), "What is it?", *([noise(0.315, 2)] if name == "gemma4" else [])]
    (row,) = run(
        [row_of(content)], f"model={converted}", "cache.dtype=float32", "sampling.logprobs=3"
    ).table.to_pylist()
    assert error_of(row, multimodal(name), content) < BOUND


@pytest.mark.slow
def test_mlx_lm_leaves_the_encoder_out(run, multimodal, tmp_path):
    converted, _ = save_converted(multimodal("gemma3"), tmp_path, q_bits=8)
    assert run([{"text": "a"}], f"model={converted}").metrics["generated_tokens"]
    with pytest.raises(Refusal, match="has no vision encoder"):
        run([{"text": "a", "image": picture(1)}], f"model={converted}")
