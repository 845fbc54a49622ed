"""Tells silence, hiss and hum from audio that may hold speech, however quiet."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

LOUDEST_SILENCE = 0.04  # RMS, or -28 dBFS. Louder audio may hide speech that this test would miss
FAINTEST_SPEECH = 2**-15  # RMS, one step of 16-bit PCM
FRAME_SECONDS = 0.032
BAND_HERTZ, BANDS = 250, 14  # up to 3.6 kHz, about what a telephone carries
CLICK_FRAMES, SYLLABLE_FRAMES, SECOND_FRAMES = 3, 4, 31
# How far a syllable lifts some band above the noise around it. Steady noise reaches about 6.
SYLLABLE_DECIBELS = 9


def is_silent(samples: NDArray[np.float32], rate: int) -> bool:
    """Whether the audio is faint and has nothing like a syllable."""
    if samples.std() > LOUDEST_SILENCE:
        return False
    size = round(FRAME_SECONDS * rate)
    if len(samples) < SYLLABLE_FRAMES * size:
        return True
    power = _band_power(samples[: len(samples) // size * size].reshape(-1, size))
    without_clicks = np.median(_windows(power, CLICK_FRAMES), axis=2)
    levels = 10 * np.log10(_windows(without_clicks, SYLLABLE_FRAMES).mean(axis=2) + FAINTEST_SPEECH**2)
    # A morphological opening: it levels peaks shorter than a second, and follows steps and fades.
    noise = _windows(_windows(levels, SECOND_FRAMES).min(axis=2), SECOND_FRAMES).max(axis=2)
    return bool((levels - noise).max() < SYLLABLE_DECIBELS)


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
