"""Synthetic speech and noise, as samples at 16 kHz."""

import subprocess

import numpy as np

from pipeline.core.options import MediaOptions
from pipeline.media.audio import decode_audio
from tests.support.media import wav
from tests.support.tools import tool


def spoken(text, voice="en-us"):
    speech = subprocess.run(
        [tool("espeak-ng"), "-v", voice, "-s", "140", "--stdout", text], capture_output=True, check=True
    )
    samples, _ = decode_audio(speech.stdout, 16_000, MediaOptions())
    return decode_audio(wav(samples), 16_000, MediaOptions())[0]


def hiss(seconds, level):
    """White noise of this RMS. Level 0 is digital silence."""
    return np.random.default_rng(0).normal(0, level, round(seconds * 16_000)).astype(np.float32)
