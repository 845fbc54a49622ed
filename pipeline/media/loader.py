"""Reads each item twice: to measure and hash it before rows are sorted, and to decode it just before the model."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from pipeline.core.lru_cache import LruCache
from pipeline.core.options import MediaOptions
from pipeline.errors import RowError
from pipeline.media import pictures, video
from pipeline.media.audio import cut_at_pauses, decode_sound
from pipeline.media.downmix import Downmix
from pipeline.media.item import Item
from pipeline.media.silence import is_silent
from pipeline.media.source import Kind, Source, read, sniff

MEASURES_BYTES = 32 * 2**20
# So that a recording is not decoded, nor a document read, for each of its items. The last is kept at any size.
SOUND_BYTES = DOCUMENT_BYTES = 64 * 2**20


class Senses(NamedTuple):
    """What a model takes."""

    kinds: tuple[Kind, ...]
    sample_rate: int = 0
    longest_sound: int = 0  # in samples


class _Measure(NamedTuple):
    items: list[Item]  # without their source's bytes, which the memo must not hold
    clip: video.Clip | None = None

    def size(self) -> int:
        return 1024 * len(self.items) + 32 * len(self.clip.times if self.clip else ())


class _Audio(NamedTuple):
    samples: NDArray[np.float32]
    had_inverted_channel: bool


class MediaLoader:
    def __init__(self, options: MediaOptions, folder: str, senses: Senses) -> None:
        self.folder = folder
        self._options = options
        self._senses = senses
        self._measures: LruCache[_Measure] = LruCache(MEASURES_BYTES, _Measure.size)
        self._digests: LruCache[str] = LruCache(MEASURES_BYTES, lambda digest: 1024)
        self._sounds: LruCache[_Audio] = LruCache(SOUND_BYTES, lambda audio: audio.samples.nbytes)
        self._documents: LruCache[tuple[bytes, str]] = LruCache(DOCUMENT_BYTES, lambda content: len(content[0]))

    def measure(self, sources: Sequence[Source]) -> list[list[Item]]:
        """The items of each of a row's sources."""
        measures = [self._remembered(source) for source in sources]
        clips = [each.clip for each in measures if each.clip]
        counts = iter(video.share_frames(clips, self._options.max_frames) if clips else ())
        found = []
        for source, (items, clip) in zip(sources, measures, strict=True):
            if clip:
                frames = tuple(video.pick_frames(clip, next(counts)))
                items = [replace(items[0], frames=frames, times=tuple(clip.times[index] for index in frames))]
            found.append([replace(item, source=replace(item.source, data=source.data)) for item in items])
        return found

    def fingerprint(self, source: Source) -> str:
        """Of a file that a cell names. A URL is not fetched for this."""

        def digest() -> str:
            try:
                return _digest(read(source, replace(self._options, allow_remote=False), self.folder))
            except RowError:
                return "unread"

        return self._digests.get(source.location, digest) if source.data is None else "inline"

    def pictures(self, item: Item) -> Iterator[Image]:
        """The picture, or the frames."""
        with _naming(item.source):
            if item.kind == "video":
                yield from video.decode_frames(self._unchanged(item), item.frames, self._options)
            else:
                yield pictures.decode_picture(self._unchanged(item), item.source.page, self._options)

    def sound(self, item: Item) -> NDArray[np.float32]:
        with _naming(item.source):
            whole = self._sounds.get(item.digest, lambda: self._decode_sound(self._unchanged(item)))
        return whole.samples[slice(*item.samples)]

    def _remembered(self, source: Source) -> _Measure:
        name = source.location if source.data is None else _digest(source.data)
        with _naming(source):
            return self._measures.get((name, source.kind, source.page), lambda: self._measure(source))

    def _measure(self, source: Source) -> _Measure:
        (data, digest), options, kinds = self._content(source), self._options, self._senses.kinds
        kind = source.kind or sniff(data)
        if kind == "video" and kinds == ("audio",):
            kind = "audio"
        if kind not in kinds:
            raise RowError(f"it is {kind}, and the model takes only {' and '.join(kinds)}")

        item = Item(replace(source, data=None), kind, digest)
        if kind == "video":
            clip = video.measure_clip(data, options)
            return _Measure([replace(item, width=clip.width, height=clip.height, seconds=clip.seconds)], clip)
        if kind == "audio":
            return _Measure(list(self._stretches(item, self._sounds.get(digest, lambda: self._decode_sound(data)))))

        items = []
        for page in [source.page] if source.page else self._pages(data):
            width, height = pictures.measure_picture(data, page, options)
            source, revision = replace(item.source, page=page), int(pictures.is_form(data, page, options))
            items.append(replace(item, source=source, width=width, height=height, revision=revision))
        return _Measure(items)

    def _stretches(self, item: Item, audio: _Audio) -> Iterator[Item]:
        for start, end in cut_at_pauses(audio.samples, self._senses.longest_sound):
            samples = audio.samples[start:end]
            yield replace(
                item,
                samples=(int(start), int(end)),
                loudness=float(np.abs(samples).mean()),
                is_silent=is_silent(samples, self._senses.sample_rate),
                revision=int(audio.had_inverted_channel),
            )

    def _pages(self, data: bytes) -> Sequence[int | None]:
        if (pages := pictures.count_pages(data)) > self._options.max_frames:
            raise RowError(f"it has {pages} pages, and media.max_frames is {self._options.max_frames}")
        return range(1, pages + 1) if pages > 1 else [None]

    def _decode_sound(self, data: bytes) -> _Audio:
        downmix = Downmix()
        samples = decode_sound(data, self._senses.sample_rate, self._options, downmix)
        return _Audio(samples, downmix.has_flipped)

    def _unchanged(self, item: Item) -> bytes:
        data, digest = (item.source.data, item.digest) if item.source.data else self._content(item.source)
        if digest != item.digest:
            raise RowError("it changed while the job was running")
        return data

    def _content(self, source: Source) -> tuple[bytes, str]:
        def fetch() -> tuple[bytes, str]:
            data = read(source, self._options, self.folder)
            return data, _digest(data)

        return self._documents.get(source.location, fetch) if source.page and source.data is None else fetch()


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


@contextmanager
def _naming(source: Source) -> Iterator[None]:
    try:
        yield
    except RowError as error:
        raise (error if source.name in str(error) else RowError(f"{source.name}: {error}")) from None
