"""The text of a docx file, with its tracked changes accepted.

It is taken from the XML, since python-docx's lacks tracked insertions, notes, text boxes and the numbers of clauses.
"""

from collections.abc import Iterator
from itertools import groupby
from string import ascii_letters

from pipeline.errors import RowError
from pipeline.inputs.data_file import OLE
from pipeline.inputs.documents.blocks import MAX_SPAN, STRUCK, Block, heading, joined, raised, table
from pipeline.inputs.documents.word_package import Package
from pipeline.inputs.documents.word_styles import Element, Styles, attribute, children, find, is_on, whole

CHARACTERS = {"tab": "\t", "ptab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
UNSEEN = {"del", "moveFrom", "rt", "pPr", "rPr", "sdtPr"}
EQUATION_PARTS = {"num": "({})/", "den": "({})", "sup": "^({})", "sub": "_({})", "rad": "√({})", "d": "({})"}
# The usual characters of the fonts that have codes of their own.
_GREEK = "αβχδεφγηιϕκλμνοπθρστυϖωξψζΑΒΧΔΕΦΓΗΙϑΚΛΜΝΟΠΘΡΣΤΥςΩΞΨΖ"
SYMBOLS = {
    "Symbol": dict(zip(ascii_letters + "\xa3\xb3\xb0\xb1\xb4\xb7\xae-", _GREEK + "≤≥°±\xd7•→-", strict=True)),
    "Wingdings": dict(zip("\xfe\xfd\xa8o\xfc\xfb\xe0", "☒☒☐☐✓✗→", strict=True)),
}


def word_text(data: bytes) -> str:
    if data.startswith(OLE):
        has_password = "EncryptedPackage".encode("utf-16-le") in data
        raise RowError(
            "it has a password. Save a copy without one" if has_password else "it is an old .doc file. Save it as .docx"
        )
    return joined(_Document(Package(data)).blocks())


class _Document:
    def __init__(self, package: Package) -> None:
        self._package = package
        self._main = {link.kind: link.target for link in package.links()}["officeDocument"]
        self._links = package.links(self._main)
        parts = {
            link.kind: package.xml(link.target)
            for link in self._links
            if link.kind in ("styles", "numbering", "footnotes", "endnotes")
        }
        self._styles = Styles(parts.get("styles"), parts.get("numbering"))
        self._notes = {
            (f"{kind}Reference", attribute(note, "id")): note
            for kind in ("footnote", "endnote")
            for note in children(parts.get(f"{kind}s"), kind)
        }
        self._note_numbers: dict[tuple[str, str], int] = {}

    def blocks(self) -> Iterator[Block]:
        if (body := find(self._package.xml(self._main), "body")) is None:
            raise RowError("it is an Office file, but not one of Word")
        yield from self._margins(body, "header")
        yield from self._blocks(body)
        for key, number in list(self._note_numbers.items()):
            yield Block(f"[^{number}]: {joined(self._blocks(self._notes[key]))}")
        yield from self._margins(body, "footer")

    def _margins(self, body: Element, kind: str) -> list[Block]:
        """Each different header, or footer, once."""
        ids = dict.fromkeys(
            attribute(reference, "id")
            for reference in body.iter(f"{{*}}{kind}Reference")
            if attribute(reference, "type") != "first" or is_on(find(reference.getparent(), "titlePg"))
        )
        parts = {link.id: link.target for link in self._links}
        margins = (self._package.xml(parts[id]) for id in ids if id in parts)
        return list(dict.fromkeys(Block(joined(self._blocks(margin))) for margin in margins))

    def _blocks(self, parent: Element) -> Iterator[Block]:
        carried = ""  # the text of paragraphs whose ends are deleted
        for element in _within(parent, "p", "tbl", "altChunk"):
            if _name(element) == "altChunk":
                raise RowError("a part of it is in another format, which Word converts. Open it there and save it")
            if _name(element) == "tbl":
                rows = (row for row in _within(element, "tr") if find(row, "trPr/del") is None)
                yield from [Block(carried.strip()), *table(list(map(self._cells, rows)))]
                carried = ""
                continue
            boxes: list[Block] = []
            carried += self._inline(element, boxes)
            if all(find(element, f"pPr/rPr/{change}") is None for change in ("del", "moveFrom")):
                yield self._paragraph(element, carried.strip())
                carried = ""
            yield from boxes
        yield Block(carried.strip())

    def _paragraph(self, paragraph: Element, text: str) -> Block:
        label, depth = self._styles.next_label(paragraph) or ("", 0)
        labelled = text and f"{label} {text}".lstrip()
        if level := self._styles.heading_level(paragraph):
            return heading(labelled, level)
        return Block("  " * depth + labelled, is_item=True) if label else Block(text)

    def _cells(self, row: Element) -> list[str]:
        cells = [""] * min(whole(find(row, "trPr/gridBefore")), MAX_SPAN)
        for cell in _within(row, "tc"):
            cells += [joined(self._blocks(cell)), *[""] * (min(whole(find(cell, "tcPr/gridSpan")), MAX_SPAN) - 1)]
        return cells

    def _inline(self, element: Element, boxes: list[Block]) -> str:
        """The text in a paragraph or a part of one. The paragraphs of its text boxes are added to `boxes`."""
        name = _name(element)
        if name == "t":
            text, font = str(element.text or ""), attribute(find(element.getparent(), "rPr/rFonts"), "ascii")
            return "".join(_symbol(character, font) for character in text) if font in SYMBOLS else text
        if name in CHARACTERS or name in UNSEEN or (name == "r" and is_on(find(element, "rPr/vanish"))):
            return CHARACTERS.get(name, "")
        if name == "txbxContent":
            boxes += self._blocks(element)
            return ""
        if name.endswith("noteReference") and (key := (name, attribute(element, "id"))) in self._notes:
            return f"[^{self._note_numbers.setdefault(key, len(self._note_numbers) + 1)}]"
        text = _sign(name, element)
        pieces = ((_look(child), self._inline(child, boxes)) for child in _shown_children(element))
        # Word divides even a number into several runs, so those that look alike are marked together.
        for look, alike in groupby((piece for piece in pieces if piece[1]), key=lambda piece: piece[0]):
            words = "".join(piece for _, piece in alike)
            text += raised(words) if look == "raised" else f"{STRUCK}{words}{STRUCK}" if look == "struck" else words
        return text and EQUATION_PARTS.get(name, "{}").format(text)


def _look(element: Element) -> str | None:
    """How a run is set, where that changes what its text means."""
    if (properties := find(element, "rPr")) is None:
        return None
    if is_on(find(properties, "strike")) or is_on(find(properties, "dstrike")):
        return "struck"
    return "raised" if attribute(find(properties, "vertAlign")) == "superscript" else None


def _symbol(character: str, font: str) -> str:
    """What a font with codes of its own shows. Word may store those codes in the private use area."""
    code = chr(ord(character) & 0xFF) if "\uf000" <= character <= "\uf0ff" else character
    is_as_usual = code > "\xff" or code == " " or (font == "Symbol" and code in "0123456789.,:;!?%&()[]+=<>/")
    return SYMBOLS.get(font, {}).get(code, code if is_as_usual else "\ufffd")


def _sign(name: str, element: Element) -> str:
    """What an element shows by its attributes alone."""
    match name:
        case "sym":
            return _symbol(chr(int(attribute(element, "char"), 16)), attribute(element, "font"))
        case "checkBox":
            state = find(element, "checked")
            return "☒" if is_on(find(element, "default") if state is None else state) else "☐"
        case "ddList":
            return "".join(map(attribute, children(element, "listEntry")[whole(find(element, "result")) :][:1]))
        case "naryPr":
            return attribute(find(element, "chr")) or "∫"
    return ""


def _within(parent: Element, *names: str) -> Iterator[Element]:
    """The nearest elements of these names, through whatever wraps them, such as a content control."""
    for child in _shown_children(parent):
        if _name(child) in names:
            yield child
        elif _name(child) not in UNSEEN:
            yield from _within(child, *names)


def _shown_children(element: Element) -> list[Element]:
    """The element's children. Of a drawing's alternative forms, only the last and plainest is taken."""
    found = list(element.iterchildren("{*}*"))
    return found[-1:] if _name(element) == "AlternateContent" else found


def _name(element: Element) -> str:
    return str(element.tag.rpartition("}")[2])
