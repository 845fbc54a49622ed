"""The text of a docx file, with its tracked changes accepted.

python-docx opens the file. Its own text would lack tracked insertions, notes, text boxes and the numbers of clauses.
"""

import io
import zipfile
from collections.abc import Iterator
from string import ascii_letters

from docx.opc.package import OpcPackage
from docx.opc.part import Part, XmlPart
from docx.oxml.parser import parse_xml

from pipeline.errors import RowError
from pipeline.inputs.documents.blocks import MAX_SPAN, Block, heading, joined, raised, table
from pipeline.inputs.documents.word_styles import Element, Styles, attribute, children, find, is_on, whole

MAX_UNPACKED_BYTES = 512 * 2**20
MAX_XML_BYTES = 64 * 2**20
OLE = b"\xd0\xcf\x11\xe0"  # the container of .doc files, and of docx files with a password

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
    members = zipfile.ZipFile(io.BytesIO(data)).infolist()
    xml_bytes = sum(member.file_size for member in members if member.filename.lower().endswith((".xml", ".rels")))
    if xml_bytes > MAX_XML_BYTES or sum(member.file_size for member in members) > MAX_UNPACKED_BYTES:
        raise RowError(
            f"it unpacks to more than {MAX_XML_BYTES >> 20} MiB of XML, or {MAX_UNPACKED_BYTES >> 20} MiB in all"
        )
    return joined(_Document(_related(OpcPackage.open(io.BytesIO(data)))["officeDocument"]).blocks())


class _Document:
    def __init__(self, main: Part) -> None:
        self._main = main
        parts = {
            kind: _xml(part)
            for kind, part in _related(main).items()
            if kind in ("styles", "numbering", "footnotes", "endnotes")
        }
        self._styles = Styles(parts.get("styles"), parts.get("numbering"))
        self._notes = {
            (f"{kind}Reference", attribute(note, "id")): note
            for kind in ("footnote", "endnote")
            for note in children(parts.get(f"{kind}s"), kind)
        }
        self._note_numbers: dict[tuple[str, str], int] = {}

    def blocks(self) -> Iterator[Block]:
        if (body := find(_xml(self._main), "body")) is None:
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
        parts = self._main.related_parts
        return list(dict.fromkeys(Block(joined(self._blocks(_xml(parts[id])))) for id in ids if id in parts))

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
            return str(element.text or "")
        if name in CHARACTERS or name in UNSEEN or (name == "r" and is_on(find(element, "rPr/vanish"))):
            return CHARACTERS.get(name, "")
        if name == "txbxContent":
            boxes += self._blocks(element)
            return ""
        if name.endswith("noteReference") and (key := (name, attribute(element, "id"))) in self._notes:
            return f"[^{self._note_numbers.setdefault(key, len(self._note_numbers) + 1)}]"
        text = _sign(name, element) + "".join(self._inline(child, boxes) for child in _shown_children(element))
        if name == "r" and attribute(find(element, "rPr/vertAlign")) == "superscript":
            return raised(text)
        return text and EQUATION_PARTS.get(name, "{}").format(text)


def _sign(name: str, element: Element) -> str:
    """What an element shows by its attributes alone."""
    match name:
        case "sym":
            code = int(attribute(element, "char"), 16)
            return SYMBOLS.get(attribute(element, "font"), {}).get(chr(code & 0xFF), "\ufffd")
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
    """A drawing is stored in several forms, of which the last is the plainest."""
    found = list(element.iterchildren("{*}*"))
    return found[-1:] if _name(element) == "AlternateContent" else found


def _name(element: Element) -> str:
    return str(element.tag.rpartition("}")[2])


def _related(source: OpcPackage | Part) -> dict[str, Part]:
    links = (link for link in source.rels.values() if not link.is_external)
    return {link.reltype.rpartition("/")[2]: link.target_part for link in links}


def _xml(part: Part) -> Element:
    return part.element if isinstance(part, XmlPart) else parse_xml(part.blob)
