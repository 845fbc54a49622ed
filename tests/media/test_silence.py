"""Whisper invents words for silence, so it is not asked about any."""

import re

import numpy as np
import pytest

from pipeline.core.options import MediaOptions
from pipeline.media.audio import decode_audio
from pipeline.media.silence import is_silent
from tests.support.media import sound, tone, wav
from tests.support.media_rows import noise
from tests.support.speech import hiss, spoken

SILENCES = {
    "digital": hiss(30, 0),
    "a scrap": hiss(0.01, 0.001),
    "an offset": hiss(5, 0) + 0.1,
    "dither": hiss(30, 2**-16),
    "hiss": hiss(30, 0.03),
    "hum": 0.05 * tone(30, hertz=120) + hiss(30, 0.001),
    "a fade": hiss(10, 0.01) * np.linspace(0, 1, 160_000),
    "hiss between silences": np.concatenate([hiss(5, 0), hiss(10, 0.003), hiss(5, 0)]),
    "a click": np.insert(hiss(10, 0.001), 50_000, [0.5] * 40),
}


@pytest.mark.parametrize("name", SILENCES)
def test_steady_faint_audio_is_silent(name):
    assert is_silent(SILENCES[name], 16_000)


@pytest.mark.parametrize(("format", "codec"), [("mp3", "libmp3lame"), ("ogg", "libopus"), ("wav", "pcm_mulaw")])
def test_hiss_is_silent_after_a_lossy_codec(format, codec):
    samples, _ = decode_audio(sound(hiss(10, 0.003), format=format, codec=codec), 16_000, MediaOptions())
    assert is_silent(samples, 16_000)


@pytest.mark.parametrize("voice", ["en-us", "en+whisper"])
def test_one_faint_word_is_not_silent(voice):
    word = np.trim_zeros(spoken("No.", voice))
    word *= 0.0003 / word.std()  # -70 dBFS
    in_as_much_hiss = hiss(30, 0.0003)
    in_as_much_hiss[200_000 : 200_000 + len(word)] += word
    assert not is_silent(word, 16_000)
    assert not is_silent(in_as_much_hiss, 16_000)


def test_loud_noise_is_left_to_the_model():
    assert not is_silent(hiss(5, 0.1), 16_000)


def test_silent_stretches_are_not_encoded_and_a_silent_row_is_empty(run, multimodal):
    rows = [{"audio": wav(np.concatenate([hiss(7, 0), noise(0.5, 2), hiss(7, 0)]))}, {"audio": wav(hiss(9, 0.001))}]
    result = run(
        rows, f"model={multimodal('whisper')}", "sampling.n=2", "sampling.temperature=1", "sampling.logprobs=1"
    )
    assert result.metrics["media_encoded"] == 2
    assert result.table["num_generated_tokens"].to_pylist() == [4, 4, 1, 1]
    silent = result.table.select(["generated_text", "finish_reason", "spoken_language", "error"]).to_pylist()[2:]
    assert silent == [{"generated_text": "", "finish_reason": "stop", "spoken_language": None, "error": None}] * 2


@pytest.mark.slow
@pytest.mark.parametrize("model", ["whisper_tiny", "whisper_base"])
def test_whisper_writes_the_words_and_no_others(run, model):
    speech, minute = spoken("Please come to the market."), hiss(60, 0)
    recordings = [
        hiss(10, 0.003),
        np.concatenate([speech, minute]),
        np.concatenate([minute, speech, minute, speech * 0.01, hiss(60, 0.0003)]),
        [speech, -speech],
    ]
    table = run([{"audio": wav(samples)} for samples in recordings], f"model={model}", "sampling.max_tokens=20").table
    words = [re.findall(r"\w+", text.lower()) for text in table["generated_text"].to_pylist()]
    said = ["please", "come", "to", "the", "market"]
    assert words == [[], said, said * 2, said]
