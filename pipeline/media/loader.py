"""Loads a row's media twice: to measure and hash it before rows are sorted, and to decode it for the encoder."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from PIL.Image import Image

from pipeline.core.lru_cache import LruCache
from pipeline.core.options import MediaOptions
from pipeline.errors import RowError
from pipeline.media import pictures, video
from pipeline.media.audio import Samples, cut_at_pauses, decode_audio
from pipeline.media.item import Item
from pipeline.media.silence import cut_at_silences, is_silent
from pipeline.media.source import Kind, Source, read, sniff

MEASUREMENT_BYTES = 32 * 2**20
# Caches, so that a recording is not decoded again for each stretch, nor a document read again for each page.
AUDIO_BYTES = DOCUMENT_BYTES = 64 * 2**20


class AcceptedMedia(NamedTuple):
    """The kinds of media that a model takes, and the form in which it takes audio."""

    kinds: tuple[Kind, ...]
    sample_rate: int = 0
    max_audio_samples: int = 0  # in one stretch


class _Measurement(NamedTuple):
    items: list[Item]  # without their source's bytes, which the cache must not hold
    clip: video.Clip | None = None

    def size(self) -> int:
        return 1024 * len(self.items) + 32 * len(self.clip.times if self.clip else ())


class MediaLoader:
    """Turns sources into items, and items into pixels or samples. It is thread-safe, and failures are row errors."""

    def __init__(self, options: MediaOptions, folder: str, accepted_media: AcceptedMedia) -> None:
        self.folder = folder
        self.is_needed = False  # True if columns hold media, and not just conversations that may have none
        self._options = options
        self._accepted = accepted_media
        self._measurements: LruCache[_Measurement] = LruCache(MEASUREMENT_BYTES, _Measurement.size)
        self._digests: LruCache[str] = LruCache(MEASUREMENT_BYTES, lambda digest: 1024)
        self._audio: LruCache[tuple[Samples, bool]] = LruCache(AUDIO_BYTES, lambda audio: audio[0].nbytes)
        self._documents: LruCache[tuple[bytes, str]] = LruCache(DOCUMENT_BYTES, lambda content: len(content[0]))

    def measure(self, sources: Sequence[Source]) -> list[list[Item]]:
        """The items in each of one row's sources. The row's videos share `media.max_frames` between them."""
        measurements = [self._cached_measurement(source) for source in sources]
        clips = [clip for _, clip in measurements if clip]
        counts = iter(video.share_frames(clips, self._options.max_frames) if clips else ())
        found = []
        for source, (items, clip) in zip(sources, measurements, strict=True):
            if clip:
                frames = tuple(video.pick_frames(clip, next(counts)))
                items = [replace(items[0], frames=frames, times=tuple(clip.times[index] for index in frames))]
            found.append([replace(item, source=replace(item.source, data=source.data)) for item in items])
        return found

    def fingerprint(self, source: Source) -> str:
        """A hash of the file that a cell names. A URL outside the dataset's folder is not fetched for this."""

        def digest() -> str:
            try:
                return _digest(read(source, replace(self._options, allow_remote=False), self.folder))
            except RowError:
                return "unread"

        return self._digests.get(source.location, digest) if source.data is None else "inline"

    def pictures(self, item: Item) -> Iterator[Image]:
        """Decode an image, or a video's chosen frames."""
        with _naming_in_errors(item.source):
            if item.kind == "video":
                yield from video.decode_frames(self._verified_bytes(item), item.frames, self._options)
            else:
                yield pictures.decode_picture(self._verified_bytes(item), item.source.page, self._options)

    def audio(self, item: Item) -> Samples:
        """The samples of one stretch of audio."""
        rate, options = self._accepted.sample_rate, self._options
        with _naming_in_errors(item.source):
            whole, _ = self._audio.get(item.digest, lambda: decode_audio(self._verified_bytes(item), rate, options))
        return whole[slice(*item.samples)]

    def _cached_measurement(self, source: Source) -> _Measurement:
        name = source.location if source.data is None else _digest(source.data)
        with _naming_in_errors(source):
            return self._measurements.get((name, source.kind, source.page), lambda: self._measure(source))

    def _measure(self, source: Source) -> _Measurement:
        (data, digest), options, kinds = self._content(source), self._options, self._accepted.kinds
        kind = source.kind or sniff(data)
        if kind == "video" and kinds == ("audio",):
            kind = "audio"
        if kind not in kinds:
            raise RowError(f"it is {kind}, and the model takes only {' and '.join(kinds)}")

        item = Item(replace(source, data=None), kind, digest)
        if kind == "video":
            clip = video.measure_clip(data, options)
            return _Measurement([replace(item, width=clip.width, height=clip.height, seconds=clip.seconds)], clip)
        if kind == "audio":
            return _Measurement(list(self._stretches(item, data)))

        items = []
        for page in [source.page] if source.page else self._pages(data):
            (width, height), is_form = pictures.measure_picture(data, page, options)
            source = replace(item.source, page=page)
            items.append(replace(item, source=source, width=width, height=height, revision=int(is_form)))
        return _Measurement(items)

    def _stretches(self, item: Item, data: bytes) -> Iterator[Item]:
        rate = self._accepted.sample_rate
        whole, had_inverted_channel = self._audio.get(item.digest, lambda: decode_audio(data, rate, self._options))
        longest = self._accepted.max_audio_samples
        timed = cut_at_silences(whole, rate, longest) if self._options.timestamps else {}
        for start, end in timed or cut_at_pauses(whole, longest):
            sounds = timed.get((start, end), ()) if self._options.timestamps else None
            yield replace(
                item,
                samples=(int(start), int(end)),
                loudness=float(np.abs(whole[start:end]).mean()),
                is_silent=is_silent(whole[start:end], rate) if sounds is None else not sounds,
                sounds=sounds,
                revision=int(had_inverted_channel),
            )

    def _pages(self, data: bytes) -> Sequence[int | None]:
        if (pages := pictures.count_pages(data)) > self._options.max_frames:
            raise RowError(f"it has {pages} pages, and media.max_frames is {self._options.max_frames}")
        return range(1, pages + 1) if pages > 1 else [None]

    def _verified_bytes(self, item: Item) -> bytes:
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
def _naming_in_errors(source: Source) -> Iterator[None]:
    try:
        yield
    except RowError as error:
        raise (error if source.name in str(error) else RowError(f"{source.name}: {error}")) from None
