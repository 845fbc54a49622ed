"""Finds the media that a cell names or holds (a path, a URL, bytes, base64 or a struct), and reads its bytes."""

import base64
import json
import math
import os
import posixpath
import re
import stat
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal
from urllib.parse import quote, unquote, unquote_to_bytes

import fsspec
import numpy as np

from pipeline.core.options import MediaOptions
from pipeline.errors import RowError
from pipeline.media.audio import Downmix
from pipeline.media.containers import failing_as, open_container, video_track
from pipeline.media.pictures import is_animated_gif, picture_format

Kind = Literal["image", "audio", "video"]

COLUMN_KINDS: dict[str, Kind] = {"image": "image", "images": "image", "audio": "audio", "video": "video"}

SILENCE_SECONDS = 30  # how long a server may send nothing
DOWNLOAD_SECONDS = 600  # and how long one file may take

_KINDS: tuple[Kind, ...] = ("image", "audio", "video")
_PART_KINDS = {name: kind for kind in _KINDS for name in (kind, f"{kind}_url", f"input_{kind}")}
# The keys that may hold a struct's media, in order of preference.
_MEDIA_KEYS = ("bytes", "data", "base64", "array", *_PART_KINDS, "url", "path")


@dataclass(frozen=True)
class Source:
    """One media file, or one page of it: where it is, or its bytes if the cell holds them."""

    kind: Kind | None  # None when only the content can tell
    location: str | None = None  # an absolute path or a URL; only a label when there is `data`
    data: bytes | None = None
    page: int | None = None

    @property
    def name(self) -> str:
        location = self.location or ""
        if "://" in location:  # without the password or signature that a URL may carry
            location = re.sub(r"(?<=://)[^/]*@|\?.*", "", location)
        name = posixpath.basename(location.rstrip("/"))[-80:].encode(errors="replace").decode()
        return (name or f"the {self.kind or 'media'} in the cell") + (f", page {self.page}" if self.page else "")


def sources_in(cell: object, kind: Kind | None, folder: str) -> list[Source]:
    """The media in a cell, in order. Text parts are passed over."""
    with failing_as("cannot understand the media cell"):
        if cell is None or (isinstance(cell, float) and np.isnan(cell)):
            return []
        if isinstance(cell, str):
            return _sources_in_text(cell, kind, folder)
        if isinstance(cell, bytes | bytearray | memoryview):
            return [Source(kind, data=bytes(cell))]
        if isinstance(cell, list | tuple):
            return [source for item in cell for source in sources_in(item, kind, folder)]
        if not isinstance(cell, dict):
            raise RowError(f"a media cell holds a path, a URL, bytes or base64, not {type(cell).__name__}")
        if cell.get("type") in ("text", "input_text"):
            return []
        if cell.get("type") in _PART_KINDS:
            return [source_of_part(cell, folder)]
        return _sources_in_struct(cell, kind, folder)


def source_of_part(part: dict[str, Any], folder: str) -> Source:
    """The media of a content part, in OpenAI's or transformers' style."""
    name = str(part.get("type"))
    if name not in _PART_KINDS:
        raise RowError(f"a content part of type {name!r} is not supported")
    with failing_as(f"cannot understand the {name} part"):
        sources = _sources_in_struct({**part, "type": None}, _PART_KINDS[name], folder)
    if len(sources) != 1:
        raise RowError(f"a content part of type {name!r} must hold one item, and this has {len(sources)}")
    return sources[0]


def read(source: Source, options: MediaOptions, folder: str) -> bytes:
    if source.data is not None:
        _check_size(len(source.data), options)
        return source.data
    location = source.location or ""
    with failing_as("cannot read the file"):
        if "://" not in location:
            status = Path(location).stat()
            if not stat.S_ISREG(status.st_mode):  # a pipe or a device might never end
                raise RowError("it is not a regular file")
            with Path(location).open("rb") as stream:
                return _read_all(stream.read, status.st_size, options)
        if not (options.allow_remote or _is_under(location, folder)):
            raise RowError("a URL in a cell is fetched only with media.allow_remote=true")
        if re.match("https?://", location, re.IGNORECASE):
            return _download(location, options)
        filesystem, path = fsspec.core.url_to_fs(location)
        if not filesystem.isfile(path):
            raise RowError("there is no such file")
        with filesystem.open(path, "rb") as stream:
            return _read_all(stream.read, filesystem.size(path), options)


def sniff(data: bytes) -> Kind:
    if picture_format(data):
        return "video" if is_animated_gif(data) else "image"
    with failing_as("cannot tell what media it is"), open_container(data) as container:
        if video_track(container) is not None:
            return "video"
        if container.streams.audio:
            return "audio"
    raise RowError("it has no picture, sound or video")


def _sources_in_text(text: str, kind: Kind | None, folder: str) -> list[Source]:
    bare = text.strip()
    if not bare:
        return []
    if bare[0] + bare[-1] in ("[]", "{}", '""'):
        with suppress(json.JSONDecodeError):
            return sources_in(json.loads(bare), kind, folder)
    if header := re.match(r"data:([^,]{0,200}),", bare, re.IGNORECASE):
        content = unquote_to_bytes(bare[header.end() :])
        return [Source(kind, data=_from_base64(content.decode()) if header[1].lower().endswith("base64") else content)]
    if _is_base64(bare):
        return [Source(kind, data=_from_base64(bare))]
    as_typed = _resolve(text, folder)  # spaces around a path are padding, unless the file's name has them
    return [Source(kind, as_typed if text == bare or os.path.lexists(as_typed) else _resolve(bare, folder))]


def _sources_in_struct(cell: dict[str, Any], kind: Kind | None, folder: str) -> list[Source]:
    key = next((key for key in _MEDIA_KEYS if cell.get(key) is not None), None)
    if key is None:
        if given := [str(name) for name, value in cell.items() if value is not None]:
            raise RowError(f"a media struct needs bytes, path, url or array, and this has {', '.join(given)}")
        return []
    value = cell[key]
    if key == "array":
        value = _as_wav(value, cell.get("sampling_rate"))
    elif key in ("bytes", "data", "base64") and isinstance(value, str) and not value.startswith("data:"):
        value = _from_base64(value)
    sources = sources_in(value, _PART_KINDS.get(key, kind), folder)
    if isinstance(value, bytes) and isinstance(cell.get("path"), str):
        sources = [replace(source, location=cell["path"]) for source in sources]
    return sources if cell.get("page") is None else [replace(source, page=int(cell["page"])) for source in sources]


def _is_base64(text: str) -> bool:
    """Whether the text is base64 media. A path may be valid base64 too, but is short and has no file signature."""
    if not re.fullmatch(r"[A-Za-z0-9+/_\r\n-]{32,}={0,2}", text):
        return False
    start = _from_base64("".join(text[:64].split())[:24])
    return len(text) > 255 or start.startswith((b"RIFF", b"fLaC", b"OggS", b"ID3")) or bool(picture_format(start))


def _from_base64(text: str) -> bytes:
    with failing_as("the base64 is damaged"):
        bare = "".join(text.split()).rstrip("=")
        return base64.b64decode(bare + "=" * (-len(bare) % 4), altchars=b"-_", validate=True)


def _as_wav(array: object, rate: Any) -> bytes:
    """An array of samples as a mono WAV file of floats, so that it is decoded like any other audio."""
    if rate is None or not 0 < float(rate) < 2**28:
        raise RowError("an array of samples needs a positive sampling_rate")
    samples = np.asarray(array)
    with np.errstate(all="ignore"):
        if samples.dtype.kind == "i" and np.abs(samples).max(initial=0) > 1:
            samples = samples / 2**15  # 16-bit PCM
        if samples.ndim == 2 and samples.size:  # libraries disagree on which axis is the channels
            channels = (samples if samples.shape[0] <= samples.shape[1] else samples.T).astype(float)
            second = math.ceil(float(rate))
            frames = (channels[:, start : start + second] for start in range(0, channels.shape[1], second))
            samples = np.concatenate(list(Downmix().mix(frames, second)))
        body = samples.astype("<f4").tobytes()
    if samples.ndim not in (1, 2):
        raise RowError("an array of samples must be a list of numbers, or a list of channels")
    layout = struct.pack("<IHHIIHH", 16, 3, 1, int(rate), 4 * int(rate), 4, 32)
    return struct.pack("<4sI8s20s4sI", b"RIFF", 36 + len(body), b"WAVEfmt ", layout, b"data", len(body)) + body


def _resolve(text: str, folder: str) -> str:
    if local := re.match(r"file://(localhost(?=/))?", text, re.IGNORECASE):
        text = unquote(text[local.end() :])
    if "://" in text:
        return text
    text = posixpath.expanduser(text)
    if text.startswith("/") or "://" not in folder:
        return str(Path(folder, text).absolute())
    inner, chained, outer = folder.partition("::")  # as in zip://photos::s3://bucket/all.zip
    text = posixpath.normpath(text)
    return posixpath.join(inner, quote(text) if inner.startswith("http") else text) + chained + outer


def _is_under(url: str, folder: str) -> bool:
    (inner, _, outer), (own_inner, _, own_outer) = url.partition("::"), folder.partition("::")
    inside = inner.startswith(posixpath.join(own_inner, "")) and ".." not in re.split(r"[/\\]", unquote(inner))
    return "://" in folder and inside and outer == own_outer


def _download(url: str, options: MediaOptions) -> bytes:
    from urllib.request import Request, urlopen

    request = Request(quote(url, safe="%/:?#[]@!$&'()*+,;="), headers={"User-Agent": "prefold"})
    deadline = time.monotonic() + DOWNLOAD_SECONDS
    with urlopen(request, timeout=SILENCE_SECONDS) as response:

        def receive(size: int) -> bytes:
            if time.monotonic() > deadline:
                raise RowError(f"the download took more than {DOWNLOAD_SECONDS} seconds")
            return bytes(response.read1(size))

        data = _read_all(receive, response.length, options)
        if response.length:
            raise RowError("the download broke off")
        return data


def _read_all(receive: Callable[[int], bytes], stated_size: int | None, options: MediaOptions) -> bytes:
    _check_size(stated_size or 0, options)
    blocks, size = [], 0
    while block := receive(2**20):
        blocks.append(block)
        _check_size(size := size + len(block), options)
    return b"".join(blocks)


def _check_size(size: int, options: MediaOptions) -> None:
    if size > options.max_size:
        raise RowError(f"it is larger than media.max_size={options.max_size} bytes")
