"""Tiny random checkpoints. Their weights are large, so that a wrong detail moves the logits far."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTROL_TOKENS = ["<s>", "<|im_start|>", "<|im_end|>", "<image>"]
BOS, IM_START, IM_END, IMAGE = range(256, 260)
VOCABULARY = 263
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def byte_tokenizer(chat_template=CHAT_TEMPLATE, adds_bos=False):
    vocabulary = {letter: index for index, letter in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(CONTROL_TOKENS)
    if adds_bos:
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="<|im_end|>", chat_template=chat_template
    )


def save_tiny(folder, model_type="llama", dtype=torch.float32, tokenizer=None, shard_size="1GB", **settings):
    sizes = {
        "vocab_size": VOCABULARY,
        "hidden_size": 72,
        "intermediate_size": 100,
        "num_hidden_layers": 3,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 24,
        "max_position_embeddings": 1024,
        "bos_token_id": BOS,
        "eos_token_id": IM_END,
    }
    torch.manual_seed(0)
    given = {key: value for key, value in (sizes | settings).items() if key not in sizes or value is not None}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **given))
    routing_biases = [(name, buffer) for name, buffer in model.named_buffers() if "score_correction" in name]
    for name, parameter in [*model.named_parameters(), *routing_biases]:
        torch.nn.init.normal_(parameter, mean=float("norm" in name or "ln_" in name), std=0.2)
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            torch.nn.init.uniform_(buffer, 0.5, 1.5)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    (tokenizer or byte_tokenizer()).save_pretrained(folder)
    return folder


def reference_model(path):
    model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32, attn_implementation="eager")
    for layer in model.model.layers if model.config.model_type == "gpt_oss" else ():
        layer.mlp.experts.limit = getattr(model.config, "swiglu_limit", 7.0)  # transformers 5.17 ignores the config's
    return model


@torch.inference_mode()
def reference_logprobs(model, prompt, generated):
    """transformers' distribution at each generated position."""
    logits = model(torch.tensor([prompt + generated[:-1]]), logits_to_keep=len(generated), use_cache=False).logits[
        0, -len(generated) :
    ]
    return logits.log_softmax(-1)
