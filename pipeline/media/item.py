"""What the model encodes in one piece, and how it travels between stages without its pixels or samples."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import pyarrow as pa

from pipeline.core.step import MediaPlaceholder
from pipeline.media.source import Kind, Source

PLACED_TYPE = pa.list_(pa.struct({"facts": pa.string(), "data": pa.large_binary()}))


@dataclass(frozen=True)
class Item:
    """A picture, a page, the chosen frames of a clip, or a stretch of sound."""

    source: Source
    kind: Kind
    digest: str  # of the file
    width: int = 0
    height: int = 0
    frames: tuple[int, ...] = ()
    times: tuple[float, ...] = ()  # of those frames
    seconds: float = 0.0  # of the whole clip
    samples: tuple[int, ...] = ()  # the first and the end
    loudness: float = 0.0  # of those samples
    is_silent: bool = False
    # 1 if the first release decoded it wrongly, so that the KV which that release stored is not taken for it.
    revision: int = 0

    @cached_property
    def key(self) -> int:
        """What the cache knows its positions by. Negative, so that it is no token."""
        content = self.kind, self.digest, self.source.page or 1, self.width, self.height, self.frames, self.samples
        name = repr((*content, self.revision) if self.revision else content)
        return ~int.from_bytes(hashlib.sha256(name.encode()).digest())


def to_cell(media: Sequence[MediaPlaceholder]) -> list[dict[str, Any]]:
    """A file that a cell holds goes with its first item only. A recording or a document may have hundreds."""
    cell, carried = [], set()
    for item, runs in media:
        facts = asdict(replace(item, source=replace(item.source, data=None))) | {"runs": runs}
        is_first = item.source.data is not None and item.digest not in carried
        cell.append({"facts": json.dumps(facts), "data": item.source.data if is_first else None})
        carried |= {item.digest} if is_first else set()
    return cell


def from_cell(cell: Sequence[dict[str, Any]]) -> list[MediaPlaceholder]:
    media, carried = [], {}
    for entry in cell:
        facts = json.loads(entry["facts"])
        facts |= {name: tuple(each) for name, each in facts.items() if isinstance(each, list)}
        if entry["data"] is not None:
            carried[facts["digest"]] = entry["data"]
        runs, source = facts.pop("runs"), Source(**facts.pop("source") | {"data": carried.get(facts["digest"])})
        media.append(MediaPlaceholder(Item(source, **facts), tuple(map(tuple, runs))))
    return media
