"""Measures video clips, picks the frames that the model sees, and decodes them."""

import heapq
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
from PIL import Image

from pipeline.core.options import MediaOptions
from pipeline.errors import RowError
from pipeline.media.containers import check_pixels, check_seconds, failing_as, frames_of, open_container, video_track
from pipeline.media.pictures import as_rgb


@dataclass(frozen=True)
class Clip:
    """A video's upright size and its timing."""

    width: int
    height: int
    times: tuple[float, ...]  # of each frame that decodes: rising, from 0
    seconds: float


def measure_clip(data: bytes, options: MediaOptions) -> Clip:
    """The clip's size and frame times. It decodes every frame, since headers omit or misstate their number."""
    with _opened(data, options) as (track, frames):
        track.codec_context.options = {"skip_loop_filter": "all"}  # faster, and the pixels are not needed
        has_timestamps = track.container.format.name != "avi"  # whose timestamps are in the order of decoding
        times: list[float] = []
        end = Fraction(0)
        for frame in frames:
            timestamp = frame.pts * track.time_base if has_timestamps and frame.pts is not None else None
            if not times:
                origin = timestamp or 0
                size = (frame.height, frame.width) if _quarter_turns(frame) % 2 else (frame.width, frame.height)
            # Raw streams have no timestamps, and those of joined recordings start again.
            start = end
            if times and timestamp is not None and float(timestamp - origin) > times[-1]:
                start = timestamp - origin
            check_seconds(float(start), options)
            times.append(float(start))
            end = start + (max(frame.duration or 0, 0) * track.time_base or 1 / Fraction(track.guessed_rate or 25))
    if not times:
        raise RowError("no frame of the video decodes")
    return Clip(*size, tuple(times), float(end))


def share_frames(clips: Sequence[Clip], budget: int) -> list[int]:
    """Divide a budget of frames among clips: one each, and the rest by length (the Sainte-Laguë method)."""
    if len(clips) > budget:
        raise RowError(f"{len(clips)} clips need a frame each, which is more than media.max_frames={budget}")
    claims = (
        (-clip.seconds / (taken + 0.5), number)
        for number, clip in enumerate(clips)
        for taken in range(1, min(len(clip.times), budget))
    )
    won = Counter(number for _, number in heapq.nsmallest(budget - len(clips), claims))
    return [1 + won[number] for number in range(len(clips))]


def pick_frames(clip: Clip, count: int) -> list[int]:
    """`count` distinct frames, as evenly spaced in time as the clip allows."""
    times, total = np.array(clip.times), len(clip.times)
    # Containers round their timestamps, which must not move the choice in a clip of constant rate.
    if np.abs(times - np.linspace(0, times[-1], total)).max() <= times[-1] / total / 4:
        places = np.linspace(0, total - 1, count)
    else:
        places = np.interp(np.linspace(0, times[-1], count), times, np.arange(total))
    order = np.arange(count)
    skipped = np.maximum.accumulate(np.rint(places).astype(int) - order)
    return [int(index) for index in np.minimum(skipped, total - count) + order]


def decode_frames(data: bytes, indexes: Sequence[int], options: MediaOptions) -> Iterator[Image.Image]:
    """The frames at the rising `indexes`, upright, and all of the first frame's size."""
    with _opened(data, options) as (_, frames):
        position = -1
        for index in indexes:
            while position < index:
                frame, position = next(frames, None), position + 1
                if frame is None:
                    raise RowError(f"frame {index} of the video does not decode")
                if position == 0:
                    size, turns = (frame.width, frame.height), _quarter_turns(frame)
            yield _pixels(frame, size).rotate(90 * turns, expand=True)


@contextmanager
def _opened(data: bytes, options: MediaOptions) -> Iterator[tuple[Any, Iterator[Any]]]:
    def checked(frame: Any) -> Any:
        check_pixels(frame.width, frame.height, options)
        return frame

    with failing_as("cannot decode the video"), open_container(data) as container:
        track = video_track(container)
        if track is None:
            raise RowError("it has no video track")
        if track.codec_context is None:
            raise RowError("there is no decoder for its video track")
        checked(track.codec_context)
        yield track, map(checked, frames_of(container, track, options))


def _quarter_turns(frame: Any) -> int:
    """Anticlockwise quarter turns that make the frame upright."""
    return int(round(frame.rotation / 90) % 4)


def _pixels(frame: Any, size: tuple[int, int]) -> Image.Image:
    has_alpha = frame.format.has_palette or any(component.is_alpha for component in frame.format.components)
    return as_rgb(Image.fromarray(frame.reformat(*size, "rgba" if has_alpha else "rgb24", threads=1).to_ndarray()))
