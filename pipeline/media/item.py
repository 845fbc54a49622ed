"""What the model encodes in one piece, and how it travels between stages without its pixels or samples."""

import hashlib
import json
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import pyarrow as pa

from pipeline.media.source import Kind, Source
from pipeline.step import Placed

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

    @cached_property
    def key(self) -> int:
        """What the cache knows its positions by. Negative, so that it is no token."""
        content = self.kind, self.digest, self.source.page, self.width, self.height, self.frames, self.samples
        return ~int.from_bytes(hashlib.sha256(repr(content).encode()).digest())


def to_cell(placed: Placed) -> dict[str, Any]:
    item: Item = placed.item
    facts = asdict(replace(item, source=replace(item.source, data=None))) | {"runs": placed.runs}
    return {"facts": json.dumps(facts), "data": item.source.data}


def from_cell(cell: dict[str, Any]) -> Placed:
    facts = json.loads(cell["facts"])
    facts |= {name: tuple(each) for name, each in facts.items() if isinstance(each, list)}
    runs, source = facts.pop("runs"), Source(**facts.pop("source") | {"data": cell["data"]})
    return Placed(Item(source, **facts), tuple(map(tuple, runs)))
