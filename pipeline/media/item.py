"""A media item, which an encoder takes in one piece, and its form in an Arrow cell, without pixels or samples."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import pyarrow as pa

from pipeline.core.step import MediaPlaceholder
from pipeline.media.source import Kind, Source

MEDIA_CELL_TYPE = pa.list_(pa.struct({"facts": pa.string(), "data": pa.large_binary()}))


@dataclass(frozen=True)
class Item:
    """An image, a document's page, the chosen frames of a video, or a stretch of audio."""

    source: Source
    kind: Kind
    digest: str  # the hash of the file
    width: int = 0
    height: int = 0
    frames: tuple[int, ...] = ()
    times: tuple[float, ...] = ()  # of those frames
    seconds: float = 0.0  # of the whole clip
    samples: tuple[int, ...] = ()  # the stretch's start and end
    loudness: float = 0.0  # of those samples
    is_silent: bool = False
    # With `media.timestamps`, the start and end of each sound in the stretch, counted as `samples` are.
    sounds: tuple[tuple[int, int], ...] | None = None
    # 1 if the first release decoded it wrongly. That changes `key`, so the KV which that release stored is not reused.
    revision: int = 0

    @cached_property
    def key(self) -> int:
        """The id that stands for its placeholder tokens in the prefix cache. It is negative, so it equals no token."""
        content = self.kind, self.digest, self.source.page or 1, self.width, self.height, self.frames, self.samples
        name = repr((*content, self.revision) if self.revision else content)
        name += "" if self.sounds is None else " timed"  # its samples are counted with the gaps in the file's track
        return ~int.from_bytes(hashlib.sha256(name.encode()).digest())


def to_cell(media: Sequence[MediaPlaceholder]) -> list[dict[str, Any]]:
    """A row's media as a cell. Inline file bytes go with the file's first item only, since it may have hundreds."""
    cell, carried = [], set()
    for item, runs in media:
        facts = asdict(replace(item, source=replace(item.source, data=None))) | {"runs": runs}
        is_first = item.source.data is not None and item.digest not in carried
        cell.append({"facts": json.dumps(facts), "data": item.source.data if is_first else None})
        if is_first:
            carried.add(item.digest)
    return cell


def from_cell(cell: Sequence[dict[str, Any]]) -> list[MediaPlaceholder]:
    media, carried = [], {}
    for entry in cell:
        facts = json.loads(entry["facts"])
        facts = {name: _tuples(value) for name, value in facts.items()}
        if entry["data"] is not None:
            carried[facts["digest"]] = entry["data"]
        runs, source = facts.pop("runs"), Source(**facts.pop("source") | {"data": carried.get(facts["digest"])})
        media.append(MediaPlaceholder(Item(source, **facts), runs))
    return media


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
