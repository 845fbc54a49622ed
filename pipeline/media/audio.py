"""Decodes audio, mixes it down to mono at a model's sampling rate, and splits long recordings at pauses."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from math import inf
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.core.options import MediaOptions
from pipeline.errors import RowError
from pipeline.media.containers import check_seconds, failing_as, frames_of, open_container

Samples = NDArray[np.float32]

# A rate outside this range means a damaged header, and the resampler's filter would be huge.
SAMPLE_RATES = range(1_000, 768_001)
INVERTED = -0.5  # a correlation below this means the same signal with opposite polarity
SHORTEST_GAP = 0.1  # seconds. Containers round the times of frames, and codecs delay them, by less
LONGEST_BROADCAST_GAP = 10  # seconds. FFmpeg too takes a longer jump in a broadcast's clock for a new clock


class Downmix:
    """The mean of a recording's channels. An inverted channel would cancel its partner, so it is flipped first."""

    has_flipped = False

    def mix(self, frames: Iterable[NDArray[np.floating]], rate: int) -> Iterator[NDArray[np.float32]]:
        """Yield mono samples from frames that have a row for each channel. Polarity is checked every second or two."""
        flipped: set[int] = set()
        for channels in _one_second_blocks(frames, rate):
            channels[list(flipped)] *= -1
            for index in range(1, len(channels)):
                if _is_inverted(channels[index], channels[:index]):
                    channels[index] *= -1
                    flipped ^= {index}
                    self.has_flipped = True
            yield (sum(channels[1:], channels[0]) / len(channels)).astype(np.float32, copy=False)


class Clock:
    """Finds the gaps in an audio track, which may start after the video or have lost some frames."""

    def __init__(self, container: Any) -> None:
        from av import time_base
        from av.format import Flags

        self._due = None if container.start_time is None else container.start_time / time_base  # the next frame
        self._longest_gap = LONGEST_BROADCAST_GAP if container.format.flags & Flags.ts_discont.value else inf
        self._has_started = False

    def silence_before(self, frame: Any) -> Iterator[Samples]:
        """The samples that are missing before the track's next frame, a second at a time."""
        if frame.time is None:
            return
        due = frame.time if self._due is None else self._due
        gap = frame.time - due
        is_gap = gap > SHORTEST_GAP and (gap < self._longest_gap or not self._has_started)
        # A shorter gap stays owed, so that many lost packets add up to one that is filled.
        start = due if abs(gap) <= SHORTEST_GAP else frame.time
        self._due, self._has_started = start + frame.samples / frame.sample_rate, True
        for left in range(round(gap * frame.sample_rate) if is_gap else 0, 0, -frame.sample_rate):
            yield np.zeros((frame.layout.nb_channels, min(left, frame.sample_rate)), np.float32)


def _one_second_blocks(frames: Iterable[NDArray[np.floating]], rate: int) -> Iterator[NDArray[np.floating]]:
    """Copies of the frames, joined until they last a second."""
    held, length = [], 0
    for frame in frames:
        held.append(frame)
        length += frame.shape[1]
        if length >= rate:
            yield np.concatenate(held, axis=1)
            held, length = [], 0
    if held:
        yield np.concatenate(held, axis=1)


def _is_inverted(channel: NDArray[np.floating], others: NDArray[np.floating]) -> bool:
    """Whether it is the opposite of the other channel that it most resembles."""
    channel, others = channel - channel.mean(), others - others.mean(axis=1, keepdims=True)
    correlations = np.nan_to_num((others * channel).mean(axis=1) / (others.std(axis=1) * channel.std()))
    return bool(correlations[np.abs(correlations).argmax()] < INVERTED)


def decode_audio(data: bytes, rate: int, options: MediaOptions) -> tuple[Samples, bool]:
    """The mono samples at this rate, and whether an inverted channel was flipped.

    With `media.timestamps`, gaps in the track are filled with silence, so that a sample's index tells its time.
    """
    from av import AudioResampler

    downmix = Downmix()
    with failing_as("cannot decode the sound"), open_container(data) as container, np.errstate(all="ignore"):
        if not container.streams.audio:
            raise RowError("it has no audio track")
        track, output, seconds = container.streams.audio[0], bytearray(), 0.0
        frames, clock = frames_of(container, track, options), Clock(container) if options.timestamps else None
        # Joined recordings change their format in the middle.
        for (source_rate, *_), run in groupby(frames, attrgetter("sample_rate", "layout.name", "format.name")):
            if source_rate not in SAMPLE_RATES:
                raise RowError(f"a sampling rate of {source_rate} Hz is not supported")
            resampler = AudioResampler("flt", "mono", rate)
            for samples in downmix.mix(_float_frames(run, clock), source_rate):
                seconds += len(samples) / source_rate
                check_seconds(round(seconds, 6), options)
                output += _resample(resampler, samples, source_rate)
            # The filter holds back its last samples until more follow.
            output += _resample(resampler, np.zeros(source_rate // 8, np.float32), source_rate)
            del output[4 * round(seconds * rate) :]
        # AAC pads its last frame, and MP4 states where the audio really ends.
        stated = float((track.duration or 0) * (track.time_base or 0))
        is_mp4 = "mp4" in container.format.name
        if is_mp4 and stated > 0 and 0 < (seconds - stated) * track.codec_context.sample_rate < 2048:
            del output[4 * round(stated * rate) :]
    samples = np.frombuffer(output, np.float32)
    if not len(samples):
        raise RowError("the sound is empty")
    if not np.isfinite(samples).all():
        raise RowError("the sound has samples that are not finite")
    return samples, downmix.has_flipped


def cut_at_pauses(samples: Samples, longest: int) -> list[tuple[int, int]]:
    """Spans of at most `longest` that cover the samples, cut where it is quietest so that words stay whole."""
    width = max(longest // 150, 1)  # 0.2 s of a 30 s window: longer than the gaps inside a word
    cuts = [0]
    while len(samples) - cuts[-1] > longest:
        first = cuts[-1] + longest - longest // 3
        last = min(cuts[-1] + longest, len(samples) - longest // 10)  # models invent words for a very short clip
        energy = np.cumsum(np.square(samples[first - 1 : last], dtype=np.float64))
        loudness = energy[width:] - energy[:-width]
        if not len(loudness):
            cuts.append(last)
            continue
        # In digital silence many positions tie, and the cut belongs in the middle of their longest run.
        edges = np.flatnonzero(np.diff(loudness == loudness.min(), prepend=False, append=False))
        start, end = max(edges.reshape(-1, 2).tolist(), key=lambda run: run[1] - run[0])
        cuts.append(first + (start + end + width - 1) // 2)
    return list(zip(cuts, [*cuts[1:], len(samples)], strict=True))


def _float_frames(frames: Iterable[Any], clock: Clock | None) -> Iterator[Samples]:
    """The frames as floats, with a row for each channel. FFmpeg's own downmix is avoided, since it is louder.

    They are converted a second at a time, because a conversion of one frame costs more than decoding it.
    """
    from av import AudioFifo, AudioResampler

    held, to_floats = AudioFifo(), AudioResampler("flt")

    def release() -> Iterator[Samples]:
        for joined in to_floats.resample(held.read()) if held.samples else ():
            yield np.asarray(joined.to_ndarray(), np.float32).reshape(joined.samples, -1).T

    for frame in filter(attrgetter("samples"), frames):
        for silence in clock.silence_before(frame) if clock else ():
            yield from release()
            yield silence
        frame.pts = None  # or the queue refuses a frame after a gap
        held.write(frame)
        if held.samples >= frame.sample_rate:
            yield from release()
    yield from release()


def _resample(resampler: Any, samples: Samples, source_rate: int) -> bytes:
    from av import AudioFrame

    frame = AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
    frame.sample_rate = source_rate
    return b"".join(output.to_ndarray().tobytes() for output in resampler.resample(frame))
