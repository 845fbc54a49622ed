"""Tiny random encoders of each family, and what transformers computes with them."""

import random

import torch
from transformers import AutoConfig, AutoModel

from pipeline.engine.params import EmbedParams, Prompt
from tests.support.checkpoints import VOCABULARY, byte_tokenizer

CONTEXT = 600  # more than one slice of queries
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 60, "num_hidden_layers": 3, "num_attention_heads": 3}
BERT = SIZES | {"intermediate_size": 100, "max_position_embeddings": CONTEXT, "layer_norm_eps": 1e-2}
ROBERTA = BERT | {"max_position_embeddings": CONTEXT + 2, "type_vocab_size": 1}
SPECIAL = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"], 0)
MODERN = SIZES | SPECIAL | {"intermediate_size": 100, "max_position_embeddings": CONTEXT}
ENCODERS = {
    "bert": BERT,
    "bert relu": BERT | {"hidden_act": "relu"},
    "bert gelu_new": BERT | {"hidden_act": "gelu_new"},
    "roberta": ROBERTA,
    "xlm-roberta": ROBERTA,
    "camembert": ROBERTA | {"max_position_embeddings": CONTEXT + 1, "pad_token_id": 0},
    "distilbert": SIZES | {"hidden_dim": 100, "max_position_embeddings": CONTEXT},
    "mpnet": BERT | {"max_position_embeddings": CONTEXT + 2},
    "modernbert": MODERN | {"local_attention": 10, "global_attn_every_n_layers": 2, "norm_eps": 1e-2},
    "modernbert biased": MODERN
    | {"norm_bias": True, "attention_bias": True, "mlp_bias": True, "hidden_activation": "silu"},
    "gemma3_text": MODERN
    | {
        "use_bidirectional_attention": True,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 24,
        "query_pre_attn_scalar": 17,
        "sliding_window": 12,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    },
}


def save_encoder(folder, name, auto_class=AutoModel, **settings):
    """Its weights are large, so that a wrong detail moves the states far."""
    torch.manual_seed(0)
    model = auto_class.from_config(AutoConfig.for_model(name.split()[0], **ENCODERS[name] | settings))
    for module, parameter in model.named_parameters():
        is_scale = "norm" in module.lower() and module.endswith("weight")
        torch.nn.init.normal_(parameter, mean=float(is_scale), std=1 if "attention_bias" in module else 0.2)
    model.save_pretrained(folder)
    byte_tokenizer(chat_template=None).save_pretrained(folder)
    return folder


def texts_of(*lengths):
    """Random prompts. Some tokens are RoBERTa's padding, which its positions do not count."""
    rng = random.Random(0)
    return [Prompt(rng.choices([0, 1, *range(2, 256, 8)], k=length)) for length in lengths]


@torch.inference_mode()
def reference_states(path, prompts):
    model, states = AutoModel.from_pretrained(path, dtype=torch.float32, attn_implementation="eager"), []
    for prompt in prompts:
        types = {"token_type_ids": torch.tensor([list(prompt.token_types)])} if prompt.token_types else {}
        states.append(model(torch.tensor([prompt.token_list]), **types).last_hidden_state[0])
    return states


def embed(engine, prompts, params=None):
    """Each prompt's vector, or else its error. `params` is a list with an entry for each, and by default the mean."""
    asked = params or [EmbedParams("mean")] * len(prompts)
    ids, found = [engine.add_request(*request) for request in zip(prompts, asked, strict=True)], {}
    while engine.busy:
        found |= {output.request_id: output.samples[0].error or output.values for output in engine.step()}
    return [found[request_id] for request_id in ids]
