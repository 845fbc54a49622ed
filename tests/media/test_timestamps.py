"""`media.timestamps`: where recordings are cut, what time a sample has, and the segments of whole jobs."""

import io
import re
from fractions import Fraction
from itertools import pairwise

import av
import numpy as np
import pytest
from transformers import AutoTokenizer

from pipeline.core.options import MediaOptions
from pipeline.engine.timestamps import TimestampRules
from pipeline.errors import RowError
from pipeline.media.audio import decode_audio
from pipeline.media.silence import cut_at_silences
from tests.support.checkpoints import IM_END
from tests.support.media import picture, tone, wav
from tests.support.media_reference import ONE_TIMED_PASS, Reference
from tests.support.media_rows import distance, noise
from tests.support.speech import hiss, spoken

RATE, TIMED = 16_000, "media.timestamps=true"
PHRASES = {
    "market": "Please come to the market.",
    "computer": "My computer is in the other room.",
    "country": "We are going to the country in the morning.",
    "window": "She opened the window and looked at the garden.",
    "question": "Nobody knows the answer to that question.",
}


def placed(sounds, starts, seconds, level):
    """The sounds at these times in hiss, and the start and end of each."""
    samples = hiss(seconds, level)
    for sound, start in zip(sounds, starts, strict=True):
        samples[round(start * RATE) :][: len(sound)] += sound
    return samples, [(start, start + len(sound) / RATE) for sound, start in zip(sounds, starts, strict=True)]


def clip(format, pictures_at, tones_at):
    """A file whose pictures start at one time, and whose sound is a second of a tone at each of the others."""
    with av.open(sink := io.BytesIO(), "w", format) as container:
        pictures = container.add_stream("mpeg4", 10, width=48, height=32)
        sound = container.add_stream("pcm_s16le" if format == "matroska" else "aac", RATE, layout="mono")
        for index in range(3):
            frame = av.VideoFrame.from_image(picture(index))
            frame.pts, frame.time_base = pictures_at * 10 + index, Fraction(1, 10)
            container.mux(pictures.encode(frame))
        container.mux(pictures.encode())
        for start in tones_at:
            frame = av.AudioFrame.from_ndarray(tone()[None], format="flt", layout="mono")
            frame.sample_rate, frame.pts, frame.time_base = RATE, round(start * RATE), Fraction(1, RATE)
            container.mux(sound.encode(frame))
        container.mux(sound.encode())
    return sink.getvalue()


def check_segments(row, seconds):
    segments = row["segments"]
    assert row["error"] is None
    assert all(0 <= segment["start"] < segment["end"] <= seconds for segment in segments)
    assert all(first["end"] <= second["start"] for first, second in pairwise(segments))
    assert row["generated_text"] == "".join(segment["text"] for segment in segments)
    assert "<|" not in row["generated_text"]


@pytest.mark.parametrize("level", [0, 0.003])
def test_long_silences_are_cut_out_and_short_ones_are_kept(level):
    samples, truth = placed([noise(0.6, 1)] * 4 + [noise(40, 2)], [5, 7, 29.7, 35, 50], 91, level)
    stretches = cut_at_silences(samples, RATE, 30 * RATE)
    sounds = [np.divide(own, RATE) for own in stretches.values()]
    assert [len(own) for own in sounds] == [2, 1, 1, 1, 1]
    assert np.concatenate(sounds[:3]) == pytest.approx(np.array(truth[:4]), abs=0.15)
    first, *_, before_cut, last = np.divide(list(stretches), RATE)
    assert first == pytest.approx([4.7, 7.9], abs=0.15)
    assert (before_cut[1], last[1]) == (last[0], 91)
    assert cut_at_silences(hiss(40, level), RATE, 30 * RATE) == {}


@pytest.mark.parametrize(
    ("format", "pictures_at", "tones_at", "expected"),
    [
        ("mp4", 0, [3], [3]),
        ("mpegts", 100, [103], [3]),
        ("matroska", 7, [7], [0]),
        ("matroska", 0, [2, 20], [2, 20]),
    ],
)
def test_samples_are_counted_from_the_start_of_the_file(format, pictures_at, tones_at, expected):
    data = clip(format, pictures_at, tones_at)
    samples, _ = decode_audio(data, RATE, MediaOptions(timestamps=True))
    starts = [start / RATE for sounds in cut_at_silences(samples, RATE, 30 * RATE).values() for start, _ in sounds]
    assert starts == pytest.approx(expected, abs=0.2)
    assert len(decode_audio(data, RATE, MediaOptions())[0]) / RATE == pytest.approx(len(tones_at), abs=0.2)


def test_many_short_gaps_add_up():
    data = clip("matroska", 0, [1.06 * index for index in range(20)])
    assert len(decode_audio(data, RATE, MediaOptions(timestamps=True))[0]) / RATE == pytest.approx(21.14, abs=0.11)


def test_a_gap_counts_towards_the_longest_recording():
    with pytest.raises(RowError, match="max_seconds"):
        decode_audio(clip("mpegts", 0, [50]), RATE, MediaOptions(timestamps=True, max_seconds=10))


def test_each_sample_has_its_own_segments(run, multimodal):
    samples, truth = placed([noise(0.6, 1), noise(5, 2)], [3, 9], 17, 0)
    rows = [{"audio": wav(samples)}, {"audio": wav(hiss(3, 0))}, {"audio": [wav(samples)] * 2}, {"audio": b"RIFF"}]
    settings = "sampling.n=3", "sampling.temperature=1", "sampling.max_tokens=30", "sampling.logprobs=0"
    table = run(rows, f"model={multimodal('whisper timed')}", TIMED, *settings).table.to_pylist()
    for row in table[:3]:
        check_segments(row, 17)
        assert len(row["logprobs"]) == row["num_generated_tokens"]
        for segment in row["segments"]:
            assert any(start - 0.2 < segment["start"] and segment["end"] < end + 0.2 for start, end in truth)
    assert len({str(row["segments"]) for row in table[:3]}) == 3
    assert [row["segments"] for row in table[3:]] == [[]] * 3 + [None] * 6
    assert "2 recordings" in table[6]["error"]


def test_what_the_model_leaves_open_gets_another_pass(run, multimodal, monkeypatch):
    """In every pass the model is made to close a segment after a second, and to leave the next open."""
    path = multimodal("whisper timed")
    zero, second, x, y = AutoTokenizer.from_pretrained(path).convert_tokens_to_ids(["<|0.00|>", "<|1.00|>", "x", "y"])
    script = [zero, x, second, second, y, IM_END]

    def scripted(rules, tokens, logits):
        return np.where(np.arange(len(logits)) == script[len(tokens) - rules.prompt_length], 0, -np.inf)

    monkeypatch.setattr(TimestampRules, "_process", scripted)
    monkeypatch.setattr("pipeline.engine.transcription._mask", lambda *_: b"")
    settings = TIMED, "sampling.max_tokens=9", "sampling.n=2", "sampling.temperature=1", "media.language=en"
    result = run([{"audio": wav(noise(1.9, 1))}], f"model={path}", *settings)
    for row in result.table.to_pylist():
        assert row["segments"] == [{"start": 0, "end": 1, "text": "x"}, {"start": 1, "end": 1.888, "text": "xy"}]
        assert (row["generated_tokens"], row["finish_reason"]) == (script[:4] + script, "stop")
    assert result.metrics["media_encoded"] == 2


def test_a_later_step_reads_the_segments(run_graph, multimodal, tmp_path):
    (tmp_path / "a.wav").write_bytes(wav(placed([noise(0.6, 1)], [4], 8, 0)[0]))
    decode = {"_target_": "stages.decode.Decode", "sampling": {"max_tokens": 12}}
    hear = {"inputs": ["load"], "model": {"path": str(multimodal("whisper timed"))}, "media": {"timestamps": True}}
    prompt = {"template": "{{ 'x' * hear_segments[0].start | round | int }}", "chat": False}
    nodes = {"hear": decode | hear, "ask": decode | {"inputs": ["hear"], "prompt": prompt, "media": {"enabled": False}}}
    (row,) = run_graph([{"audio": str(tmp_path / "a.wav")}], nodes).table.to_pylist()
    assert (row["error"], row["ask_num_input_tokens"]) == (None, 4)


@pytest.mark.slow
def test_one_stretch_gets_the_tokens_of_transformers(run):
    samples = np.concatenate([spoken(phrase) for phrase in list(PHRASES.values())[:3]])
    settings = "model=whisper_tiny", TIMED, "sampling.max_tokens=60", "sampling.logprobs=3"
    (row,) = run([{"audio": wav(samples)}], *settings).table.to_pylist()
    _, tokens, logprobs = Reference("openai/whisper-tiny").transcribe(samples, 60, **ONE_TIMED_PASS)
    assert row["generated_tokens"] == tokens
    assert distance(row, logprobs) < 0.05
    check_segments(row, len(samples) / RATE)


@pytest.mark.slow
@pytest.mark.parametrize(("model", "level"), [("whisper_tiny", 0), ("whisper_base", 0.003)])
def test_phrases_in_five_minutes_of_silence_are_timed_within_a_second(run, model, level):
    """One straddles 30 s, two share a stretch, and one ends the recording. A knock at 200 s gets no words."""
    phrases = [np.trim_zeros(spoken(phrase)) for phrase in PHRASES.values()]
    knock = hiss(0.5, 0.1) * np.exp(-np.arange(RATE // 2) / 500)
    samples, truth = placed([*phrases, knock], [12, 29, 118.5, 122.2, 297, 200], 300, level)
    (row,) = run([{"audio": wav(samples)}], f"model={model}", TIMED, "sampling.max_tokens=60").table.to_pylist()
    check_segments(row, 300)
    assert [re.findall("|".join(PHRASES), segment["text"]) for segment in row["segments"]] == [[w] for w in PHRASES]
    times = [(segment["start"], segment["end"]) for segment in row["segments"]]
    assert np.array(times) == pytest.approx(np.array(truth[:-1]), abs=1)
