"""The XML parts of a docx file. Images are never opened, so a damaged or missing one costs no text."""

import io
import posixpath
import zipfile
from typing import NamedTuple
from urllib.parse import unquote

from lxml import etree

from pipeline.errors import RowError
from pipeline.inputs.documents.word_styles import Element

MAX_XML_BYTES = 64 * 2**20


class Link(NamedTuple):
    """One part's relationship to another."""

    id: str
    kind: str  # such as `styles`
    target: str  # that part's name


class Package:
    def __init__(self, data: bytes) -> None:
        self._archive = zipfile.ZipFile(io.BytesIO(data))
        self._members = {_normal(member.filename): member for member in self._archive.infolist()}
        self._unpacked = 0

    def xml(self, part: str) -> Element:
        self._unpacked += self._members[part].file_size
        if self._unpacked > MAX_XML_BYTES:
            raise RowError(f"it unpacks to more than {MAX_XML_BYTES >> 20} MiB of XML")
        with self._archive.open(self._members[part]) as stream:
            return etree.parse(stream, etree.XMLParser(resolve_entities=False)).getroot()

    def links(self, part: str = "") -> list[Link]:
        """The relationships of a part, or of the package itself."""
        folder, name = posixpath.split(part)
        if (listing := _normal(f"{folder}/_rels/{name}.rels")) not in self._members:
            return []
        return [
            Link(link.get("Id"), link.get("Type").rpartition("/")[2], _normal(link.get("Target", ""), folder))
            for link in self.xml(listing).iterchildren("{*}Relationship")
        ]


def _normal(name: str, folder: str = "") -> str:
    """One spelling of a part's name, which programs write in several."""
    return posixpath.normpath(posixpath.join("/", folder, unquote(name).replace("\\", "/"))).lower().lstrip("/")
