"""Cuts a long text into pieces at natural boundaries, by a model's own token count."""

import re
from collections.abc import Callable, Iterator

from tokenizers import Encoding, Tokenizer

from pipeline.errors import RowError

# Characters for each token of a piece. Some tokenizers give no token for a run of spaces, however long it is.
FIRST_GUESS, MOST_CHARACTERS = 6, 48
SURROUNDINGS = 128  # characters on each side of a place that may decide whether it is a boundary
LEAST_SHARE = 0.25  # the least share of its limit that a piece fills, so a short line is not a piece
CLOSING = ".,;:!?)"
_HEADING = re.compile(r"^#{1,6} .*\s+", re.MULTILINE)  # in Markdown. It stays with the text under it
_WRAP = re.compile(r"(?<=[\w,])\r?\n(?=\w)")  # a line break inside a sentence, as in a PDF or an email
_SENTENCE_END = re.compile(r"[.!?]\s|。")
_WORD_START = re.compile(r"(?<=\s)\S")


class Splitter:
    """Splits a text. The tokenizer finds how far a piece may reach, and the library the best boundary before that.

    If it is given a whole text and a tokenizer, the library takes quadratic time on a text without line breaks.
    """

    def __init__(self, tokenizer: Tokenizer, overlap: int = 0) -> None:
        self._overlap = overlap
        self._tokenizer = Tokenizer.from_str(tokenizer.to_str())
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._tokenizer.encode_special_tokens = True  # a spelled special token is text, as it is in a prompt

    def spans(self, text: str, tokens: int, fits: Callable[[int, int], bool]) -> Iterator[tuple[int, int]]:
        """The start and end of each piece. Each has at most `tokens`, and `fits`. Raises `RowError`."""
        start = covered = 0
        last_letter = len(text.rstrip()) - 1
        while covered < len(text):
            # A piece may have more tokens alone, or in its prompt, than it has in the text. Then a shorter is tried.
            for reach in _from_the_last(self._reaches(text, start, tokens)):
                if covered < last_letter < reach < len(text):  # the last piece would be blank
                    reach = last_letter
                end = _boundary(text, max(covered, start + int((reach - start) * LEAST_SHARE)), reach)
                if end > covered and len(piece := self._encode(text[start:end])) <= tokens and fits(start, end):
                    break
            else:
                raise RowError(f"no piece fits at character {covered}, however short")
            yield start, end
            start, covered = start + self._overlap_start(text[start:end], piece), end

    def _reaches(self, text: str, start: int, tokens: int) -> list[int]:
        """Where a piece ends if it has one token, two, and so on up to `tokens`."""
        length = FIRST_GUESS * tokens
        while True:
            end = min(start + length, len(text))
            offsets = self._encode(text[start:end]).offsets
            if len(offsets) > tokens or end == len(text) or length >= MOST_CHARACTERS * tokens:
                return [*(start + first for first, _ in offsets[1 : tokens + 1]), end][:tokens]
            length *= 2

    def _overlap_start(self, piece: str, encoding: Encoding) -> int:
        """Where in a piece the next one starts: at the first word of its last `overlap` tokens, and past its middle."""
        if not (shared := min(self._overlap, len(encoding) // 2)):
            return len(piece)
        start = max(encoding.offsets[-shared - 1][1], 1)
        word = _WORD_START.search(piece, start)
        return word.start() if word else start

    def _encode(self, text: str) -> Encoding:
        try:
            return self._tokenizer.encode_batch([text], add_special_tokens=False)[0]  # it releases the GIL
        except (TypeError, UnicodeError):
            raise RowError("the text is not valid Unicode") from None


def _from_the_last(items: list[int]) -> Iterator[int]:
    """Yield items from the end backwards, in growing steps. No step is more than half of what is left."""
    left, step = len(items), 1
    while left:
        yield items[left - 1]
        left, step = left - min(step, (left + 1) // 2), 2 * step


def _boundary(text: str, least: int, most: int) -> int:
    """The best place to cut after `least` and up to `most`: between paragraphs, lines, sentences, words or letters."""
    from semantic_text_splitter import TextSplitter  # here, so that a job that splits nothing does without it

    if most == len(text) or most <= least:
        return most
    first = max(least - SURROUNDINGS, 0)
    stretch = text[first : most + SURROUNDINGS].encode(errors="replace").decode()
    stretch = _HEADING.sub(_without_breaks, stretch)
    if _SENTENCE_END.search(text, least, most):  # which is a better place than the end of a wrapped line
        stretch = _WRAP.sub(_without_breaks, stretch)
    end = least + len(TextSplitter(most - least, trim=False).chunks(stretch[least - first :])[0])
    if text[end] in CLOSING and (space := text.rfind(" ", least, end)) > least:  # it belongs to the word before it
        end = space
    return most - len(text[end:most].lstrip())  # the spaces after a boundary go with the piece before it


def _without_breaks(match: re.Match[str]) -> str:
    return re.sub(r"\s", " ", match[0])
