"""The readers of quantised safetensors: the numbers that they give, and what they refuse."""

import json
import pickle
import shutil
from contextlib import suppress
from types import SimpleNamespace

import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from transformers import AutoConfig

import pipeline
from pipeline.core.options import ModelOptions
from pipeline.errors import Refusal
from pipeline.models.families import built_in_architecture
from pipeline.models.loading.checkpoint import Checkpoint
from pipeline.models.loading.quantised import quantisation_of
from pipeline.models.loading.safetensors_files import SafetensorsFiles
from tests.support.checkpoints import save_tiny
from tests.support.hub import serving
from tests.support.hybrids import edit_config, edit_weights
from tests.support.quantisers import FORMATS, awq, fp8, gptq, mxfp4, quantise

NAN = float("nan")
ARCHITECTURE = built_in_architecture(AutoConfig.for_model("mixtral", hidden_size=64, num_local_experts=32))


def reader_of(declared):
    config = SimpleNamespace(model_type="llama", quantization_config=declared)
    config.get_text_config = lambda: config
    return pickle.loads(pickle.dumps(quantisation_of(config, ARCHITECTURE, lambda _: {})))


def opened(file, declared, tensors):
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, file)
    return SafetensorsFiles([file], reader_of(declared)).open()


def written(form, rows=64, columns=128, seed=0):
    torch.manual_seed(seed)
    parts, expected = form.writer("mlp")(torch.randn(rows, columns) * 0.2)
    return {f"mlp.{part}": tensor for part, tensor in parts.items()}, expected


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("readers") / "model.safetensors"


def check_numbers(file, form, *sizes):
    tensors, expected = written(form, *sizes)
    ((name, stored),) = opened(file, form.settings, tensors).items()
    assert (name, stored.shape, stored.is_quantised) == ("mlp.weight", expected.shape, True)
    torch.testing.assert_close(stored.read().float(), expected, rtol=1e-6, atol=1e-7)
    return stored, sum(tensor.nbytes for tensor in tensors.values())


@pytest.mark.parametrize("name", FORMATS)
def test_a_matrix_has_the_numbers_of_its_format_in_about_its_bytes(file, name, monkeypatch):
    for module in ("parts", "awq"):
        monkeypatch.setattr(f"pipeline.models.loading.quantised.{module}.SLICE_WEIGHTS", 2**12)
    stored, size = check_numbers(file, FORMATS[name], 104, 256)
    assert stored.nbytes <= stored.read().nbytes <= 1.25 * size


@settings(max_examples=40)
@given(
    st.sampled_from([2, 3, 4, 8]),
    st.sampled_from([-1, 16, 32, 128]),
    st.booleans(),
    st.booleans(),
    st.sampled_from([{}, {"checkpoint_format": "gptq_v2"}]),
    st.tuples(st.integers(1, 70), st.integers(1, 200), st.integers(0, 99)),
)
def test_gptq_of_any_size(file, bits, size, symmetric, ordered, version, sizes):
    check_numbers(file, gptq(bits, size, symmetric, ordered, **version), *sizes)


@settings(max_examples=15)
@given(st.sampled_from([-1, 32, 128]), st.integers(1, 9), st.integers(1, 200))
def test_awq_of_any_size(file, size, words, columns):
    check_numbers(file, awq(size), 8 * words, columns)


@settings(max_examples=15)
@given(st.sampled_from([(128, 128), (1, 32), (32, 16)]), st.integers(1, 300), st.integers(1, 300))
def test_block_fp8_of_any_size(file, block, rows, columns):
    check_numbers(file, fp8(block), rows, columns)


@pytest.mark.parametrize("version", ["gptq", "gptq_v2"])
def test_symmetric_gptq_has_no_offsets_whichever_version_it_claims(file, version):
    tensors, expected = written(gptq(checkpoint_format="gptq_v2"))
    blocks = opened(file, gptq(checkpoint_format=version).settings, tensors)["mlp.weight"].read()
    assert blocks.offsets is None and blocks.input_order is None
    assert torch.equal(blocks.float(), expected)


def test_zero_points_count_though_the_config_says_symmetric(file):
    check_numbers(file, gptq(sym=False)._replace(settings=gptq().settings))


def test_awq_under_the_settings_of_auto_round(file):
    declared = {"quant_method": "auto-round", "packing_format": "auto_round:auto_awq", "bits": 4, "group_size": 32}
    check_numbers(file, awq()._replace(settings=declared | {"sym": False, "extra_config": {"lm_head": {"bits": 16}}}))


def test_fp8_with_the_names_of_autofp8_and_fbgemm(file):
    for method, name in [("fp8", "FP8 by tensor"), ("fbgemm_fp8", "FP8 by channel")]:
        check_numbers(file, FORMATS[name]._replace(settings={"quant_method": method}))


@pytest.mark.skipif(not hasattr(psutil.Process, "io_counters"), reason="this system does not count a process's reads")
def test_one_expert_is_read_without_the_rest_of_its_stack(file):
    parts, expected = mxfp4().writer("experts")(torch.empty(32 * 256, 64))
    stacks = {f"mlp.experts.gate_up_proj_{part}": tensor.unflatten(0, (32, -1)) for part, tensor in parts.items()}
    up = opened(file, mxfp4().settings, stacks)["mlp.experts.5.up_proj.weight"]
    assert torch.equal(up.read().float(), expected[5 * 256 + 128 : 6 * 256])
    before = psutil.Process().io_counters().read_chars
    up.read()
    assert psutil.Process().io_counters().read_chars - before < file.stat().st_size / 8


def without(part):
    return lambda tensors: {name: tensor for name, tensor in tensors.items() if name != f"mlp.{part}"}


def changed(part, change):
    return lambda tensors: tensors | {f"mlp.{part}": change(tensors.get(f"mlp.{part}"))}


def with_first(part, value):
    def change(tensor):
        numbers = tensor.double().contiguous()
        numbers.view(-1)[0] = value
        return numbers.to(tensor.dtype)

    return changed(part, change)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("GPTQ", without("qweight"), "no mlp.qweight"),
        ("GPTQ", without("qzeros"), "no mlp.qzeros"),
        ("GPTQ desc_act", without("g_idx"), "no mlp.g_idx"),
        ("GPTQ", changed("qweight", lambda codes: codes[:8]), r"mlp.g_idx has shape \(128,\)"),
        ("GPTQ", changed("qweight", lambda codes: codes[:0]), "mlp.qweight has shape"),
        ("GPTQ", changed("qweight", torch.Tensor.float), "mlp.qweight is torch.float32"),
        ("GPTQ", changed("qzeros", lambda zeros: zeros[:, :4]), "mlp.qzeros has shape"),
        ("GPTQ", changed("qzeros", lambda zeros: zeros[:2]), "mlp.qzeros has shape"),
        ("GPTQ", changed("scales", lambda scales: scales[:2]), r"mlp.scales has shape \(2, 64\).*imply \(4, 64\)"),
        ("GPTQ", changed("weight", lambda _: torch.ones(64, 128)), "mlp.weight has no place"),
        ("AWQ", without("scales"), "no mlp.scales"),
        ("AWQ", changed("qzeros", lambda zeros: zeros.T), "mlp.qzeros has shape"),
        ("W4A16", without("weight_shape"), "no mlp.weight_shape"),
        ("W4A16", with_first("weight_shape", 2**40), "mlp.weight_packed has shape"),
        ("W4A16", changed("weight_scale", lambda scales: scales.T), "mlp.weight_scale has shape"),
        ("W4A16 asymmetric", without("weight_zero_point"), "no mlp.weight_zero_point"),
        ("W4A16 actorder", without("weight_g_idx"), "no mlp.weight_g_idx"),
        ("W8A8", without("weight_scale"), "no mlp.weight_scale"),
        ("W8A8", changed("weight", lambda codes: codes.to(torch.float8_e4m3fn)), "mlp.weight .* any group"),
        ("NVFP4", without("weight_global_scale"), "no mlp.weight_global_scale"),
        ("block FP8", without("weight_scale_inv"), "no mlp.weight_scale_inv"),
        ("block FP8", without("weight"), "no mlp.weight,"),
        ("block FP8", changed("weight", torch.Tensor.bfloat16), "mlp.weight is torch.bfloat16"),
        ("block FP8", changed("weight", lambda codes: codes.to(torch.float8_e5m2)), "mlp.weight is torch.float8_e5m2"),
        ("block FP8", changed("weight_scale_inv", lambda scales: scales.T), "mlp.weight_scale_inv has shape"),
        ("ModelOpt", changed("pre_quant_scale", lambda _: torch.ones(128)), "mlp.pre_quant_scale has no place"),
    ],
)
def test_inconsistent_headers_are_refused(file, name, damage, message):
    with pytest.raises(Refusal, match=message):
        opened(file, FORMATS[name].settings, damage(written(FORMATS[name])[0]))


@settings(max_examples=100)
@given(st.sampled_from(list(FORMATS)), st.data())
def test_a_tensor_of_any_shape_and_type_is_read_or_refused(file, name, data):
    tensors = written(FORMATS[name], 16, 64)[0]
    key = data.draw(st.sampled_from(sorted(tensors)))
    shape = data.draw(st.just(tensors[key].shape) | st.lists(st.sampled_from([0, 1, 2, 8, 16, 64]), max_size=3))
    dtype = data.draw(st.just(tensors[key].dtype) | st.sampled_from([torch.uint8, torch.int8, torch.int32, torch.half]))
    with suppress(Refusal):
        stored = opened(file, FORMATS[name].settings, tensors | {key: torch.ones(shape).to(dtype)})["mlp.weight"]
        assert stored.read().float().shape == stored.shape


@pytest.mark.parametrize(
    ("name", "part", "value", "message"),
    [
        ("GPTQ", "g_idx", 4, "names the group 4, and the groups are 0 to 3"),
        ("GPTQ", "g_idx", -1, "names the group -1"),
        ("GPTQ", "g_idx", 1, "does not put 32 inputs in each group"),
        ("GPTQ", "scales", NAN, "has a scale that is infinite or not a number"),
        ("AWQ", "scales", float("inf"), "has a scale"),
        ("W4A16", "weight_scale", NAN, "has a scale"),
        ("block FP8", "weight", NAN, "has a weight that is not a number"),
        ("block FP8", "weight", -NAN, "has a weight that is not a number"),
        ("block FP8 ue8m0", "weight_scale_inv", NAN, "has a scale"),
        ("MXFP4", "weight_scale", 255, "has a scale"),
        ("NVFP4", "weight_scale", NAN, "has a scale"),
        ("NVFP4", "weight_global_scale", 0, "is 0.0"),
        ("NVFP4", "weight_global_scale", float("inf"), "is inf"),
    ],
)
def test_numbers_that_mean_nothing_are_refused(file, name, part, value, message):
    tensors = opened(file, FORMATS[name].settings, with_first(part, value)(written(FORMATS[name])[0]))
    with pytest.raises(Refusal, match=f"mlp.{part} {message}"):
        tensors["mlp.weight"].read()


@pytest.mark.parametrize(
    ("blocks", "scales", "message"),
    [
        ((32, 6, 2, 16), (31, 6, 2), "gate_up_proj_scales has shape .* 32 experts"),
        ((2**40, 0, 2, 16), (32, 6, 2), "gate_up_proj_blocks has shape .* 32 experts"),
        ((32, 6, 2, 16), (32, 6, 3), "gate_up_proj_scales has shape"),
        ((32, 6, 2, 8), (32, 6, 2), "gate_up_proj_blocks has shape"),
        ((32, 5, 2, 16), (32, 5, 2), "not that of a gate and an up"),
    ],
)
def test_inconsistent_stacks_are_refused(file, blocks, scales, message):
    shapes = {"mlp.experts.gate_up_proj_blocks": blocks, "mlp.experts.gate_up_proj_scales": scales}
    with pytest.raises(Refusal, match=message):
        opened(file, mxfp4().settings, {name: torch.ones(shape, dtype=torch.uint8) for name, shape in shapes.items()})


def transformed(location):
    return {"transform_config": {"config_groups": {"R": {"type": "hadamard", "apply": [{"location": location}]}}}}


def grouped(layout=None, **weights):
    return {"config_groups": {"group_0": {"format": layout, "weights": weights}}}


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("GPTQ", {"checkpoint_format": "marlin"}, "repacked as marlin"),
        ("GPTQ", {"is_marlin_format": True}, "repacked as marlin"),
        ("GPTQ", {"pack_dtype": "int16"}, "packed into int16"),
        ("GPTQ", {"rotation": "hadamard"}, "rotation hadamard"),
        ("GPTQ", {"dynamic": {".*mlp": {"bits": 5}}}, "in 5 bits"),
        ("GPTQ", {"group_size": 0}, "a group cannot be 1 by 0"),
        ("GPTQ", {"dynamic": ["mlp"]}, "settings for that cannot be read"),
        ("GPTQ", {"quant_method": "auto-round", "packing_format": "auto_round:fake"}, "packed as auto_round:fake"),
        ("GPTQ", {"quant_method": "auto-round", "data_type": "mx_fp"}, "of the type mx_fp"),
        ("GPTQ", {"quant_method": "hqq"}, r"already quantised \(hqq\), and the methods that are read are .*gptq"),
        ("GPTQ", {"quant_method": None, "load_in_4bit": True}, r"\(bitsandbytes\)"),
        ("AWQ", {"version": "GEMV"}, "repacked as gemv"),
        ("AWQ", {"backend": "llm-awq"}, "repacked as llm-awq"),
        ("AWQ", {"bits": 3}, "in 3 bits"),
        ("W4A16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "stored as sparse-24-bitmask"),
        ("W4A16", transformed("input"), "transforms its activations"),
        ("W4A16", grouped("marlin-24", num_bits=4), "is marlin-24"),
        ("W4A16", grouped("dense", num_bits=4), "before its weights were compressed"),
        ("W4A16", grouped(num_bits=6, type="float"), "float weights of 6 bits"),
        ("W4A16", grouped(strategy="attn_head"), "by attn_head"),
        ("W4A16", grouped(strategy="block"), "they lack 'block_structure'"),
        ("block FP8", {"fmt": "e5m2"}, "of the kind e5m2"),
        ("ModelOpt", {"quant_algo": "W4A8_AWQ"}, "ModelOpt's W4A8_AWQ"),
    ],
)
def test_settings_that_cannot_be_read_are_refused(name, changes, message):
    with pytest.raises(Refusal, match=message):
        reader_of(FORMATS[name].settings | changes)


def test_sparsity_and_transforms_that_are_in_the_weights_already_are_read(file):
    declared = FORMATS["W4A16"].settings | transformed("weight_input") | {"sparsity_config": {"format": "dense"}}
    check_numbers(file, FORMATS["W4A16"]._replace(settings=declared))


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.mark.parametrize(
    ("name", "place", "declared"),
    [
        ("GPTQ", "quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": False}),
        ("AWQ", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "zero_point": True, "version": "GEMM"}),
        ("ModelOpt", "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4", "group_size": 16}}),
        ("W8A8", "compression_config", FORMATS["W8A8"].settings),
    ],
)
def test_settings_where_older_tools_saved_them(copy, name, place, declared):
    tensors, expected = written(FORMATS[name])
    save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, copy / "model.safetensors")
    if place.endswith(".json"):
        with pytest.raises(Refusal, match=r"quantised weights, such as mlp\..*does not say so"):
            Checkpoint(ModelOptions(str(copy))).weights.get("mlp.weight", 64, 128)
        (copy / place).write_text(json.dumps(declared))
    else:
        edit_config(copy, **{place: declared})
    torch.testing.assert_close(Checkpoint(ModelOptions(str(copy))).weights.get("mlp.weight", 64, 128), expected)


def opened_as(path):
    return Checkpoint(ModelOptions(str(path)))


@pytest.mark.parametrize("shard_size", ["1GB", "400KB"])
@pytest.mark.parametrize("place", ["quantize_config.json", "quant_config.json", "compression_config"])
def test_settings_that_are_left_over_beside_floats_count_for_nothing(tmp_path, place, shard_size):
    folder = save_tiny(tmp_path, shard_size=shard_size)
    if place == "compression_config":
        edit_config(folder, compression_config={"sparsity_config": {"format": "dense"}})
    expected = opened_as(folder).fingerprint
    if place.endswith(".json"):
        (folder / place).write_text(json.dumps({"quant_method": "hqq", "bits": 4}))
    assert not opened_as(folder).is_quantised
    assert opened_as(folder).fingerprint == expected


def test_settings_that_are_left_over_in_a_text_config_count_for_nothing(multimodal, tmp_path):
    folder = shutil.copytree(multimodal("gemma3"), tmp_path / "model")
    text = json.loads((folder / "config.json").read_text())["text_config"]
    edit_config(folder, text_config=text | {"quantization_config": {"quant_method": "bitsandbytes"}})
    assert not opened_as(folder).is_quantised and "model.norm.weight" in opened_as(folder).weights


def test_settings_in_a_file_of_their_own_count_in_the_fingerprint(copy):
    edit_weights(copy, lambda tensors: tensors | written(gptq(sym=False))[0])
    fingerprints = set()
    for version in ("gptq", "gptq_v2"):
        (copy / "quantize_config.json").write_text(json.dumps(gptq(checkpoint_format=version).settings))
        fingerprints.add(opened_as(copy).fingerprint)
    assert len(fingerprints) == 2


def test_an_index_tells_that_the_settings_count_without_the_weights(copy):
    (copy / "quant_config.json").write_text(json.dumps({"w_bit": 3}))
    (copy / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a.qweight": "a.safetensors"}}))
    with pytest.raises(Refusal, match="AWQ in 3 bits"):
        opened_as(copy)


def test_an_open_engine_refuses_weights_whose_zero_points_mean_something_else(tiny, tmp_path):
    first, floats = quantise(tiny, tmp_path / "first", gptq(sym=False))
    second, _ = quantise(tiny, tmp_path / "second", gptq(sym=False, checkpoint_format="gptq_v2"))
    edit_config(first, quantization_config={"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False})
    with pipeline.open_engine([f"model={first}", "hardware=cpu"]) as engine:
        with pytest.raises(Refusal, match="stored in another format"):
            engine.replace_weights(second)
        engine.replace_weights(first)
        engine.replace_weights(floats)


def test_floats_may_have_the_names_of_scales(file):
    names = {"mixer.scales", "norm.scales", "norm.weight", "norm.weight_scale"}
    save_file({name: torch.ones(4) for name in names}, file)
    assert SafetensorsFiles([file]).open().keys() == names


@pytest.mark.parametrize(
    ("files", "base_name", "chosen"),
    [
        (["gptq_model-4bit-128g", "adapter_model", "original/model"], "model", ["gptq_model-4bit-128g"]),
        (["weights.00"], None, ["weights.00"]),
        (["gptq-4bit", "gptq-8bit"], "gptq-8bit", ["gptq-8bit"]),
        (["model", "gptq-4bit", "model-00001-of-00001"], "gptq-4bit", ["model"]),
        (["gptq-00001-of-00002", "gptq-00002-of-00002"], None, ["gptq-00001-of-00002", "gptq-00002-of-00002"]),
        (["gptq-4bit", "gptq-8bit"], None, "several others: gptq-4bit, gptq-8bit"),
        (["consolidated", "model-00001-of-00002"], None, "has no model.safetensors. Only"),
    ],
)
def test_weights_under_other_names(copy, tmp_path, monkeypatch, files, base_name, chosen):
    (copy / "model.safetensors").unlink()
    (copy / "original").mkdir()
    (copy / "quantize_config.json").write_text(json.dumps(gptq().settings | {"model_file_base_name": base_name}))
    tensors, expected = written(gptq())
    for name in files:
        save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, copy / f"{name}.safetensors")
    with serving(copy, tmp_path / "hub", monkeypatch) as hub:
        checkpoints = opened_as(copy), opened_as("owner/name")
        assert not any(name.endswith(".safetensors") for name in hub.downloads)
        for checkpoint in checkpoints:
            if isinstance(chosen, str):
                with pytest.raises(Refusal, match=chosen):
                    checkpoint.files.fetch_weights()
            else:
                assert [file.stem for file in checkpoint.weights.files] == chosen
                assert torch.equal(checkpoint.weights.get("mlp.weight", 64, 128), expected)


def test_a_method_is_refused_without_the_weights(copy):
    (copy / "model.safetensors").unlink()
    edit_config(copy, quantization_config={"quant_method": "bitsandbytes"})
    with pytest.raises(Refusal, match=r"\(bitsandbytes\).*unquantised copy"):
        Checkpoint(ModelOptions(str(copy)))


def test_a_file_cut_short_is_refused_with_the_first_tensor_that_is_cut(file):
    save_file({name: torch.ones(100) for name in ("first", "second", "third")}, file)
    file.write_bytes(file.read_bytes()[:-401])
    with pytest.raises(Refusal, match=r"cut short .* the tensor second ends"):
        SafetensorsFiles([file]).open()
