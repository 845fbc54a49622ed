"""The reader of MLX's quantised formats, against MLX's own dequantising; and what it refuses."""

import json
import shutil

import mlx.core as mx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pipeline
from pipeline.backends.bridge import to_mlx, to_torch
from pipeline.errors import Refusal
from pipeline.models.architecture import Architecture
from pipeline.models.loading.quantised.mlx import Mlx
from pipeline.models.loading.safetensors_files import SafetensorsFiles
from tests.support.checkpoints import save_tiny
from tests.support.engines import bits, generate, open_engine
from tests.support.hub import serving
from tests.support.hybrids import edit_config, edit_weights
from tests.support.mlx_conversions import save_converted, save_original

FORMATS = [
    {"mode": "affine", "bits": bits, "group_size": size} for bits in (1, 2, 3, 4, 5, 6, 8) for size in (32, 64, 128)
]
FORMATS += [{"mode": "mxfp4"}, {"mode": "mxfp8"}, {"mode": "nvfp4"}]
EXPERTS = "model.layers.0.block_sparse_moe.switch_mlp"


@settings(max_examples=60)
@given(st.sampled_from(FORMATS), st.sampled_from([(), (1,), (3,)]), st.integers(1, 4), st.integers(1, 3), st.booleans())
def test_a_matrix_or_a_stack_has_the_numbers_that_mlx_finds(tmp_path_factory, format, stack, rows, width, is_named):
    numbers = torch.randn(*stack, rows, 128 * width, generator=torch.Generator().manual_seed(rows))
    parts, file = mx.quantize(to_mlx(numbers), **format), tmp_path_factory.mktemp("format") / "model.safetensors"
    mx.save_safetensors(str(file), dict(zip(("a.weight", "a.scales", "a.biases"), parts, strict=False)))
    stated = {"bits": 4, "group_size": 64, "a": format} if is_named else format
    (stored,) = SafetensorsFiles([file], Mlx(stated, None, Architecture(1, 1, 1))).open().values()
    expected = to_torch(mx.dequantize(*parts, **format, dtype=mx.float32))
    assert (stored.name, stored.shape, stored.is_quantised) == ("a.weight", numbers.shape, True)
    torch.testing.assert_close(stored.read().float(), expected, rtol=0, atol=1e-6)
    if stack:
        torch.testing.assert_close(stored.slices()[-1].read().float(), expected[-1], rtol=0, atol=1e-6)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mlx")
    return save_converted(save_original("granitemoehybrid moe", folder / "original"), folder, q_group_size=32)[0]


@pytest.fixture
def converted(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "converted")


def answers(path):
    return bits(generate(open_engine(path), [[1, 2, 3]], 2))


def without(*ends):
    return lambda tensors: {name: tensor for name, tensor in tensors.items() if not name.endswith(ends)}


def changed(module, change, parts=("weight", "scales", "biases")):
    return lambda tensors: tensors | {f"{module}.{part}": change(tensors[f"{module}.{part}"]) for part in parts}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (changed("lm_head", lambda _: torch.ones(3, 2), ["scales"]), "lm_head is not a 263 by 64 matrix"),
        (changed("lm_head", lambda codes: codes.view(torch.int32), ["weight"]), "weight is torch.int32"),
        (
            changed("lm_head", lambda offsets: offsets[:, :1], ["biases"]),
            r"biases is torch.float32 of shape \(263, 1\)",
        ),
        (changed(f"{EXPERTS}.up_proj", lambda scales: scales[1:], ["scales"]), "up_proj is not a matrix in any"),
        (changed(f"{EXPERTS}.down_proj", lambda part: part[1:]), r"down_proj.weight has shape \(4, 64, 32\)"),
        (changed(f"{EXPERTS}.up_proj", lambda codes: codes.repeat(1, 1, 2), ["weight"]), "differ in format"),
        (lambda tensors: tensors | {"lm_head.weight_scale_2": torch.ones(())}, "weight_scale_2 is not a part"),
        (without("lm_head.biases"), "no weight lm_head.biases"),
        (without("lm_head.scales"), "no weight lm_head.scales"),
        (without("up_proj.weight", "up_proj.scales", "up_proj.biases"), r"lacks \S+switch_mlp.up_proj.weight"),
    ],
)
def test_inconsistent_tensors_are_refused_by_name(converted, damage, message):
    edit_weights(converted, damage)
    with pytest.raises(Refusal, match=message):
        open_engine(converted)


@pytest.mark.parametrize(
    ("stated", "message"),
    [(None, r"config\.json does not say"), ({"lm_head": {"mode": "nf4"}}, "mode nf4"), (4, "must hold MLX's bits")],
)
def test_settings_that_cannot_be_followed_are_refused(converted, stated, message):
    edit_config(converted, ["quantization_config"], quantization=stated)
    with pytest.raises(Refusal, match=message):
        open_engine(converted)


def test_shapes_tell_the_format_where_the_settings_are_wrong(tmp_path):
    """Codes of 8 bits in groups of 32 have the shapes of twice as many of 4 bits in groups of 64."""
    converted, _ = save_converted(save_original("llama", tmp_path / "original"), tmp_path, q_bits=8, q_group_size=32)
    expected = answers(converted)
    edit_config(converted, quantization={"bits": 4, "group_size": 64})
    assert answers(converted) == expected


@pytest.mark.parametrize("shard_size", ["1GB", "400KB"])
def test_an_index_that_was_copied_from_the_original_is_passed_over(tiny, tmp_path, monkeypatch, shard_size):
    folder, expected = save_tiny(tmp_path / "model", shard_size=shard_size), answers(tiny)
    stale = {"weight_map": {"lm_head.weight": "model-00007-of-00007.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(stale))
    assert answers(folder) == expected
    with serving(folder, tmp_path / "hub", monkeypatch):
        assert answers("owner/name") == expected
    min(folder.glob("*.safetensors")).unlink()
    with pytest.raises(Refusal, match="has no model-00007-of-00007"):
        open_engine(folder)


@pytest.mark.parametrize("settings", [{}, {"q_bits": 8}])
def test_some_tensors_are_not_laid_over_a_conversion(tmp_path, settings):
    """A norm that was given would be shifted with the others."""
    converted, _ = save_converted(save_original("qwen3_next", tmp_path / "original"), tmp_path, **settings)
    engine = pipeline.open_engine([f"model={converted}", "hardware=cpu"])
    with engine, pytest.raises(Refusal, match="give all of its tensors"):
        engine.replace_weights({"model.norm.weight": torch.ones(64)})


def test_a_quantised_checkpoint_takes_new_float_tensors_and_keeps_its_codes(tmp_path):
    converted, _ = save_converted(save_original("llama", tmp_path / "original"), tmp_path, q_bits=8)

    def logprobs(name):
        overrides = [f"output.path={tmp_path / name}", "sampling.max_tokens=1", "sampling.logprobs=0"]
        return engine.run([{"prompt": "Hi"}], overrides).table["logprobs"][0][0].as_py()

    with pipeline.open_engine([f"model={converted}", "hardware=cpu"]) as engine:
        before = logprobs("before")
        with pytest.raises(Refusal, match=r"embed_tokens\.weight is quantised"):
            engine.replace_weights({"model.embed_tokens.weight": torch.ones(1)})
        engine.replace_weights({"model.norm.weight": torch.zeros(64)})
        assert logprobs("after") < before
        edit_config(older := shutil.copytree(converted, tmp_path / "older"), quantization={"bits": 8, "group_size": 64})
        engine.replace_weights(older)
        assert logprobs("restored") == before
