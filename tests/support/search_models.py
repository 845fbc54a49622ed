"""Tiny random embedding models, rerankers and classifiers, in the layouts that such models are published in."""

import json
import string

import torch
from safetensors.torch import save_file
from tokenizers.processors import TemplateProcessing
from transformers import AutoConfig, AutoModel, BertTokenizer

from tests.support.checkpoints import byte_tokenizer

PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_letters, *string.punctuation, *string.digits]
PIECES += [f"##{letter}" for letter in string.ascii_letters]
MAX_LENGTH = 40
TEXTS = ["A cat sat.", "", " Where is the Kettle? ", "long words " * 30, "A cat sat.", "naïve 猫"]
PAIRS = [("who?", "A cat."), ("who?", "long words " * 30), ("a long query " * 9, "Cat"), ("x y z " * 9, "word " * 20)]
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
DECODER = {"num_key_value_heads": 1, "head_dim": 16, "max_position_embeddings": 512}
OWN_SETTINGS = {
    "distilbert": {"hidden_dim": 48},
    "modernbert": {"local_attention": 8, "bos_token_id": 2, "eos_token_id": 3, "cls_token_id": 2, "sep_token_id": 3},
    "mpnet": {"pad_token_id": 1},
    "qwen3": DECODER,
    "llama": DECODER,
    "gemma3_text": DECODER | {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]},
}


def word_pieces(has_token_types=True):
    names = ["input_ids", *(["token_type_ids"] if has_token_types else []), "attention_mask"]
    vocabulary = {piece: index for index, piece in enumerate(PIECES)}
    return BertTokenizer(vocabulary, do_lower_case=False, model_max_length=MAX_LENGTH, model_input_names=names)


def bytes_with_end():
    """Like Qwen3-Embedding's, it has a chat template that goes unused, and ends each text with its padding token."""
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"pad_token": "<|endoftext|>"})
    end = [("<|endoftext|>", tokenizer.pad_token_id)]
    processor = TemplateProcessing("$A <|endoftext|>", "$A $B <|endoftext|>", special_tokens=end)
    tokenizer.backend_tokenizer.post_processor, tokenizer.model_max_length = processor, MAX_LENGTH
    return tokenizer


def save_model(folder, model_type, kind=AutoModel, tokenizer=None, **settings):
    tokenizer = tokenizer or word_pieces(model_type == "bert")
    usual = {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id, "max_position_embeddings": 64}
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **SIZES | usual | OWN_SETTINGS.get(model_type, {}) | settings)
    model = kind.from_config(config)
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, mean=float("norm.weight" in name.lower()), std=0.25)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def add_modules(folder, *modules, transformer=None, **settings):
    """Writes the files of an older sentence-transformers. A module is its class's name, its config and its tensors."""
    listed = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (kind, config, tensors) in enumerate(modules, 1):
        listed.append({"path": (path := f"{index}_{kind}"), "type": f"sentence_transformers.models.{kind}"})
        if config:
            (folder / path).mkdir(exist_ok=True)
            (folder / path / "config.json").write_text(json.dumps(config))
        if tensors:
            save_file(tensors, folder / path / "model.safetensors")
    numbered = [{"idx": index, "name": str(index), **module} for index, module in enumerate(listed)]
    (folder / "modules.json").write_text(json.dumps(numbered))
    (folder / "config_sentence_transformers.json").write_text(json.dumps(settings))
    if transformer:
        (folder / "sentence_bert_config.json").write_text(json.dumps(transformer))
    return folder


def pooling(*flags, **settings):
    chosen = {"pooling_mode_mean_tokens": False} | {f"pooling_mode_{flag}": True for flag in flags}
    return "Pooling", {"word_embedding_dimension": SIZES["hidden_size"], **chosen, **settings}, None


def dense(inputs, outputs, activation="torch.nn.modules.activation.Tanh"):
    generator = torch.Generator().manual_seed(inputs + outputs)
    weight, bias = (torch.randn(shape, generator=generator) / 6 for shape in ((outputs, inputs), (outputs,)))
    config = {"in_features": inputs, "out_features": outputs, "bias": True, "activation_function": activation}
    return "Dense", config, {"linear.weight": weight, "linear.bias": bias}


NORMALIZE = ("Normalize", None, None)


def text_rows(texts=TEXTS):
    return [{"text": text} for text in texts]


def pair_rows(pairs=PAIRS):
    return [{"query": query, "document": document} for query, document in pairs]


def column(result, name):
    """A column of a job in which no row failed."""
    assert result.table["error"].drop_null().to_pylist() == []
    return result.table[name].to_pylist()


def unrounded(model):
    """A decoder's KV cache is float16 by default. An encoder has none."""
    return ["cache.dtype=float32"] * (AutoConfig.from_pretrained(model).model_type in ("qwen3", "llama"))
