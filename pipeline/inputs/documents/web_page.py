"""The text that a browser would show of an HTML file, as far as the file itself says. Nothing is run or fetched."""

import re
from collections import Counter
from collections.abc import Iterable
from textwrap import indent

import webencodings
from selectolax.lexbor import LexborHTMLParser, LexborNode

from pipeline.errors import RowError
from pipeline.inputs.documents.blocks import MAX_SPAN, STRUCK, Block, heading, joined, numeral, raised, table
from pipeline.inputs.documents.plain import plain_text

MAX_DEPTH = 30_000
NEED_NO_END = {
    *("br", "col", "hr", "img", "input", "link", "meta", "wbr"),  # these have no content
    *("dd", "dt", "li", "option", "p", "td", "th", "tr"),
}
UNSEEN = (
    "script, style, template, noscript, noframes, iframe, object, svg, canvas, audio, video, datalist, rt, rp, "
    "annotation, annotation-xml, dialog:not([open]), [hidden]:not([hidden=until-found])"
)
PARAGRAPHS = {
    *("address", "article", "aside", "blockquote", "caption", "center", "details", "dialog", "div", "dl", "fieldset"),
    *("figcaption", "figure", "footer", "form", "header", "hgroup", "hr", "legend", "main", "nav", "p", "section"),
    *("summary", "dt", "dd"),
}
EQUATIONS = {"mfrac": "({})/({})", "msup": "{}^({})", "msub": "{}_({})", "msubsup": "{}_({})^({})"}  # in MathML
LIST_TYPES = {"a": "lowerLetter", "A": "upperLetter", "i": "lowerRoman", "I": "upperRoman"}
_DECLARED = re.compile(rb"""<(?:meta\s[^<>]{0,300}?charset|\?xml\s[^<>]{0,100}?encoding)\s*=\s*["']?([\w:.-]+)""", re.I)
_HIDING_STYLE = re.compile(r"(?<![\w-])display\s*:\s*none", re.IGNORECASE)
_KEEPS_LINES = re.compile(r"white-space\s*:\s*(pre|break-spaces)", re.IGNORECASE)
_TAG = re.compile(r"<(/?)([a-zA-Z][\w-]*+)[^<>]*+(?<!/)>")
_SELF_CLOSED = re.compile(r"<(script|style|title|textarea|iframe)\b[^<>]*/>")


def web_page_text(data: bytes, encoding: str | None) -> str:
    source = plain_text(data, encoding or _declared_encoding(data))
    _check_depth(source)
    page = LexborHTMLParser(_SELF_CLOSED.sub("", source))  # XHTML has them, and HTML would take the rest as content
    title = " ".join(found.text().split()) if (found := page.css_first("head > title")) else ""
    if page.body is None:
        return ""
    hidden = [node for node in page.body.css("[style]") if _HIDING_STYLE.search(node.attributes["style"] or "")]
    for node in [*page.body.css(UNSEEN), *hidden]:
        if node.tag != "body":  # a script would have shown it
            node.decompose(recursive=False)
    text = _text_of(_children(page.body))
    return f"{title}\n\n{text}" if text and title not in text[: len(title) + 200] else text


def _check_depth(source: str) -> None:
    """Fail a page that is nested too deeply, since the time to parse it grows with the square of its depth."""
    unclosed, depth = Counter[str](), 0
    for tag in _TAG.finditer(source):
        if (name := tag[2].lower()) not in NEED_NO_END and (unclosed[name] or not tag[1]):
            unclosed[name] += (step := -1 if tag[1] else 1)
            if (depth := depth + step) > MAX_DEPTH:
                raise RowError(f"it has more than {MAX_DEPTH:,} tags open at once")


def _declared_encoding(data: bytes) -> str | None:
    label = _DECLARED.search(data[: 2**16])
    declared = label and webencodings.lookup(label[1].decode())
    # A declaration that could be read as ASCII is not in UTF-16, and UTF-8 is tried anyway.
    return None if not declared or declared.name.startswith("utf-") else str(declared.codec_info.name)


class _Flow:
    """Gathers inline text into paragraphs, between the elements that are blocks of their own."""

    def __init__(self, nodes: Iterable[LexborNode]) -> None:
        self.blocks: list[Block] = []
        self._inline: list[str] = []
        # A stack and not recursion, since pages that never close their tags nest thousands deep.
        # None ends a paragraph, and a string is a closing mark.
        pending: list[LexborNode | str | None] = [None, *reversed(list(nodes))]
        while pending:
            if (node := pending.pop()) is None:
                self._add([])
            elif isinstance(node, str):
                self._inline.append(node)
            elif not self._takes(node):
                if node.tag in PARAGRAPHS:
                    self._add([])
                    pending.append(None)
                elif node.tag in ("del", "s", "strike") and node.text().strip():
                    self._inline.append(STRUCK)
                    pending.append(STRUCK)
                pending += reversed(_children(node))

    def _takes(self, node: LexborNode) -> bool:
        """Write the node if it needs special handling. Returns False if its children are simply written in turn."""
        match tag := node.tag:
            case "-text":
                keeps_lines = node.parent and _KEEPS_LINES.search(node.parent.attributes.get("style") or "")
                text = re.sub(r"[\t\f\r]", " ", node.text_content or "")
                self._inline.append(text if keeps_lines else text.replace("\n", " "))
            case "br":
                self._inline.append("\n")
            case "sup":
                self._inline.append(raised(node.text().replace("\n", " ")))
            case _ if tag in EQUATIONS:
                self._inline.append(EQUATIONS[tag].format(*(_text_of([part]) for part in node.iter()), "", "", ""))
            case "msqrt":
                self._inline.append(f"√({_text_of(_children(node))})")
            case "button":
                self._inline.append(f" {_text_of(_children(node))} ")
            case "input" | "select":
                self._inline.append(f" {_control_text(node)} ")
            case "h1" | "h2" | "h3" | "h4" | "h5" | "h6":
                self._add([heading(_text_of(_children(node)), int(tag[1]))])
            case "pre" | "textarea":
                lines = ("\n" if part.tag == "br" else part.text_content or "" for part in node.traverse(True))
                self._add([Block("".join(lines).strip("\n").rstrip())])
            case "ul" | "ol" | "menu":
                self._add([Block(joined(_items(node)))])
            case "li":
                self._add([_item(node, "-")])
            case "table":
                self._add(_table(node))
            case _:
                return False
        return True

    def _add(self, blocks: list[Block]) -> None:
        text = "\n".join(re.sub(" +", " ", line).strip() for line in "".join(self._inline).split("\n"))
        self.blocks += [Block(re.sub("\n{3,}", "\n\n", text).strip()), *blocks]
        self._inline = []


def _children(node: LexborNode) -> list[LexborNode]:
    return list(node.iter(include_text=True))


def _text_of(nodes: Iterable[LexborNode]) -> str:
    return joined(_Flow(nodes).blocks)


def _items(node: LexborNode) -> list[Block]:
    step = -1 if "reversed" in node.attributes else 1
    number = _whole(node, "start", 1 if step == 1 else sum(child.tag == "li" for child in node.iter()))
    items = []
    for child in _children(node):
        if child.tag == "li":
            number = _whole(child, "value", number)
            label = numeral(number, LIST_TYPES.get(node.attributes.get("type") or "", "decimal"))
            items.append(_item(child, f"{label}." if node.tag == "ol" else "-"))
            number += step
        else:  # editors put a sublist beside its item
            items.append(Block(indent(_text_of([child]), "  " if child.tag in ("ul", "ol") else ""), is_item=True))
    return items


def _item(node: LexborNode, label: str) -> Block:
    text = re.sub(r"\n\n(?=(-|\w{1,4}\.) )", "\n", _text_of(_children(node)))  # a sublist follows at once
    return Block(text and f"{label} {indent(text, '  ').lstrip()}", is_item=True)


def _table(node: LexborNode) -> list[Block]:
    parts = sorted(node.iter(), key=lambda part: part.tag == "tfoot")
    rows, covered = [], Counter[int]()  # for each column, how many more rows a merged cell covers
    for row in (row for part in parts for row in part.iter() if row.tag == "tr"):
        cells: list[str] = []
        for cell in (cell for cell in row.iter() if cell.tag in ("td", "th")):
            while covered[len(cells)]:
                cells.append("")
            columns = range(len(cells), min(len(cells) + max(_whole(cell, "colspan", 1), 1), MAX_SPAN))
            covered.update(dict.fromkeys(columns, max(_whole(cell, "rowspan", 1), 1)))
            cells += [_text_of(_children(cell)), *[""] * (len(columns) - 1)]
        covered = Counter({column: left - 1 for column, left in covered.items() if left > 1})
        rows.append(cells)
    return [Block(_text_of(part for part in parts if part.tag == "caption")), *table(rows)]


def _control_text(node: LexborNode) -> str:
    """What a form's control shows."""
    if node.tag == "select":
        shown = node.css("option[selected]") or ([] if "multiple" in node.attributes else node.css("option")[:1])
        return ", ".join(" ".join(option.text().split()) for option in shown)
    kind = (node.attributes.get("type") or "").lower()
    if kind in ("checkbox", "radio"):
        return "☒" if "checked" in node.attributes else "☐"
    return "" if kind in ("hidden", "password") else node.attributes.get("value") or ""


def _whole(node: LexborNode, attribute: str, default: int) -> int:
    number = re.match(r"\s*(-?[0-9]{1,9})", node.attributes.get(attribute) or "")
    return int(number[1]) if number else default
