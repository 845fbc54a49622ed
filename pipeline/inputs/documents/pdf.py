"""The text layer of a PDF, in the order that the file draws it, with what is typed into its forms."""

import ctypes
import math
import re
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import pairwise
from typing import Any, NamedTuple

from pypdfium2 import PdfiumError, raw

from pipeline.errors import RowError
from pipeline.media.pdf import form_of, open_pdf
from pipeline.models.families import PRESET_FOR

MAX_PAGES = 5000
MAX_CHARACTERS = 32 * 2**20
STAMP_CHARACTERS = 100  # a scanned page may have this much text: its number, or the name of the scanner
UNREAD_PAGE = "[Page {} has no text layer, and was not read.]"
BROKEN_WORD = "\x02"  # PDFium's mark for a hyphen at the end of a line
WAY_OUT = f"Show the pages to a vision model, with dataset.format=media and a model such as model={PRESET_FOR['image']}"
_HALVES = re.compile(rf"\b(\w+){BROKEN_WORD}(\w+)")
_NO_LETTER = re.compile("[\0\1\3-\x08\x0e-\x1f\ue000-\uf8ff\ufffd]")  # what a font without a map to Unicode gives


class _Line(NamedTuple):
    """Its place is in points, with `y` rising."""

    text: str
    x: float
    y: float
    size: float


def pdf_text(data: bytes) -> tuple[str, list[int]]:
    """The text, and the numbers of the pages that show something that could not be read. The text marks those."""
    pages, unread, size, has_text = [], [], 0, False
    try:
        with open_pdf(data) as document:
            if len(document) > MAX_PAGES:
                raise RowError(f"it has {len(document):,} pages, and the limit is {MAX_PAGES:,}")
            if document.get_formtype() == raw.FORMTYPE_XFA_FULL:  # its pages only ask for another viewer
                raise RowError("it is an XFA form, which only Adobe's programs show. Print it to PDF from one")
            for index in range(len(document)):
                text, is_whole = _page_text(document, index)
                has_text = has_text or (is_whole and bool(text))
                if not is_whole:
                    unread.append(index + 1)
                pages += [text, "" if is_whole else UNREAD_PAGE.format(index + 1)]
                if (size := size + len(text)) > MAX_CHARACTERS:
                    raise RowError(f"it has more than {MAX_CHARACTERS:,} characters")
    except PdfiumError as error:
        if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
            raise RowError("it is encrypted. Save a copy without a password") from None
        raise RowError("it is damaged, or is no PDF") from None
    if not has_text:
        raise RowError(f"it has no text layer, or only a few words over a picture. {WAY_OUT}")
    return _rejoin_words("\n\n".join(filter(None, pages))), unread


def _page_text(document: Any, index: int) -> tuple[str, bool]:
    """The page's text, and whether that is what the page says."""
    try:
        with closing(document[index]) as page, closing(page.get_textpage()) as layer:
            text = _paragraphs(list(_lines(layer)))
            if 2 * len(_NO_LETTER.findall(text)) > len("".join(text.split())):
                return "", False
            is_whole = len(text) > STAMP_CHARACTERS or not (_is_scan(page) if text else raw.FPDFPage_CountObjects(page))
            text = "\n\n".join(filter(None, [text, "\n".join(_typed_in(page))]))
            return _NO_LETTER.sub("\ufffd", text.replace("\uf0b7", "•")), is_whole  # Word's bullet, in the font Symbol
    except PdfiumError:
        return "", False


def _lines(layer: Any) -> Iterator[_Line]:
    # One by one, since the text that PDFium gives whole leaves characters out, and its indices then differ.
    codes = (raw.FPDFText_GetUnicode(layer.raw, index) for index in range(layer.count_chars()))
    characters = "".join(chr(code) if code <= 0x10FFFF else "\ufffd" for code in codes)
    for line in re.finditer(f"\\S[^\r\n{BROKEN_WORD}]*{BROKEN_WORD}?", characters):
        text = line[0].rstrip()
        for digit in reversed(list(re.finditer(r"(?<=\d)[-\u2212]?\d", text))):
            if _is_raised(layer, line.start() + digit.start()):  # or 10 squared would read as 102
                text = f"{text[: digit.start()]}^{text[digit.start() :]}"
        yield _Line(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"), *_place(layer, line.start()))


def _place(layer: Any, index: int) -> tuple[float, float, float]:
    """A character's x, y and size. They are measured along its line, for a page that lies on its side."""
    x, y, matrix = ctypes.c_double(), ctypes.c_double(), raw.FS_MATRIX()
    raw.FPDFText_GetCharOrigin(layer.raw, index, x, y)
    raw.FPDFText_GetMatrix(layer.raw, index, matrix)
    size = abs(raw.FPDFText_GetFontSize(layer.raw, index)) * math.hypot(matrix.c, matrix.d)
    angle = math.atan2(matrix.b, matrix.a)
    cos, sin = math.cos(angle), math.sin(angle)
    return x.value * cos + y.value * sin, y.value * cos - x.value * sin, size or 1.0


def _is_raised(layer: Any, index: int) -> bool:
    if raw.FPDFText_GetFontSize(layer.raw, index) == raw.FPDFText_GetFontSize(layer.raw, index - 1) != 1:
        return False  # a fast path, for pages of figures. Some programs set all type at size 1, and scale it
    (_, base, base_size), (_, y, size) = _place(layer, index - 1), _place(layer, index)
    return size < 0.9 * base_size and y - base > 0.2 * base_size


def _paragraphs(lines: list[_Line]) -> str:
    """The lines, with a blank one where a wider gap, another size of type or an indent begins a paragraph."""
    steps = sorted(step for above, line in pairwise(lines) if (step := (above.y - line.y) / line.size) > 0.9)
    usual = min(steps[len(steps) // 4], 2.4) if len(steps) > 2 else 1.3  # in ems; double spacing is the widest
    pieces = [line.text for line in lines[:1]]
    for above, line in pairwise(lines):
        step, indent = (above.y - line.y) / line.size, (line.x - above.x) / line.size
        ends_sentence = bool(re.search(r"[.!?:。]\W{0,2}$", above.text[-3:]))
        if above.text.endswith(BROKEN_WORD):
            gap = ""
        elif abs(step) < 0.7:  # a superscript, or the next cell of a table
            gap = " "
        elif step < 0:  # the next column
            gap = "\n" if line.text[0].islower() and not ends_sentence else "\n\n"
        else:
            is_new = (
                step > 1.2 * usual or abs(above.size / line.size - 1) > 0.15 or (ends_sentence and 0.8 < indent < 5)
            )
            gap = "\n\n" if is_new else "\n"
        pieces += [gap, line.text]
    return "".join(pieces)


def _rejoin_words(text: str) -> str:
    """Join each word that is split over two lines. The document's other words tell whether its hyphen belongs to it."""
    if BROKEN_WORD not in text:
        return text
    words = set(re.findall(r"\w+", _HALVES.sub("", text).lower()))
    # Browsers and word processors mostly split a word only at a hyphen of its own.
    splits_syllables = any((start + end).lower() in words for start, end in _HALVES.findall(text))

    def rejoined(halves: re.Match[str]) -> str:
        start, end = halves.groups()
        is_syllable = splits_syllables and end.isalpha() and end.islower() and end not in words
        return start + ("" if is_syllable or (start + end).lower() in words else "-") + end

    return _HALVES.sub(rejoined, text).replace(BROKEN_WORD, "-")


def _is_scan(page: Any) -> bool:
    """Whether images cover most of the page."""
    boxes = (picture.get_bounds() for picture in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]))
    return bool(
        2 * sum((right - left) * (top - bottom) for left, bottom, right, top in boxes) > math.prod(page.get_size())
    )


def _typed_in(page: Any) -> Iterator[str]:
    """The form fields that are filled in, each with its name, and the text that was typed onto the page."""
    if not (count := raw.FPDFPage_GetAnnotCount(page)):
        return
    with form_of(page) as form:
        for index in range(count):
            annotation = raw.FPDFPage_GetAnnot(page, index)
            try:
                if text := _annotation_text(form, annotation):
                    yield text.replace("\r\n", "\n").replace("\r", "\n")
            finally:
                raw.FPDFPage_CloseAnnot(annotation)


def _annotation_text(form: Any, annotation: Any) -> str:
    kind = raw.FPDFAnnot_GetSubtype(annotation)
    if raw.FPDFAnnot_GetFlags(annotation) & raw.FPDF_ANNOT_FLAG_HIDDEN:
        return ""
    if kind == raw.FPDF_ANNOT_FREETEXT:
        return _string(raw.FPDFAnnot_GetStringValue, annotation, b"Contents")
    if kind != raw.FPDF_ANNOT_WIDGET:
        return ""
    is_box = raw.FPDFAnnot_GetFormFieldType(form, annotation) in (
        raw.FPDF_FORMFIELD_CHECKBOX,
        raw.FPDF_FORMFIELD_RADIOBUTTON,
    )
    if is_box and not raw.FPDFAnnot_IsChecked(form, annotation):
        return ""
    value = _string(raw.FPDFAnnot_GetFormFieldValue, form, annotation)
    label = _string(raw.FPDFAnnot_GetFormFieldAlternateName, form, annotation)
    return value and f"{label or _string(raw.FPDFAnnot_GetFormFieldName, form, annotation)}: {value}"


def _string(getter: Callable[..., int], *arguments: object) -> str:
    size = getter(*arguments, None, 0)
    buffer = (raw.FPDF_WCHAR * (size // 2))()
    getter(*arguments, buffer, size)
    return bytes(buffer)[:-2].decode("utf-16-le", "replace").strip()
