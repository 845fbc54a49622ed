"""Published checkpoints, where they differ from what transformers saves today."""

import json

import pytest
import torch
from tokenizers import Regex, Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES

from pipeline.core.options import ModelOptions
from pipeline.models.loading.checkpoint import Checkpoint
from tests.support.checkpoints import BOS, IM_END, reference_model
from tests.support.engines import bits, generate, open_engine
from tests.support.hybrids import edit_config, edit_weights, save_hybrid
from tests.support.parity import PHI4_ROPE, PROMPTS, save_named


def answers(path):
    return bits(generate(open_engine(path), PROMPTS[:2], 3))


def wrap_config(folder, model_type):
    """Make the config the text part of a multimodal one."""
    text_config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({"model_type": model_type, "text_config": text_config}))
    return folder


def opened(folder):
    return Checkpoint(ModelOptions(str(folder)))


YARN = {"rope_type": "yarn", "factor": 8.0, "truncate": False, "original_max_position_embeddings": 128}
PHI4_MINI = {"rope_scaling": PHI4_ROPE, "partial_rotary_factor": 0.75, "sliding_window": 2048}
PHI4_MINI |= {"auto_map": {"AutoConfig": "configuration_phi3.Phi3Config"}}


@pytest.mark.parametrize(
    ("name", "saved", "published"),
    [
        ("gemma4_text small", ["per_layer_config"], {"global_head_dim": 32, "num_global_key_value_heads": None}),
        ("gemma4_text experts", ["per_layer_config"], {"global_head_dim": 32, "num_global_key_value_heads": 1}),
        ("gpt_oss", ["rope_parameters", "swiglu_alpha"], {"rope_theta": 500.0, "rope_scaling": YARN}),
        ("phi3 longrope", ["rope_parameters"], PHI4_MINI),
        ("ministral", [], {"model_type": "mistral"}),
    ],
)
def test_config_keys(name, saved, published, tmp_path):
    expected = answers(save_named(name, tmp_path))
    edit_config(tmp_path, saved, **published)
    assert answers(tmp_path) == expected


def test_layers_that_share_kv_ignore_their_own_projections(tmp_path):
    expected = answers(save_named("gemma4_text small", tmp_path))
    unused = {f"model.layers.3.self_attn.{name}.weight": torch.ones(48, 72) for name in ("k_proj", "v_proj")}
    edit_weights(tmp_path, lambda tensors: tensors | unused)
    assert answers(tmp_path) == expected


@pytest.mark.parametrize("size", [36, 72])
@pytest.mark.parametrize("transposed", [False, True])
def test_experts_fused_either_way_round_when_one_tensor_is_square(size, transposed, tmp_path):
    expected = answers(save_named("qwen3_moe", tmp_path, moe_intermediate_size=size))
    fused = reference_model(tmp_path).state_dict()
    assert "model.layers.0.mlp.experts.gate_up_proj" in fused
    fused = {
        name: (tensor.mT if transposed and tensor.dim() == 3 else tensor).clone() for name, tensor in fused.items()
    }
    edit_weights(tmp_path, lambda _: fused)
    assert answers(tmp_path) == expected


@pytest.mark.slow
def test_mistral_3_has_its_own_head_though_its_config_defaults_to_a_tied_one(tmp_path):
    expected = answers(save_named("ministral3", tmp_path))
    edit_config(tmp_path, ["tie_word_embeddings"])
    wrap_config(tmp_path, "mistral3")
    edit_weights(tmp_path, lambda tensors: {f"language_model.{name}": tensor for name, tensor in tensors.items()})
    assert open_engine(tmp_path).model.architecture.tied_head
    assert answers(tmp_path) == expected


def test_an_end_token_that_only_the_text_config_names(tmp_path):
    wrap_config(save_hybrid("qwen3_5_text", tmp_path, eos_token_id=BOS), "qwen3_5")
    (tmp_path / "generation_config.json").unlink()
    assert opened(tmp_path).end_tokens == {BOS, IM_END}


def test_tekken_json_is_passed_over_where_mistral_common_is_installed(tmp_path, monkeypatch):
    (save_named("mistral", tmp_path) / "tekken.json").write_text("{}")
    monkeypatch.setattr("transformers.integrations.mistral.tokenizer.is_mistral_common_available", lambda: True)
    monkeypatch.setitem(TOKENIZER_MAPPING_NAMES, "mistral", "MistralCommonBackend")
    assert opened(tmp_path).tokenizer.backend_tokenizer.token_to_id("<|im_end|>") == IM_END


@pytest.mark.slow
@pytest.mark.parametrize(("decoder", "words"), [("mistral", ["'The", "'"]), ("qwen3", ["'T", "he", "'"])])
def test_the_regex_of_mistral_small_3_is_mended(decoder, words, tmp_path):
    """transformers mends only a vocabulary as large as the real one."""
    wrap_config(save_named(decoder, tmp_path), "mistral3")
    tokenizer = Tokenizer(models.BPE({str(number): number for number in range(100_001)}, []))
    split = pre_tokenizers.Split(Regex(r"(?i:'t)|\p{L}+"), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    splitter = opened(tmp_path).tokenizer.backend_tokenizer.pre_tokenizer
    assert [word for word, _ in splitter.pre_tokenize_str("'The'")] == words
