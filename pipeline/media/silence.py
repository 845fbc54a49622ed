"""Tells silence, hiss and hum from audio that may hold speech, however quiet, and finds where that is."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from pipeline.media.audio import cut_at_pauses

Span = tuple[int, int]  # a range of samples

LOUDEST_SILENCE = 0.04  # RMS, or -28 dBFS. Louder audio may hide speech that this test would miss
FAINTEST_SPEECH = 2**-15  # RMS, one step of 16-bit PCM
FRAME_SECONDS = 0.032
BAND_HERTZ, BANDS = 250, 14  # up to 3.6 kHz, about what a telephone carries
CLICK_FRAMES, SYLLABLE_FRAMES, SECOND_FRAMES = 3, 4, 31
# How far a syllable lifts some band above the noise around it. Steady noise reaches about 6.
SYLLABLE_DECIBELS = 9
PAUSE_SECONDS = 0.3  # a shorter gap is part of the sound around it
SILENCE_SECONDS = 2.0  # a speech model loses track of the time in a longer gap
MARGIN_SECONDS = 0.3  # of a silence stay with the sound beside it, whose faint edges may lie there


def is_silent(samples: NDArray[np.float32], rate: int) -> bool:
    """Whether the audio is faint and has nothing like a syllable."""
    if samples.std() > LOUDEST_SILENCE:
        return False
    size = round(FRAME_SECONDS * rate)
    if len(samples) < SYLLABLE_FRAMES * size:
        return True
    return not _has_syllable(samples[: len(samples) // size * size].reshape(-1, size)).any()


def cut_at_silences(samples: NDArray[np.float32], rate: int, longest: int) -> dict[Span, tuple[Span, ...]]:
    """Stretches of at most `longest` that leave out every long silence, each with the sounds that it holds."""
    found = [
        (first + start, first + end)
        for first, last in cut_at_pauses(samples, longest)
        for start, end in _sounds(samples[first:last], rate)
    ]
    sounds = np.array(_joined(found, PAUSE_SECONDS * rate), np.int64).reshape(-1, 2)
    silence, margin, stretches = SILENCE_SECONDS * rate, round(MARGIN_SECONDS * rate), {}
    for first, last in _joined(found, silence):
        first = first - margin if first >= silence else 0
        last = last + margin if len(samples) - last >= silence else len(samples)
        for start, end in cut_at_pauses(samples[first:last], longest):
            inside = sounds.clip(first + start, first + end)
            if len(inside := inside[inside[:, 0] < inside[:, 1]]):
                stretches[first + start, first + end] = tuple(map(tuple, inside.tolist()))
    return stretches


def _sounds(samples: NDArray[np.float32], rate: int) -> list[Span]:
    """Where the audio is loud, or has something like a syllable."""
    if is_silent(samples, rate):
        return []
    size = round(FRAME_SECONDS * rate)
    if len(samples) < SYLLABLE_FRAMES * size:
        return [(0, len(samples))]
    frames = samples[: len(samples) // size * size].reshape(-1, size)
    loudness = np.median(_windows(frames.std(axis=1, keepdims=True), CLICK_FRAMES), axis=2)[:, 0]
    is_sound = _has_syllable(frames) | (loudness > LOUDEST_SILENCE)
    edges = np.flatnonzero(np.diff(is_sound, prepend=False, append=False)) * size
    return [(start, end) for start, end in edges.reshape(-1, 2).tolist()]


def _joined(spans: list[Span], gap: float) -> list[Span]:
    """The spans, with those that are less than `gap` apart made one."""
    joined: list[Span] = []
    for start, end in spans:
        joined.append((joined.pop()[0] if joined and start - joined[-1][1] < gap else start, end))
    return joined


def _has_syllable(frames: NDArray[np.float32]) -> NDArray[np.bool_]:
    """For each frame, whether it is part of something like a syllable."""
    without_clicks = np.median(_windows(_band_power(frames), CLICK_FRAMES), axis=2)
    levels = 10 * np.log10(_windows(without_clicks, SYLLABLE_FRAMES).mean(axis=2) + FAINTEST_SPEECH**2)
    # A morphological opening: it levels peaks shorter than a second, and follows steps and fades.
    noise = _windows(_windows(levels, SECOND_FRAMES).min(axis=2), SECOND_FRAMES).max(axis=2)
    rises: NDArray[np.bool_] = (levels - noise).max(axis=1) >= SYLLABLE_DECIBELS
    return rises


def _band_power(frames: NDArray[np.float32]) -> NDArray[np.floating]:
    """A row for each frame, and a column for each band."""
    window, bins = np.hanning(frames.shape[1]), round(BAND_HERTZ * FRAME_SECONDS)
    spectrum = np.abs(np.fft.rfft(frames * window)) ** 2 / np.square(window).sum()
    above_rumble = spectrum[:, 3 : 3 + BANDS * bins]
    power: NDArray[np.floating] = above_rumble.reshape(-1, BANDS, bins).mean(axis=2)
    return power


def _windows(values: NDArray[np.floating], frames: int) -> NDArray[np.floating]:
    """The window of this many frames around each frame, along a third axis."""
    padded = np.pad(values, ((frames // 2, (frames - 1) // 2), (0, 0)), mode="reflect")
    return sliding_window_view(padded, frames, axis=0)
