"""Every family, from the files that llama.cpp's own converter and quantiser write."""

import zlib
from contextlib import suppress

import numpy as np
import pytest
import torch
import transformers

from pipeline.core.options import ModelOptions
from pipeline.errors import Refusal
from pipeline.models.draft_heads.mtp import StoredMtp
from pipeline.models.families.gguf import ARCHITECTURES, config_of, weights_of
from pipeline.models.loading.checkpoint import Checkpoint
from pipeline.models.loading.gguf.files import GgufFiles
from tests.support.engines import generate
from tests.support.gguf_converter import convert
from tests.support.gguf_families import FAMILIES, save_family
from tests.support.gguf_files import gguf_contents, read_gguf, unread, write_gguf
from tests.support.hardware import Hardware
from tests.support.hybrids import FULL, LINEAR, edit_weights
from tests.support.multimodal import save_multimodal
from tests.support.parity import PROMPTS, logprob_errors
from tests.support.tools import run, tool

pytestmark = pytest.mark.slow
BOUND = 1e-3
FUSED = ["llama biases", "qwen3_5_moe_text", "gemma4_text small"]
WIDE = {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 256, "num_attention_heads": 8}
WIDE_FAMILIES = {
    "llama": WIDE,
    "deepseek_v3": WIDE | {"num_key_value_heads": 8, "kv_lora_rank": 256, "n_routed_experts": 8},
    "qwen3_5_moe_text": WIDE | {"linear_num_value_heads": 4, "linear_value_head_dim": 128},
}
VISION = ["qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"]
MIXED_TYPES = ["Q8_0", "Q4_0", "Q5_1", "MXFP4"]


def with_experts_as_published(tensors):
    return {name: tensor.mT if ".experts." in name else tensor for name, tensor in tensors.items()}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Checkpoints by name, each with its `model.gguf`."""
    root = tmp_path_factory.mktemp("converted")
    saved = {name: save_family(name, root / name) for name in FAMILIES}
    saved |= {f"{name} fused": save_family(name, root / f"{name} fused") for name in FUSED}
    saved |= {f"{name} wide": save_family(name, root / f"{name} wide", **wide) for name, wide in WIDE_FAMILIES.items()}
    saved |= {name: save_multimodal(name, root / name) for name in VISION}
    saved["mtp"] = save_family("qwen3_5_text", root / "mtp", layer_types=[LINEAR, LINEAR, FULL])
    edit_weights(saved["qwen3_vl_moe"], with_experts_as_published)
    convert({saved[name]: ["--fuse-qkv", "--fuse-gate-up-exps"] if name.endswith("fused") else [] for name in saved})
    return saved


def engine_of(file, backend="cpu"):
    return Hardware(backend).engine(file)


def largest_error(file, folder):
    return logprob_errors(engine_of(file), folder, PROMPTS[:2], 6).max()


def logprobs_of(file, backend="cpu"):
    samples = (sample for (sample,) in generate(engine_of(file, backend), PROMPTS[:1], 4))
    return torch.tensor([logprob for sample in samples for output in sample.outputs for _, logprob in output.top])


def converted(file):
    files = GgufFiles([file])
    return config_of(files.metadata, files.open()), weights_of(files.metadata, files.open())


def check_against_dequantised(file, backends=("cpu",)):
    """The reference is the same file as the gguf package dequantises it, and float32 files equal transformers."""
    floats = write_gguf(file.with_name("dequantised.gguf"), *read_gguf(file))
    weights, expected = converted(file)[1], converted(floats)[1]
    for name, stored in weights.items():
        found = stored.read()
        assert (found.shape, isinstance(found, torch.Tensor)) == (stored.shape, not stored.is_quantised), name
        torch.testing.assert_close(found.float(), expected[name].read(), msg=name)
    assert weights["model.embed_tokens.weight"].is_quantised
    reference = logprobs_of(floats)
    for backend in backends:
        assert (logprobs_of(file, backend) - reference).abs().max() < BOUND, backend
    return weights


def test_every_architecture_is_converted(folders):
    found = {GgufFiles([folder / "model.gguf"]).metadata["general.architecture"] for folder in folders.values()}
    assert found == set(ARCHITECTURES)


@pytest.mark.parametrize("name", [*FAMILIES, *(f"{name} fused" for name in FUSED)])
def test_a_file_answers_as_its_checkpoint_does(folders, name):
    assert largest_error(folders[name] / "model.gguf", folders[name]) < BOUND


def test_no_mtp_head_is_read_from_a_file(folders):
    with pytest.raises(Refusal, match="none is read from GGUF"):
        StoredMtp(Checkpoint(ModelOptions(str(folders["mtp"] / "model.gguf")))).fetch()


@pytest.mark.parametrize("name", VISION)
def test_the_text_part_of_a_vision_model(folders, name):
    model = transformers.AutoModelForImageTextToText.from_pretrained(folders[name])
    ((sample,),) = generate(engine_of(folders[name] / "model.gguf"), PROMPTS[:1], 8)
    with torch.inference_mode():
        logits = model(torch.tensor([PROMPTS[0] + sample.generated[:-1]])).logits[0, -8:]
    expected = logits.log_softmax(-1)[range(8), sample.generated]
    assert (expected - torch.tensor([output.logprob for output in sample.outputs])).abs().max() < BOUND


@pytest.mark.parametrize("name", [*FAMILIES, *(f"{name} fused" for name in FUSED)])
def test_matrices_of_mixed_types_keep_their_codes(folders, name, tmp_path):
    def kind(tensor):
        return MIXED_TYPES[zlib.crc32(tensor.encode()) % len(MIXED_TYPES)]

    weights = check_against_dequantised(
        write_gguf(tmp_path / "mixed.gguf", *read_gguf(folders[name] / "model.gguf"), kind)
    )
    widened = [name for name, stored in weights.items() if len(stored.shape) == 2 and not stored.is_quantised]
    assert all(name.endswith(("_bias", "kv_b_proj.weight")) or weights[name].shape[1] % 32 for name in widened)


@pytest.mark.parametrize("name", WIDE_FAMILIES)
def test_k_types(folders, name, tmp_path):
    run(tool("llama-quantize"), folders[f"{name} wide"] / "model.gguf", tmp_path / "model.gguf", "Q4_K_M", "1")
    assert {"Q4_K", "Q6_K"} <= {entry.type.name for entry in GgufFiles([tmp_path / "model.gguf"]).entries}
    check_against_dequantised(tmp_path / "model.gguf", ["cpu", "mlx", "torch"])


@pytest.mark.parametrize("name", ["llama", "llama tied", "llama biases", "qwen3"])
def test_our_writer_writes_what_the_converter_does(folders, name, tmp_path):
    metadata, arrays = read_gguf(write_gguf(tmp_path / "ours.gguf", *gguf_contents(folders[name])))
    expected, expected_arrays = read_gguf(folders[name] / "model.gguf")
    assert metadata == {key: value for key, value in expected.items() if key in metadata or "general." not in key}
    np.testing.assert_equal(arrays, expected_arrays)


def whole_kv_b(metadata, arrays):
    for name in [name for name in arrays if "attn_k_b" in name]:
        keys, values = arrays.pop(name), arrays.pop(name.replace("k_b", "v_b"))
        arrays[name.replace("k_b", "kv_b")] = np.concatenate([keys.swapaxes(1, 2), values], 1).reshape(-1, 32)
    for key in ("key_length", "value_length"):
        metadata[f"deepseek2.attention.{key}"] = metadata.pop(f"deepseek2.attention.{key}_mla")
    metadata["deepseek2.attention.head_count_kv"] = metadata["deepseek2.attention.head_count"]


def a_tensor_for_each_expert(metadata, arrays):
    for name in [name for name in arrays if "_exps" in name]:
        arrays |= {name.replace("_exps", f".{number}"): one for number, one in enumerate(arrays.pop(name))}


def grouped_qkvz(metadata, arrays):
    for name in [name for name in arrays if "attn_qkv" in name]:
        parts = [*np.split(arrays.pop(name), [24, 48]), arrays.pop(name.replace("attn_qkv", "attn_gate"))]
        by_key_head = np.concatenate([part.reshape(2, -1, 96) for part in parts], 1)
        arrays[name.replace("attn_qkv", "ssm_in")] = by_key_head.reshape(-1, 96)


def unmerged_projections(metadata, arrays):
    for merged, first, second in [
        ("attn_qkv_gate", "attn_qkv", "attn_gate"),
        ("ssm_beta_alpha", "ssm_beta", "ssm_alpha"),
    ]:
        for layer in ("blk.0", "blk.2"):
            whole = arrays.pop(f"{layer}.{merged}.weight")
            parts = np.split(whole, [-192 if second == "attn_gate" else 6])
            arrays[f"{layer}.{first}.weight"], arrays[f"{layer}.{second}.weight"] = parts


def unused_keys_and_values(metadata, arrays):
    arrays |= {f"blk.4.attn_{end}.weight": arrays[f"blk.2.attn_{end}.weight"] for end in ("k", "v", "k_norm")}


def a_period_of_layers(metadata, arrays):
    del metadata["qwen35moe.attention.recurrent_layers"]
    metadata["qwen35moe.full_attention_interval"] = 2


def without(key):
    return lambda metadata, arrays: metadata.pop(key)


@pytest.mark.parametrize(
    ("name", "make_older"),
    [
        ("deepseek_v3", whole_kv_b),
        ("deepseek_v3", without("deepseek2.expert_gating_func")),
        ("mixtral", a_tensor_for_each_expert),
        ("qwen3_next", grouped_qkvz),
        ("qwen3_5_text", unmerged_projections),
        ("qwen3_5_moe_text", a_period_of_layers),
        ("gemma4_text small", unused_keys_and_values),
        ("gpt_oss", without("gpt-oss.rope.scaling.yarn_truncate")),
        ("llama4_text experts", without("llama4.attention.rope_pattern")),
    ],
)
def test_files_of_older_converters(folders, name, make_older, tmp_path):
    metadata, arrays = read_gguf(folders[name] / "model.gguf")
    make_older(metadata, arrays)
    assert largest_error(write_gguf(tmp_path / "older.gguf", metadata, arrays), folders[name]) < BOUND


@pytest.mark.parametrize(("name", "layers"), [("gemma2", 46), ("gemma3_text", 62)])
def test_the_largest_gemmas_scale_their_queries_by_the_width(folders, name, layers):
    metadata, arrays = read_gguf(folders[name] / "model.gguf")
    first = {name.removeprefix("blk.0."): array for name, array in arrays.items() if name.startswith("blk.0.")}
    arrays |= {f"blk.{index}.{name}": array for index in range(layers) for name, array in first.items()}
    metadata[f"{metadata['general.architecture']}.block_count"] = layers
    assert config_of(metadata, unread(arrays))["query_pre_attn_scalar"] == 96 // 6


@pytest.mark.parametrize("name", FAMILIES)
def test_a_damaged_file_is_refused_before_any_weight_is_read(folders, name):
    files = GgufFiles([folders[name] / "model.gguf"])
    metadata = files.metadata
    tensors = unread({name: np.ones(stored.shape, np.float32) for name, stored in files.open().items()})
    tensors |= {name: stored for name, stored in files.open().items() if name.startswith("rope_")}
    used = tensors.keys() - {"blk.3.attn_norm.weight"}  # an MTP layer's is left out
    for name in used:
        stored = tensors[name]
        longer = stored._replace(shape=(*stored.shape[:-1], stored.shape[-1] + 2))
        with pytest.raises(Refusal, match=f"The tensor {name} has shape"):
            config_of(metadata, tensors | {name: longer})
    for key in [key for key in metadata if key.startswith(metadata["general.architecture"])]:
        for value in (0, 1, 7, -1, 2**32 - 1, 0.5, float("nan"), True, "text", [], [1], ["text"], [[1]]):
            with suppress(Refusal):
                config_of(metadata | {key: value}, tensors)
