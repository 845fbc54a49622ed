"""Real chat templates, as the trl package ships them, on tokenizers that have their tags as tokens."""

import re
from importlib.metadata import distribution

from tests.support.checkpoints import byte_tokenizer, save_tiny

# Real tokenizers have these as ordinary added tokens, and the other tags as control tokens.
_ORDINARY = re.compile(r"</?(?:think|tool_call|tool_response|arg_key|arg_value)>")
_CONTROL = re.compile(
    r"<[|\uff5c][^<>\s]*[|\uff5c]>|<\|\w+>|<\w+\|>|<(?:start|end)_of_turn>|\[/?(?:INST|THINK|TOOL_CALLS|ARGS)\]"
)
_ENDS = ("<|return|>", "<turn|>", "<|eot_id|>", "<end_of_turn>", "<|END_OF_TURN_TOKEN|>", "<|im_end|>")


def template_source(name):
    return distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text(encoding="utf-8")


def tokenizer_for(name, tokenizer=None):
    """A byte tokenizer, or the one given, with this template."""
    source, tokenizer = template_source(name), tokenizer or byte_tokenizer()
    more = ["<|constrain|>"] if name == "gptoss" else []
    tokenizer.add_special_tokens({"extra_special_tokens": sorted({*_CONTROL.findall(source), *more})})
    tokenizer.add_tokens(sorted(set(_ORDINARY.findall(source))))
    tokenizer.eos_token = next((end for end in _ENDS if end in source), "<|im_end|>")
    tokenizer.chat_template = source
    return tokenizer


def save_with_template(folder, name, tokenizer=None):
    tokenizer = tokenizer_for(name, tokenizer)
    sizes = {"hidden_size": 24, "intermediate_size": 24, "num_hidden_layers": 1, "max_position_embeddings": 8192}
    return save_tiny(
        folder, tokenizer=tokenizer, vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **sizes
    )


class Script:
    """A logit processor that makes a model want to write these tokens, and then the last of them for ever."""

    def __init__(self, tokens):
        self._tokens, self._start = tokens, None

    def __call__(self, input_ids, scores):
        self._start = input_ids.shape[1] if self._start is None else self._start
        scores[0, self._tokens[min(input_ids.shape[1] - self._start, len(self._tokens) - 1)]] += 1000
        return scores


def saying(tokenizer, text):
    """The option that makes a model write `text` and end its turn."""
    tokens = [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]
    return f"sampling.processors=[{{_target_:tests.support.templates.Script,tokens:{tokens}}}]"
