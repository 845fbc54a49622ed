"""What a GGUF file leaves out of its model's tokenizer. It only names the kind, and the pre-tokenizer.

The settings are those of the models' own tokenizers, which llama.cpp sometimes only approximates.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken

from pipeline.errors import Refusal

CONTRACTIONS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD, SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
UPPER, LOWER = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}", r"\p{Ll}\p{Lm}\p{Lo}\p{M}"
DIGIT, THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
CASED_LETTERS = (  # as DeepSeek lists them
    "A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373\u0376"
    "\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f\u0531-"
    "\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a"
    "\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4"
    "\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc"
    "\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f"
    "\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b"
    "\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a"
    "\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2"
    "\U000118a0-\U000118df\U0001e900-\U0001e943"
)
DEEPSEEK_PUNCTUATION = "[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]"
DEEPSEEK_WORDS = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + SPACES

CONTROL_TOKEN = re.compile(r"<\|\w+\|>|<(?:start|end)_of_(?:turn|image)>")
END_TOKENS = {
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>", "<|return|>"),
    *("<|call|>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<end_of_utterance>", "<eos>", "</s>", "<EOT>"),
    *("▁<EOT>", "[EOT]", "[EOS]", "<\uff5cend▁of▁sentence\uff5c>"),
    *("<|fim_pad|>", "<fim_pad>", "<|repo_name|>", "<reponame>", "<|file_sep|>"),  # these end a file of code
}


@dataclass(frozen=True)
class Scheme:
    splits: tuple[str, ...] | None = None  # the patterns that cut text into words, in turn. None for SentencePiece
    ignores_merges: bool = False  # for a word that is a token
    is_nfc: bool = False
    adds_bos: bool = False  # unless the file says
    needs_bos: bool = False  # whatever the file says
    user_defined: re.Pattern[str] | None = None  # the pieces that are matched whole, before any merges
    lists_merges: bool = True  # or else they follow from the pieces' scores
    # Which stretches of text get a space in front, unless they have one: "first", "always" or "never".
    # With "regardless", each gets one even so.
    prefix: str = "never"
    all_added_are_special: bool = False
    stripped_sides: tuple[bool, bool] = (False, False)  # where an added token takes the whitespace beside it

    def type_of(self, token: str, stated: int) -> int:
        """Older converters, and some makers' own, leave a chat's tags and other added tokens unmarked."""
        if CONTROL_TOKEN.fullmatch(token):
            return TokenType.CONTROL
        if stated == TokenType.NORMAL and self.user_defined and self.user_defined.fullmatch(token):
            return TokenType.USER_DEFINED
        return stated

    def is_special(self, token: str, is_control: bool) -> bool:
        """llama.cpp's converter marks Gemma's thousands of spare tokens as control tokens, which they are not."""
        return self.all_added_are_special or (is_control and not token.startswith("<unused"))

    def strips(self, token: str) -> tuple[bool, bool]:
        is_exempt = token in ("<unk>", "<s>", "<|endoftext|>", "<|endofprompt|>") and not all(self.stripped_sides)
        return (False, False) if is_exempt else self.stripped_sides


def _words(numbers: str, marks: str = "") -> tuple[str]:
    """GPT-4's pattern. With `marks`, combining marks belong to words."""
    return (rf"{CONTRACTIONS}|{LEAD}[\p{{L}}{marks}]+|{numbers}| ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*|{SPACES}",)


def _cased_words(numbers: str, ending: str = "", limit: str = "", after_signs: str = "/") -> str:
    """GPT-4o's pattern, in which a capital starts a word."""
    upper, lower = f"[{UPPER}{limit}]", f"[{LOWER}{limit}]"
    words = f"{LEAD}{upper}*{lower}+{ending}|{LEAD}{upper}+{lower}*{ending}"
    return rf"{words}|{numbers}| ?[^\s\p{{L}}\p{{N}}]+[\r\n{after_signs}]*|{SPACES}"


LLAMA3 = Scheme(_words(THREE_DIGITS), ignores_merges=True)
TEKKEN = Scheme((_cased_words(DIGIT),), ignores_merges=True, adds_bos=True)
GEMMA = Scheme(adds_bos=True, lists_merges=False, user_defined=re.compile(r"</?[a-z]\w*>|▁▁+|\n+|\t+"))
GEMMA4 = Scheme(needs_bos=True, all_added_are_special=True)  # its first files say that it takes no BOS
SENTENCEPIECE = Scheme(adds_bos=True, lists_merges=False, prefix="first")
KIMI = r"\p{Han}+|" + _cased_words(THREE_DIGITS, f"{CONTRACTIONS}?", r"&&[^\p{Han}]", after_signs="")
_SCHEMES = {
    ("gpt-2", "phi-2", "gigachat", "mellum", "granite-docling"): Scheme((GPT2,)),
    # Its tokenizer.json also sets digits apart. transformers leaves that step out, and a model has the same ids here
    # whichever format holds it. The two differ only where several spaces or line breaks come before a digit.
    ("smollm",): Scheme((GPT2,)),
    ("starcoder", "refact"): Scheme((DIGIT, GPT2)),
    ("llama-bpe", "llama3", "llama-v3", "lfm2"): replace(LLAMA3, adds_bos=True),
    ("smaug-bpe", "glm4"): LLAMA3,
    ("dbrx",): Scheme(_words(THREE_DIGITS)),
    ("qwen2", "deepseek-r1-qwen"): Scheme(_words(DIGIT), is_nfc=True),
    ("qwen35",): Scheme(_words(DIGIT, marks=r"\p{M}"), is_nfc=True),
    ("gpt-4o", "llama4"): Scheme((_cased_words(THREE_DIGITS, f"{CONTRACTIONS}?"),), ignores_merges=True),
    ("tekken", "pixtral"): TEKKEN,
    ("tekken-num3",): replace(TEKKEN, splits=(_cased_words(r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"),)),
    ("deepseek-llm",): Scheme(
        (r"[\r\n]", rf"\s?[{CASED_LETTERS}]+", rf"\s?{DEEPSEEK_PUNCTUATION}+", r"\s+$", CJK, DIGIT)
    ),
    ("deepseek-coder",): Scheme((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", CJK, DIGIT)),
    ("deepseek-v3",): Scheme((THREE_DIGITS, "[\u4e00-\u9fa5\u3040-\u30ff]+", DEEPSEEK_WORDS)),
    ("kimi-k2",): Scheme((KIMI,), ignores_merges=True),
}
PRE_TOKENIZERS = {name: scheme for names, scheme in _SCHEMES.items() for name in names}


def scheme_of(metadata: Mapping[str, Any]) -> Scheme:
    kind, pre = metadata.get("tokenizer.ggml.model"), metadata.get("tokenizer.ggml.pre", "default")
    architecture, tokens = metadata.get("general.architecture"), metadata.get("tokenizer.ggml.tokens", ())
    if "gemma4" in (kind, pre):
        return GEMMA4
    if kind == "llama" and architecture in ("gemma2", "gemma3"):
        return GEMMA
    if kind == "llama":
        is_phi3 = "<|placeholder1|>" in tokens  # some files call it a Llama
        return replace(SENTENCEPIECE, prefix="regardless", stripped_sides=(False, True)) if is_phi3 else SENTENCEPIECE
    if kind != "gpt2":
        raise Refusal(f"The GGUF file's tokenizer is of the kind {kind!r}, and only gpt2, llama and gemma4 are read.")
    if pre == "default":  # the first files of Llama 3 and of Qwen1.5 are older than the key
        pre = "llama-bpe" if "<|start_header_id|>" in tokens else "qwen2" if architecture == "qwen2" else pre
    if pre not in PRE_TOKENIZERS:
        fault = "names no pre-tokenizer" if pre == "default" else f"has the pre-tokenizer {pre!r}"
        raise Refusal(
            f"The GGUF file {fault}, so its prompts cannot be split into words as the model expects. Those that are "
            f"known are {', '.join(sorted(PRE_TOKENIZERS))}. Use a newer conversion, or the model's safetensors."
        )
    if architecture == "phi3":  # Phi-4 has the first of these, and Phi-4-mini the other
        return replace(PRE_TOKENIZERS[pre], stripped_sides=(True, True) if pre == "dbrx" else (False, True))
    return PRE_TOKENIZERS[pre]


def named_end_tokens(added: Mapping[int, AddedToken]) -> set[int]:
    """The added tokens that end a sequence, going by their text."""
    # Gemma has HTML's `</s>` as an ordinary token.
    ends = {token.content: id for id, token in added.items() if token.special or token.content != "</s>"}
    if {"<|return|>", "<|call|>"} <= ends.keys():  # in gpt-oss's format, a reply goes on after one message's end
        ends.pop("<|end|>", None)
    return {id for text, id in ends.items() if text in END_TOKENS}
