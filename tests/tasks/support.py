"""Tokenizers of each kind, and stand-ins for a model that drive a spec as the engine does."""

import json
import random
from itertools import compress, count

import pyarrow as pa
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import AutoConfig, PreTrainedTokenizerFast

from pipeline.core.masks import unpacked
from pipeline.core.options import ModelOptions, PromptOptions, SamplingOptions
from pipeline.engine.params import Prompt
from pipeline.engine.request import Request
from pipeline.models.loading.checkpoint import Checkpoint
from pipeline.prompts.chat.formatter import Chat
from pipeline.tasks.constraints.grammar_cache import GrammarCache
from pipeline.tasks.decoding.generation import Generation
from tests.support.checkpoints import CHAT_TEMPLATE, CONTROL_TOKENS

TEXT, WHOLE, FLAG = {"type": "string"}, {"type": "integer"}, {"type": "boolean"}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def _merges(words):
    return [(word[:end], word[end]) for word in words for end in range(1, len(word))]


def _tokenizer(letters, words, **settings):
    merges = list(dict.fromkeys(_merges(words)))
    names = [*letters, *(left + right for left, right in merges)]
    return Tokenizer(models.BPE({name: id for id, name in enumerate(names)}, merges, **settings))


def byte_level(words=()):
    tokenizer = _tokenizer(sorted(pre_tokenizers.ByteLevel.alphabet()), words)
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def sentencepiece(words=("▁{", "▁a", '":')):
    letters = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", *map(chr, range(33, 127))]
    tokenizer = _tokenizer(letters, words, byte_fallback=True)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)
    tokenizer.decoder = decoders.Sequence(list(steps))
    return tokenizer


def describe(folder, tokenizer, template=CHAT_TEMPLATE):
    """A checkpoint without weights. It has two end tokens, and more rows than its tokenizer."""
    tokenizer.add_special_tokens(CONTROL_TOKENS)
    fast = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|im_end|>", chat_template=template)
    fast.save_pretrained(folder)
    sizes = {"vocab_size": len(fast) + 3, "eos_token_id": tokenizer.token_to_id("<s>")}
    AutoConfig.for_model("llama", **sizes).save_pretrained(folder)
    return Checkpoint(ModelOptions(str(folder)))


def encode(checkpoint, text):
    return checkpoint.tokenizer.encode(text, add_special_tokens=False)


class Asking:
    def __init__(self, checkpoint, columns=(), prompt=None, **sampling):
        self.checkpoint, self.chat = checkpoint, Chat(PromptOptions(**prompt or {}), checkpoint)
        options = SamplingOptions(**sampling)
        grammars = GrammarCache(checkpoint, options.json_whitespace or "natural")
        self.generation = Generation(options, checkpoint, columns, self.chat, self.chat.may_call, grammars)
        self.types = {field.name: field.type for field in self.generation.fields}

    def spec_for(self, cells, prompt, sampling=None):
        return self.generation.spec_for(cells, prompt, self.chat.defaults, sampling)

    def answer(self, choose, prompt="", cells=None):
        """`choose` takes the tokens so far and the allowed ones. The values are returned as Arrow holds them."""
        spec = self.spec_for(cells or {}, encode(self.checkpoint, prompt))
        constraint = spec.constraints.constraint and spec.constraints.constraint()
        stop, size = spec.output.stop_conditions, self.checkpoint.architecture.vocabulary_size
        request = Request(Prompt(()), spec.sampling, stop)
        tokens, due = request.tokens, []
        while not request.finish_reason:
            due = due or (constraint.forced() if constraint else [])
            if due:
                tokens.append(due.pop(0))
            else:
                mask = unpacked(bytes(constraint.allowed()) if constraint else b"", size).tolist()
                tokens.append(choose(tokens, list(compress(count(), mask))))
                if constraint:
                    constraint.accept(tokens[-1])
            if tokens[-1] in stop.end_tokens or (stop.reached_stop and stop.reached_stop(tokens)):
                request.finish_reason = "stop"
            elif len(tokens) == spec.sampling.max_tokens:
                request.finish_reason = "length"
        values = self.generation.values(spec, request)
        return values | {name: pa.array([values[name]], kind)[0].as_py() for name, kind in self.types.items()}

    def saying(self, text, prompt="", cells=None):
        """The answer of a model that wants to write `text` and end. It raises `Forbidden` if it may not."""
        wanted = encode(self.checkpoint, text + self.checkpoint.tokenizer.eos_token)

        def choose(tokens, allowed):
            if tokens != wanted[: len(tokens)] or wanted[len(tokens)] not in allowed:
                raise Forbidden
            return wanted[len(tokens)]

        values = self.answer(choose, prompt, cells)
        if values["generated_tokens"] != wanted[: values["num_generated_tokens"]]:
            raise Forbidden
        return values

    def at_random(self, seed, prompt=""):
        rng = random.Random(seed)
        return self.answer(lambda _, allowed: rng.choice(allowed), prompt)


class Forbidden(Exception):
    pass


def compact(value):
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)
