"""GGUF's keys and tensors as a config and weights, on files that need no converter."""

import logging

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.errors import Refusal
from pipeline.models.families.gguf import config_of, weights_of
from pipeline.models.families.gguf.deepseek import DeepSeek
from pipeline.models.families.gguf.metadata import Metadata
from pipeline.models.families.gguf.tensors import Tensors, rows_of, transposed_order, with_columns
from pipeline.models.loading.sources import StoredTensor
from tests.support.checkpoints import save_tiny
from tests.support.engines import open_engine
from tests.support.gguf_files import WIDTHS, gguf_contents, save_gguf, unread
from tests.support.parity import largest_error
from tests.support.quantised import LAYOUTS, random_blocks

BOUND = 1e-3


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return gguf_contents(save_tiny(tmp_path_factory.mktemp("llama"), **WIDTHS))


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [("llama", {"attention_bias": True, "mlp_bias": True}), ("qwen3", {"tie_word_embeddings": True})],
)
def test_a_file_answers_as_its_checkpoint_does(tmp_path, model_type, changes):
    folder = save_tiny(tmp_path, model_type, **WIDTHS, **changes)
    engine = open_engine(save_gguf(folder, tmp_path / "model.gguf"), cache={"dtype": "float32"})
    assert largest_error(engine, folder) < BOUND


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"general.architecture": "falcon"}, "architecture is falcon, and only these are read: .* safetensors"),
        ({"general.architecture": "clip", "general.type": "mmproj"}, "no language model: its type is mmproj"),
        ({"general.type": "adapter"}, "no language model: its type is adapter"),
        ({"llama.attention.causal": False}, "sets llama.attention.causal to False"),
        ({"llama.attention.max_alibi_bias": 8.0}, "sets llama.attention.max_alibi_bias to 8.0"),
        ({"llama.attention.head_count_kv": [2, 1, 2]}, r"sets llama.attention.head_count_kv to \[2, 1, 2\]"),
        ({"llama.attention.value_length": 16}, "sets llama.attention.value_length to 16"),
        ({"llama.rope.dimension_count": 16}, "sets llama.rope.dimension_count to 16"),
        ({"llama.rope.scaling.type": "longrope"}, "has no tensor rope_factors_short.weight"),
        ({"llama.pooling_type": 4}, "sets llama.pooling_type to 4"),
        ({"llama.block_count": 2**40}, "sets llama.block_count"),
        ({"llama.block_count": 2}, "has a tensor blk.2"),
        ({"llama.block_count": 4}, "has no tensor blk.3.attn_norm.weight"),
        ({"llama.feed_forward_length": 128}, r"blk.0.ffn_down.weight has shape \(96, 160\), but .* \(96, 128\)"),
        ({"llama.context_length": None}, "has no llama.context_length"),
        ({"prism.hadamard.version": 1}, "sets prism.hadamard.version"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(llama, changes, message):
    metadata = {key: value for key, value in (llama[0] | changes).items() if value is not None}
    with pytest.raises(Refusal, match=message):
        config_of(metadata, unread(llama[1]))


@pytest.mark.parametrize("name", ["blk.1.attn_q_norm.weight", "output.bias", "blk.0.ffn_up.scale"])
def test_a_tensor_without_a_place_is_refused(llama, name):
    with pytest.raises(Refusal, match=f"has a tensor {name},"):
        config_of(llama[0], unread(llama[1] | {name: np.ones(32, np.float32)}))


@pytest.mark.parametrize("factor", [0, -1, np.nan, np.inf])
def test_a_rope_factor_must_be_positive(llama, factor):
    with pytest.raises(Refusal, match=r"rope_freqs\.weight has a factor"):
        config_of(llama[0], unread(llama[1] | {"rope_freqs.weight": np.full(16, factor, np.float32)}))


def test_keys_of_older_converters(llama):
    metadata, tensors = llama[0], unread(llama[1])
    harmless = {"llama.expert_count": 0, "llama.expert_used_count": 0, "llama.use_parallel_residual": True}
    harmless |= {"llama.rope.scaling.type": "none", "llama.tensor_data_layout": "Meta AI original pth"}
    assert config_of(metadata | harmless, tensors) == config_of(metadata, tensors)
    scaled = config_of(metadata | {"llama.rope.scale_linear": 4.0}, tensors)["rope_parameters"]
    assert scaled == {"rope_type": "linear", "factor": 4, "rope_theta": 10_000}


def test_keys_of_a_vision_encoder_that_is_in_another_file(llama):
    keys = {"llama.mm.tokens_per_image": 256, "llama.vision.block_count": 27}
    assert config_of(llama[0] | keys, unread(llama[1])) == config_of(llama[0], unread(llama[1]))


@pytest.mark.parametrize(
    ("keys", "arrays"),
    [
        ({"general.architecture": "gptoss"}, {}),
        ({"general.architecture": "gemma3", "gemma3.rope.local.freq_base": 1e4}, {}),
        ({"llama.vision.block_count": 27}, {"v.post_layernorm.weight": np.ones(32, np.float32)}),
    ],
)
def test_ollamas_own_conversions_are_refused_as_such(llama, keys, arrays):
    with pytest.raises(Refusal, match="Ollama's own layout"):
        config_of(llama[0] | keys, unread(llama[1] | arrays))


@pytest.mark.parametrize(("stated", "expected"), [(0.87824887, None), (1.0, 1.0), (1.4, 1.4)])
def test_the_inverse_of_yarns_scale_is_not_taken_for_the_scale(llama, stated, expected):
    keys = {"type": "yarn", "factor": 4.0, "yarn_attn_factor": stated}
    config = config_of(llama[0] | {f"llama.rope.scaling.{key}": keys[key] for key in keys}, unread(llama[1]))
    assert config["rope_parameters"].get("attention_factor") == expected


@pytest.mark.parametrize(
    ("width", "experts", "keys", "expected"),
    [
        (7168, 256, {}, (8, 4)),
        (5120, 160, {}, (8, 3)),
        (2048, 64, {}, (1, 1)),
        (7168, 256, {"expert_group_count": 1, "expert_group_used_count": 1}, (1, 1)),
    ],
)
def test_deepseeks_groups_of_experts_in_files_without_their_keys(width, experts, keys, expected):
    keys = keys | {"embedding_length": width, "expert_count": experts, "expert_used_count": 6, "block_count": 1}
    keys |= {"feed_forward_length": 64, "expert_feed_forward_length": 32, "rope.dimension_count": 8}
    keys |= {"attention.head_count": 16, "attention.kv_lora_rank": 32, "attention.value_length": 32}
    metadata = Metadata({f"deepseek2.{key}": value for key, value in keys.items()}, "deepseek2")
    config = DeepSeek(metadata, Tensors(unread({"token_embd.weight": np.ones((2, width))}))).mlp_config()
    assert (config["n_group"], config["topk_group"]) == expected


def test_an_embedding_model_says_how_it_pools_and_that_it_may_have_no_head(llama, caplog):
    tensors = unread({name: array for name, array in llama[1].items() if name != "output.weight"})
    assert "architectures" not in config_of(llama[0], tensors)
    with caplog.at_level(logging.WARNING, "prefold"):
        assert config_of(llama[0] | {"llama.pooling_type": 3}, tensors)["architectures"] == ["LlamaModel"]
        assert not caplog.text
        config_of(llama[0] | {"llama.pooling_type": 1}, tensors)
    assert "embed.pooling=mean" in caplog.text


def test_no_weight_is_read_until_it_is_asked_for(llama):
    weights = weights_of(llama[0], unread(llama[1]))
    assert len(weights) == len(llama[1])
    with pytest.raises(AssertionError, match=r"blk\.0\.attn_q\.weight was read"):
        weights["model.layers.0.self_attn.q_proj.weight"].read()


@settings(max_examples=40)
@given(
    st.sampled_from([name for name, layout in LAYOUTS.items() if not layout.reordered]),
    st.sampled_from([(2, 4, 64), (2, 2, 128), (4, 8, 16), (16, 32, 1)]),
)
def test_rearranging_keeps_the_codes_and_changes_no_number(layout, heads):
    blocks, order = random_blocks(layout, 512, 512), transposed_order(1, *heads)
    stored = StoredTensor("matrix", blocks.shape, None, blocks.nbytes, lambda: blocks)
    moved = with_columns(rows_of(stored, order[:256]), order)
    found = moved.read()
    assert found.levels == blocks.levels and found.shape == moved.shape
    assert torch.equal(found.float(), blocks.float()[order[:256]][:, order])
