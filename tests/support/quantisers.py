"""Quantises a tiny safetensors checkpoint in each published format, beside a copy with the dequantised weights.

The formats' own libraries pack and dequantise wherever they can, so nothing here depends on our readers.
"""

import re
import shutil
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.mx_utils import decompress_mx_scale
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from compressed_tensors.quantization import QuantizationScheme, dequantize, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file
from torch.nn.functional import pad
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support.hybrids import edit_config, edit_weights

ALIGNED = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "head_dim": 32}
STACK = re.compile(r"(.*\.)(experts\.gate_up_proj|experts\.down_proj|input_linear\.weight|output_linear\.weight)")


class Format(NamedTuple):
    settings: dict
    write: Callable  # from a matrix to its module's tensors, and the matrix that they stand for
    exceptions: tuple = ()  # pairs of a part of a module's name, and its own `write`. None leaves it unquantised

    def writer(self, name):
        return next((write for part, write in self.exceptions if part in name), self.write)


def _extremes(weight, height, width):
    padded = pad(weight, (0, -weight.shape[1] % width, 0, -weight.shape[0] % height))
    tiles = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    return tiles.amin((1, 3)), tiles.amax((1, 3))


def _integers(weight, bits, size, symmetric, desc_act=False):
    """Codes, and each group's scale and zero point. The zero points of asymmetric groups take every value."""
    size = weight.shape[1] if size == -1 else size
    groups = (torch.randperm if desc_act else torch.arange)(weight.shape[1]) // size
    shape = len(weight), int(groups.max()) + 1
    scales = ((torch.rand(shape) + 0.5) * 0.8 / 2**bits).half()
    zeros = torch.full(shape, 2 ** (bits - 1)) if symmetric else torch.randint(2**bits, shape)
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 2**bits - 1).long()
    return codes, scales, zeros, groups


def words(codes, bits):
    return pack_to_int32((codes - 2 ** (bits - 1)).to(torch.int8), bits)


def gptq(bits=4, group_size=32, sym=True, desc_act=False, checkpoint_format="gptq", **more):
    def write(weight):
        codes, scales, zeros, groups = _integers(weight, bits, group_size, sym, desc_act)
        if checkpoint_format == "gptq_v2":
            qzeros = words(zeros.T, bits)
        elif "meta" in more:  # as GPTQModel converts from version 2
            qzeros = words(zeros.T, bits) - words(torch.ones(1, 32 // bits), bits)
        else:
            qzeros = words((zeros.T - 1) % 2**bits, bits)
        parts = {"qweight": words(codes, bits).T, "qzeros": qzeros, "scales": scales.T, "g_idx": groups.int()}
        return parts, (codes - zeros[:, groups]) * scales.float()[:, groups]

    settings = {"bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}
    return Format({"quant_method": "gptq", "checkpoint_format": checkpoint_format, **settings, **more}, write)


def awq(group_size=32, zero_point=True):
    def write(weight):
        codes, scales, zeros, groups = _integers(weight, 4, group_size, not zero_point)
        qweight, qzeros = words(codes.T, 4), words(zeros.T, 4)  # the library then says which output each code is
        unpacked = AutoAWQConverter.reverse_awq_order(*AutoAWQConverter.unpack_awq(qweight, qzeros, 4), 4)
        codes, zeros = (tensor.T & 15 for tensor in unpacked)
        parts = {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}
        return parts, (codes - zeros[:, groups]) * scales.float()[:, groups]

    settings = {"bits": 4, "group_size": group_size, "zero_point": zero_point, "version": "gemm"}
    return Format({"quant_method": "awq", **settings}, write, (("lm_head", None),))


def compressed(preset, layout, **changes):
    """`changes` are to how the preset quantises weights."""
    group = preset_name_to_scheme(preset, ["Linear"]).model_dump(mode="json") | {"format": f"{layout}-quantized"}
    group["weights"] |= changes
    settings = {"quant_method": "compressed-tensors", "format": group["format"], "config_groups": {"group_0": group}}
    return Format(settings, partial(_compress, QuantizationScheme.model_validate(group)))


def _compress(scheme, weight):
    how, compressor = scheme.weights, BaseCompressor.get_value_from_registry(scheme.format)
    tile = how.block_structure or (weight.shape if how.strategy == "tensor" else (1, how.group_size or weight.shape[1]))
    factor = generate_gparam(weight.min(), weight.max()) if how.strategy == "tensor_group" else None
    scales, zeros = calculate_qparams(*_extremes(weight.bfloat16(), *tile), how, factor)
    if how.strategy == "tensor":
        scales, zeros = scales.flatten(), zeros.flatten()
    given = {"weight": weight, "weight_scale": scales, "weight_zero_point": zeros}
    parts = compressor.compress(given | ({} if factor is None else {"weight_global_scale": factor}), scheme)
    if scheme.input_activations and not scheme.input_activations.dynamic:
        parts["input_scale"] = torch.tensor([0.1])

    scales = parts["weight_scale"]  # the library would round the matrix to the type of its scales, or to bfloat16
    scales = (decompress_mx_scale(scales) if scales.dtype == torch.uint8 else scales).float()
    if how.type == "int":
        return parts, compressor.decompress(parts | {"weight_scale": scales}, scheme)["weight"]
    codes = parts["weight"] if how.num_bits == 8 else unpack_fp4_from_uint8(parts["weight_packed"], *weight.shape)
    return parts, dequantize(codes.float(), scales, args=how, global_scale=factor)


def with_activation_order(form):
    """As compressed-tensors saved `actorder: group` while it had that."""

    def write(weight):
        order = torch.randperm(weight.shape[1])
        parts, ordered = form.write(weight[:, order])
        decompress = BaseCompressor.get_value_from_registry("pack-quantized").decompress
        unit = {"weight_scale": torch.ones_like(parts["weight_scale"])}
        codes = decompress(parts | unit, QuantizationScheme.model_validate(group))["weight"].to(torch.int8)
        places, size = order.argsort(), group["weights"]["group_size"]
        own = {"weight_packed": pack_to_int32(codes[:, places], 4), "weight_g_idx": (places // size).int()}
        return parts | own, ordered[:, places]

    group = form.settings["config_groups"]["group_0"]
    groups = {"group_0": group | {"weights": group["weights"] | {"actorder": "group"}}}
    return Format(form.settings | {"config_groups": groups}, write)


def fp8(block=(32, 32), scale_fmt="float"):
    settings = {"weight_block_size": block, "scale_fmt": scale_fmt}
    quantiser = SimpleNamespace(quantization_config=SimpleNamespace(**settings))

    def write(weight):
        rows, columns = weight.shape
        padded = pad(weight, (0, -columns % block[1], 0, -rows % block[0])) if block else weight
        codes, scales = Fp8Quantize(quantiser).convert({"a.weight": padded}).values()
        restored = Fp8Dequantize(quantiser)._dequantize_one(codes, scales.float())  # `convert` differs by version
        parts = {"weight": codes[:rows, :columns], "weight_scale_inv": scales}
        if not block:
            parts |= {"weight_scale_inv": scales.squeeze(), "activation_scale": torch.tensor(0.1)}
        return parts, restored[:rows, :columns]

    return Format({"quant_method": "fp8", "activation_scheme": "dynamic" if block else "static", **settings}, write)


def mxfp4():
    def write(weight):
        shape = len(weight), weight.shape[1] // 32
        blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        scales = torch.randint(121, 125, shape, dtype=torch.uint8)
        restored = convert_moe_packed_tensors(blocks[None], scales[None], dtype=torch.float32)
        return {"blocks": blocks, "scales": scales}, restored[0].T

    return Format({"quant_method": "mxfp4"}, None, (("experts", write),))


def model_opt():
    """NVFP4 in MLPs, and FP8 elsewhere."""
    nvfp4, by_tensor = compressed("NVFP4", "nvfp4-pack"), compressed("FP8", "float")

    def write(weight):
        parts, restored = nvfp4.write(weight)
        own = {"weight_scale_2": 1 / parts["weight_global_scale"][0], "input_scale": torch.tensor(0.1)}
        return {"weight": parts["weight_packed"], "weight_scale": parts["weight_scale"], **own}, restored

    layers = {"model.layers.0.mlp": {"quant_algo": "NVFP4"}, "model.layers.0.self_attn": {"quant_algo": "FP8"}}
    settings = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    return Format(settings, by_tensor.write, (("mlp", write), ("feed_forward", write)))


def _several_groups():
    forms = [FORMATS[name] for name in ("W4A16", "W8A16", "FP8 by block", "NVFP4")]
    groups = {f"group_{index}": form.settings["config_groups"]["group_0"] for index, form in enumerate(forms)}
    settings = {"format": "mixed-precision", "config_groups": groups, "ignore": ["lm_head", "re:.*v_proj"]}
    own = zip(("k_proj", "up_proj", "down_proj"), (form.write for form in forms[1:]), strict=True)
    return Format(forms[0].settings | settings, forms[0].write, (*own, ("lm_head", None), ("v_proj", None)))


def _overrides():
    dynamic = {r"+:.*k_proj": {"bits": 8, "group_size": 64, "sym": False}, r"-:.*up_proj": {}}
    return gptq(dynamic=dynamic)._replace(exceptions=(("k_proj", gptq(8, 64, False).write), ("up_proj", None)))


FORMATS = {
    "GPTQ": gptq(),
    "GPTQ 2 bits": gptq(2, sym=False),
    "GPTQ 3 bits": gptq(3, sym=False, desc_act=True),
    "GPTQ 8 bits by row": gptq(8, -1, sym=False),
    "GPTQ version 2": gptq(sym=False, checkpoint_format="gptq_v2"),
    "GPTQ of GPTQModel": gptq(sym=False, meta={"quantizer": ["gptqmodel:2.2.0"]}),
    "GPTQ desc_act": gptq(desc_act=True),
    "GPTQ overrides": _overrides(),
    "AWQ": awq(),
    "AWQ symmetric": awq(64, zero_point=False),
    "W4A16": compressed("W4A16", "pack", group_size=32),
    "W4A16 asymmetric": compressed("W4A16_ASYM", "pack", group_size=32),
    "W3A16": compressed("W4A16_ASYM", "pack", group_size=32, num_bits=3),
    "W8A16": compressed("W8A16", "pack", strategy="channel", group_size=None),
    "W8A8": compressed("W8A8", "int"),
    "W8A8 asymmetric": compressed("W8A8", "int", symmetric=False),
    "FP8 by tensor": compressed("FP8", "float"),
    "FP8 by channel": compressed("FP8_DYNAMIC", "float"),
    "FP8 by block": compressed("FP8_BLOCK", "float", block_structure=[48, 32]),
    "NVFP4": compressed("NVFP4", "nvfp4-pack"),
    "MXFP4": compressed("MXFP4", "mxfp4-pack"),
    "MXFP8": compressed("MXFP8", "mxfp8"),
    "block FP8": fp8(),
    "block FP8 ue8m0": fp8((48, 48), "ue8m0"),
    "FP8 of Mistral": fp8(None),
    "ModelOpt": model_opt(),
}
FORMATS |= {"W4A16 actorder": with_activation_order(FORMATS["W4A16"]), "several groups": _several_groups()}


def quantise(source, folder, form, stacked=False):
    """The quantised checkpoint, and the dequantised one. Fused experts come apart, unless they stay `stacked`."""
    torch.manual_seed(0)
    tensors, quantised, restored = load_file(source / "model.safetensors"), {}, {}
    for name, tensor in sorted(tensors.items()):
        write, module = form.writer(name), name.removesuffix(".weight")
        if write and tensor.dim() == 3 and STACK.fullmatch(name):
            own, restored[name] = _experts(name, tensors, write, stacked)
        elif write and tensor.dim() == 2 and name != module and not re.search("embed|position", name):
            parts, restored[name] = write(tensor.float())
            own = {f"{module}.{part}": value for part, value in parts.items()}
        else:
            own, restored[name] = {name: tensor}, tensor
        quantised |= own
    if not stacked:
        quantised = {name: tensor for name, tensor in quantised.items() if not name.endswith("_proj_bias")}
    paths = [shutil.copytree(source, folder / name) for name in ("quantised", "dequantised")]
    for path, own in zip(paths, (quantised, restored), strict=True):
        edit_weights(path, lambda _, own=own: {name: tensor.clone() for name, tensor in own.items()})
    edit_config(paths[0], quantization_config=form.settings)
    return paths


def _experts(name, tensors, write, stacked):
    moe, stack = STACK.fullmatch(name).groups()
    hidden = next(tensor.shape[1] for key, tensor in tensors.items() if key.endswith("embed_tokens.weight"))
    biases = tensors.get(f"{name}_bias")  # gpt-oss has them, and its gate and up alternate
    transposed = f"{moe}experts.gate_up_proj" in tensors and tensors[f"{moe}experts.gate_up_proj"].shape[1] == hidden
    matrices = tensors[name].mT if transposed else tensors[name]
    size, restored, quantised = matrices.shape[1] // 2, torch.empty(matrices.shape), {}
    pieces = {"gate_proj": slice(size), "up_proj": slice(size, None)}
    if biases is not None:
        pieces = {"gate_proj": slice(0, None, 2), "up_proj": slice(1, None, 2)}
    if stacked or stack.endswith(("down_proj", "output_linear.weight")):
        pieces = {"down_proj": slice(None)}
    written = []
    for number, matrix in enumerate(matrices):
        for piece, rows in pieces.items():
            parts, restored[number, rows] = write(matrix[rows].contiguous())
            written.append(parts)
            parts = parts if biases is None else parts | {"bias": biases[number, rows]}
            quantised |= {f"{moe}experts.{number}.{piece}.{part}": value for part, value in parts.items()}
    if stacked:
        quantised = {}
        for part in written[0]:
            values = torch.stack([parts[part] for parts in written])
            turned = transposed and values.dim() == 3 and "weight" in written[0]
            suffix = part.removeprefix("weight") if "weight_scale_2" not in written[0] or part == "weight" else part
            quantised[f"{name}_{suffix.lstrip('_')}".rstrip("_")] = values.mT if turned else values
    return quantised, restored.mT if transposed else restored
