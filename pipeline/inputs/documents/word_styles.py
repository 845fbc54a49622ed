"""Reads a Word file's styles, to tell which paragraphs are headings and to number the items of lists."""

import re
from collections.abc import Iterator
from typing import Any

from pipeline.inputs.documents.blocks import numeral

Element = Any  # lxml's
LEVELS = 9


def find(element: Element, path: str) -> Element:
    """The element at a path such as `pPr/numPr`, or None. Any namespace will do, since strict files have their own."""
    return None if element is None else element.find("/".join(f"{{*}}{name}" for name in path.split("/")))


def children(element: Element, name: str) -> list[Element]:
    return [] if element is None else list(element.iterchildren(f"{{*}}{name}"))


def attribute(element: Element, name: str = "val") -> str:
    items = () if element is None else element.items()
    return next((str(value) for key, value in items if key.rpartition("}")[2] == name), "")


def whole(element: Element, name: str = "val", default: int = 0) -> int:
    return int(value) if re.fullmatch("[0-9]{1,9}", value := attribute(element, name)) else default


def is_on(element: Element) -> bool:
    return element is not None and attribute(element) not in ("0", "false", "off")


class Styles:
    """The styles and lists of one document. It counts the items, so paragraphs must be given in order."""

    def __init__(self, styles: Element, numbering: Element) -> None:
        self._styles = {attribute(style, "styleId"): style for style in children(styles, "style")}
        self._lists = {attribute(entry, "numId"): entry for entry in children(numbering, "num")}
        self._schemes = {attribute(entry, "abstractNumId"): entry for entry in children(numbering, "abstractNum")}
        self._counts: dict[str, dict[int, int]] = {}  # by scheme and level: lists of one scheme count on together
        self._begun: set[tuple[str, int]] = set()  # lists and levels

    def heading_level(self, paragraph: Element) -> int:
        """The paragraph's heading level, from 1. It is 0 if the paragraph is not a heading."""
        for source in self._inheritance(paragraph):
            if named := re.fullmatch("title|heading ([1-9])", attribute(find(source, "name")).lower()):
                return int(named[1] or 1)
        return 0

    def next_label(self, paragraph: Element) -> tuple[str, int] | None:
        """The paragraph's bullet or number, such as `4.2` or `(b)`, and its level from 0."""
        list_id = attribute(self._inherited(paragraph, "pPr/numPr/numId"))
        if list_id not in self._lists:
            return None
        scheme_id = self._scheme_id(list_id)
        levels = {whole(level, "ilvl"): level for level in children(self._schemes.get(scheme_id), "lvl")}
        overrides = {whole(entry, "ilvl"): entry for entry in children(self._lists[list_id], "lvlOverride")}
        levels |= {at: level for at, entry in overrides.items() for level in children(entry, "lvl")}
        style = attribute(find(paragraph, "pPr/pStyle"))
        of_style = next((at for at, level in levels.items() if style and attribute(find(level, "pStyle")) == style), 0)
        depth = whole(self._inherited(paragraph, "pPr/numPr/ilvl"), default=of_style)
        if depth not in levels or depth >= LEVELS:
            return None

        before = self._counts.get(scheme_id, {})
        starts = {at: whole(find(levels.get(at), "start")) for at in range(depth + 1)}
        counts = self._counts[scheme_id] = {at: before.get(at, start) for at, start in starts.items()}
        counts[depth] += depth in before
        if (list_id, depth) not in self._begun:
            self._begun.add((list_id, depth))
            counts[depth] = whole(find(overrides.get(depth), "startOverride"), default=counts[depth])
        return _label(levels, counts, depth), depth

    def _scheme_id(self, list_id: str) -> str:
        """The id of a list's numbering scheme. One scheme may just link to another, through a list style."""
        scheme_id = attribute(find(self._lists[list_id], "abstractNumId"))
        style = self._styles.get(attribute(find(self._schemes.get(scheme_id), "numStyleLink")))
        linked = self._lists.get(attribute(find(style, "pPr/numPr/numId")))
        return attribute(find(linked, "abstractNumId")) or scheme_id

    def _inherited(self, paragraph: Element, path: str) -> Element:
        return next(
            (found for source in self._inheritance(paragraph) if (found := find(source, path)) is not None), None
        )

    def _inheritance(self, paragraph: Element) -> Iterator[Element]:
        yield paragraph
        name, seen = attribute(find(paragraph, "pPr/pStyle")), set()
        while name in self._styles and name not in seen:
            seen.add(name)
            yield self._styles[name]
            name = attribute(find(self._styles[name], "basedOn"))


def _label(levels: dict[int, Element], counts: dict[int, int], depth: int) -> str:
    def number(placeholder: re.Match[str]) -> str:
        at = int(placeholder[1]) - 1
        style = "decimal" if is_on(find(levels[depth], "isLgl")) else attribute(find(levels.get(at), "numFmt"))
        return numeral(counts[at], style) if at in counts and style != "none" else ""

    pattern = attribute(find(levels[depth], "lvlText"))[:100].strip()
    return pattern and (
        "-" if attribute(find(levels[depth], "numFmt")) == "bullet" else re.sub("%([1-9])", number, pattern)
    )
