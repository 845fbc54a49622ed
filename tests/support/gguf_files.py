"""Writes tiny Llama and Qwen3 checkpoints as GGUF files, as llama.cpp's converter does, and rewrites such files."""

import json
from functools import partial

import gguf
import numpy as np
import torch
from safetensors.torch import load_file

from pipeline.models.loading.sources import StoredTensor

TYPES = gguf.GGMLQuantizationType
KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
}
# Widths that blocks of 32 divide.
WIDTHS = {"hidden_size": 96, "intermediate_size": 160, "head_dim": 32}


def tokenizer_metadata(folder):
    """That of a byte-level BPE tokenizer which splits text as GPT-2's does."""
    saved, config = (json.loads((folder / name).read_text()) for name in ("tokenizer.json", "config.json"))
    config |= config.get("text_config", {})
    tokens = {index: (token, gguf.TokenType.NORMAL) for token, index in saved["model"]["vocab"].items()}
    tokens |= {added["id"]: (added["content"], gguf.TokenType.CONTROL) for added in saved["added_tokens"]}
    rows = [tokens.get(index, (f"[PAD{index}]", gguf.TokenType.UNUSED)) for index in range(config["vocab_size"])]
    metadata = {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": [token for token, _ in rows],
        "tokenizer.ggml.token_type": [int(kind) for _, kind in rows],
        "tokenizer.ggml.bos_token_id": config["bos_token_id"],
        "tokenizer.ggml.eos_token_id": config["eos_token_id"],
        "tokenizer.ggml.add_bos_token": False,
    }
    if merges := saved["model"]["merges"]:
        metadata["tokenizer.ggml.merges"] = [" ".join(pair) for pair in merges]
    if (template := folder / "chat_template.jinja").exists():
        metadata["tokenizer.chat_template"] = template.read_text()
    return metadata


def gguf_contents(folder):
    """The metadata and the float32 arrays of the GGUF file of a Llama or a Qwen3 whose RoPE is not scaled."""
    config = json.loads((folder / "config.json").read_text())
    architecture, head_size = config["model_type"], config["head_dim"]
    assert architecture in ("llama", "qwen3") and config["rope_parameters"]["rope_type"] == "default"
    settings = {key: config[name] for name, key in KEYS.items()}
    settings |= {"attention.key_length": head_size, "attention.value_length": head_size}
    settings |= {"rope.freq_base": float(config["rope_parameters"]["rope_theta"])}
    if architecture == "llama":
        settings |= {"vocab_size": config["vocab_size"], "rope.dimension_count": head_size}
    metadata = {"general.architecture": architecture} | {f"{architecture}.{key}": settings[key] for key in settings}

    names, arrays = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config["num_hidden_layers"]), {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        if architecture == "llama" and (".q_proj." in name or ".k_proj." in name):
            tensor = tensor.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)
        arrays[names.get_name(name, (".weight", ".bias"))] = tensor.float().numpy()
    return metadata | tokenizer_metadata(folder), arrays


def add_metadata(writer, metadata):
    for key, value in metadata.items():
        kind = gguf.GGUFValueType.get_type(value)
        is_unsigned = kind == gguf.GGUFValueType.INT32 and value >= 0
        writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if is_unsigned else kind)


def write_gguf(path, metadata, arrays, kind="F32", **writer_options):
    """Matrices are rounded to the type `kind`, or to `kind(name)`, if its blocks divide their rows."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **writer_options)
    add_metadata(writer, {key: value for key, value in metadata.items() if key != "general.architecture"})
    for name, array in arrays.items():
        own = TYPES[kind(name) if callable(kind) else kind]
        if array.ndim < 2 or not name.endswith(".weight") or array.shape[-1] % gguf.GGML_QUANT_SIZES[own][0]:
            own = TYPES.F32
        writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(array), own), raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def save_gguf(folder, path, kind="F32", **writer_options):
    return write_gguf(path, *gguf_contents(folder), kind, **writer_options)


def read_gguf(path):
    """A file's metadata, and its arrays as the gguf package dequantises them."""
    reader, arrays = gguf.GGUFReader(path), {}
    for tensor in reader.tensors:
        shape = tensor.shape[::-1].tolist()
        arrays[tensor.name] = np.array(gguf.dequantize(tensor.data, tensor.tensor_type)).reshape(shape)
    return {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}, arrays


def unread(arrays):
    """The arrays as a file's tensors, of which only RoPE's may be read."""

    def read(name):
        assert name.startswith("rope_"), f"{name} was read"
        return torch.from_numpy(arrays[name])

    return {name: StoredTensor.plain(name, arrays[name].shape, torch.float32, partial(read, name)) for name in arrays}
