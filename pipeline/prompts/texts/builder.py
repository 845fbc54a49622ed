"""Builds the prompt of a row's text or pair of texts: the same token ids that sentence-transformers would."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from tokenizers import Tokenizer, normalizers

from pipeline.core.options import PromptOptions
from pipeline.errors import Refusal, RowError
from pipeline.models.loading.checkpoint import Checkpoint
from pipeline.prompts.builder import MapRows, Prompts
from pipeline.prompts.columns.layouts import cell_text
from pipeline.prompts.templates.row_template import Template
from pipeline.prompts.texts.format import TextFormat
from pipeline.prompts.texts.frame import Frame, longest_first
from pipeline.prompts.tokenized_prompt import Cells, TokenizedPrompt, TooLong
from pipeline.prompts.tokenizing.prompt_encoder import MAX_LENGTH, common_prefix_length
from pipeline.prompts.tokenizing.special_tokens import SpecialTokens
from pipeline.prompts.truncation import Edit

CHARACTERS_AT_ONCE = 2**18  # the tokenizer takes about a hundred bytes for each token of a batch
MIN_CHARACTERS = 2**14  # at least this much of a text is read, however few tokens are kept


class _Texts(NamedTuple):
    """What the tokenizer is given for one row."""

    texts: list[str]
    is_clipped: bool


class TextPrompts(Prompts):
    def __init__(
        self, format: TextFormat, options: PromptOptions, checkpoint: Checkpoint, columns: Sequence[str]
    ) -> None:
        self._format, self._room, sources = format, format.max_length, format.sources
        self._tokenizer = checkpoint.tokenizer.backend_tokenizer
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        if format.lowercases:
            self._tokenizer = _lowercasing(self._tokenizer)
        self._special = SpecialTokens(self._tokenizer)
        trust: Edit = str if options.special_tokens else self._special.trust
        self._escape: Edit = str if options.special_tokens else self._special.escape
        self._frame = Frame(checkpoint.tokenizer, len(sources))
        self._keeps_end = checkpoint.tokenizer.truncation_side == "left"
        self._vocabulary_size = checkpoint.architecture.vocabulary_size
        self._max_characters = max(MAX_LENGTH * self._room, MIN_CHARACTERS)

        self._readers = [
            Template(source.text, source.option, columns, trust) if source.is_template else source for source in sources
        ]
        templates = [reader for reader in self._readers if isinstance(reader, Template)]
        used = {source.text for source in sources if not source.is_template}
        used |= {column for template in templates for column in template.columns}
        self.columns = [column for column in columns if column in used]
        self.reads_whole_row = any(template.reads_whole_row for template in templates)
        self.source = " ".join(source.text for source in sources if source.is_template) or None
        self.column = " ".join(source.text for source in sources if not source.is_template) or None
        if (fixed := self._length(self._encode(self._framed([""] * len(sources))))) + len(sources) > self._room:
            raise Refusal(
                f"A prompt of {self._room} tokens has no room for a text, since the model's special tokens and "
                f"instruction take {fixed}. Raise prompt.max_length."
            )

    def build(self, cells: Cells) -> TokenizedPrompt:
        if isinstance(prompt := self.build_all([cells])[0], RowError):
            raise prompt
        return prompt

    def build_all(self, rows: Sequence[Cells], map_rows: MapRows = map) -> list[TokenizedPrompt | RowError]:
        prompts, waiting, characters = list[TokenizedPrompt | RowError](), list[_Texts | RowError](), 0
        for cells in rows:
            try:
                waiting.append(row := self._read(cells))
                characters += sum(map(len, row.texts))
            except RowError as error:
                waiting.append(error)
            if characters > CHARACTERS_AT_ONCE:
                prompts += self._tokenize(waiting)
                waiting, characters = [], 0
        return prompts + self._tokenize(waiting)

    def _read(self, cells: Cells) -> _Texts:
        limit = self._max_characters
        texts = [
            reader.render(cells)
            if isinstance(reader, Template)
            else cell_text(cells.get(reader.text), reader.text, reader.option)
            for reader in self._readers
        ]
        if is_clipped := max(map(len, texts)) > limit:
            if not self._format.truncates:
                raise TooLong(f"the text is past the limit of {limit:,} characters")
            texts = [text[-limit:] if self._keeps_end else text[:limit] for text in texts]
        try:
            "".join(texts).encode()
        except UnicodeError:
            raise RowError("the text is not valid Unicode") from None
        return _Texts(self._framed(list(map(self._escape, texts))), is_clipped)

    def _framed(self, texts: list[str]) -> list[str]:
        format = self._format
        return [format.chat(texts)] if format.chat else [format.prefix + texts[0], *texts[1:]]

    def _length(self, texts: list[list[int]]) -> int:
        """The length of the whole prompt. A chat template has already written its own special tokens."""
        return sum(map(len, texts)) + (0 if self._format.chat else self._frame.num_tokens)

    def _encode(self, texts: list[str]) -> list[list[int]]:
        """The ids of each text, with no special token added."""
        escaped = {at: text for at, text in enumerate(texts) if self._special.is_escaped(text)}
        plain = ["" if at in escaped else text for at, text in enumerate(texts)] if escaped else texts
        encodings = self._tokenizer.encode_batch_fast(plain, add_special_tokens=False)
        for at, text in escaped.items():
            encodings[at] = self._special.tokenizer_for_escaped.encode(text, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def _tokenize(self, rows: list[_Texts | RowError]) -> list[TokenizedPrompt | RowError]:
        encoded = iter(self._encode([text for row in rows if isinstance(row, _Texts) for text in row.texts]))
        return [
            row if isinstance(row, RowError) else self._prompt([next(encoded) for _ in row.texts], row.is_clipped)
            for row in rows
        ]

    def _prompt(self, texts: list[list[int]], is_clipped: bool) -> TokenizedPrompt | RowError:
        length = self._length(texts)
        if length > self._room:
            if not self._format.truncates:
                return TooLong(f"the prompt has {length} tokens, and the model takes {self._room}", length)
            texts = self._cut(texts)
        ids, types = (texts[0], b"") if self._format.chat else self._frame.around(texts)
        if not ids:
            return RowError("the prompt is empty")
        if max(ids) >= self._vocabulary_size:
            return RowError(f"the tokenizer gave token {max(ids)}, which the model does not have")
        return TokenizedPrompt(ids, truncated=is_clipped or length > self._room, token_types=types)

    def _cut(self, texts: list[list[int]]) -> list[list[int]]:
        if self._format.chat:
            return [texts[0][: self._room - len(self._chat_ending)] + self._chat_ending]
        kept = zip(texts, longest_first(list(map(len, texts)), self._room - self._frame.num_tokens), strict=True)
        return [ids[len(ids) - count :] if self._keeps_end else ids[:count] for ids, count in kept]

    @cached_property
    def _chat_ending(self) -> list[int]:
        """The tokens after the last text. A cut must keep them, since the model answers at the last."""
        one, other = (self._encode(self._framed([text] * len(self._readers)))[0] for text in ("0", "1"))
        return one[len(one) - common_prefix_length(one[::-1], other[::-1]) :]


def _lowercasing(tokenizer: Tokenizer) -> Tokenizer:
    """A copy that lowers the text once it has found the special tokens, so that `[SEP]` in a template stays one."""
    copy = Tokenizer.from_str(tokenizer.to_str())
    own = [] if copy.normalizer is None else [copy.normalizer]
    copy.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
    return copy
