"""Each family that takes media, on each backend, against transformers."""

import pytest

from pipeline.media.audio import cut_at_pauses
from tests.support.hardware import only
from tests.support.jobs import steady
from tests.support.media import picture, wav
from tests.support.media_reference import ONE_TIMED_PASS, reference_for
from tests.support.media_rows import Clip, differ, distance, error_of, noise, row_of
from tests.support.multimodal import QWEN3

BOUND = 1e-3
SETTINGS = "sampling.max_tokens=6", "sampling.logprobs=5", "scheduler.chunk_tokens=37"
WIDE, TALL, OTHER = picture(1), picture(2, (24, 56)), picture(3)
PICTURES = [[WIDE, "What is it?"], [OTHER, "What is it?"], [WIDE, "Where?"], ["Is ", TALL, WIDE, " like ", OTHER]]
SHORT, LONG = Clip(3, seed=1), Clip(6, seed=2)
CLIPS = [[SHORT, "What is it?"], [Clip(3, seed=3), "What is it?"], ["A ", WIDE, LONG, " and ", SHORT, TALL, "?"]]
AUDIO = [[noise(1, 0), "Who?"], [noise(1, 1), "Who?"], ["A ", noise(0.315, 2), noise(2, 3), "?"], ["Only text"]]
CASES = {
    "idefics3": ("idefics3", [*PICTURES, ["Only text"]]),
    "idefics3 tiles": ("idefics3", PICTURES),
    "smolvlm": ("smolvlm", CLIPS),
    "janus": ("janus", [*PICTURES, ["Only text"]]),
    "qwen2_5_vl": ("qwen2_5_vl", [*PICTURES, ["Only text"]]),
    "qwen2_5_vl clips": ("qwen2_5_vl", CLIPS),
    "gemma3": ("gemma3", [*PICTURES, ["Only text"]]),
    "llama4 tiles": ("llama4", [*PICTURES, [picture(4, (20, 9)), picture(5, (300, 70)), "?"]]),
    "qwen2_audio": ("qwen2_audio", AUDIO),
}

MIXED = [*PICTURES[:3], ["Is ", TALL, WIDE, " in ", SHORT], ["Only text"]]
NEWER = dict.fromkeys([*QWEN3, "gemma4 large", "gemma4_unified"], MIXED)
NEWER["gemma4"] = [*MIXED, [TALL, " and ", noise(0.315, 2), noise(1, 3), "?"]]


def answers(run, hardware, path, name, dtype="float32"):
    contents, split = NEWER.get(name) or CASES[name][1], "tiles" in name
    settings = f"model={path}", *SETTINGS, *hardware.overrides(dtype), *(["media.split_images=true"] if split else [])
    result = run(list(map(row_of, contents)), *settings)
    rows = result.table.to_pylist()
    assert differ(rows[0], rows[1])
    assert result.metrics["prefill_tokens"] == result.metrics["prefill_tokens_optimal"]
    return max(error_of(row, path, content, split=split) for row, content in zip(rows, contents, strict=True))


@pytest.mark.parametrize("name", CASES)
def test_families(run, hardware, multimodal, name):
    assert answers(run, hardware, multimodal(CASES[name][0]), name) < BOUND


@only("cpu")
@pytest.mark.parametrize(
    "name",
    [
        name if name in ("qwen3_vl", "qwen3_5", "gemma4") else pytest.param(name, marks=pytest.mark.slow)
        for name in NEWER
    ],
)
def test_newer_families(run, hardware, multimodal, name):
    assert answers(run, hardware, multimodal(name), name) < BOUND


@pytest.mark.slow
@only("mlx", "torch", "torch triton", "metal", "cuda")
@pytest.mark.parametrize("name", NEWER)
def test_newer_families_on_devices(run, hardware, multimodal, name):
    assert answers(run, hardware, multimodal(name), name) < BOUND


@pytest.mark.slow
@only("cpu")
@pytest.mark.parametrize(
    ("name", "target", "broken"),
    [
        ("qwen3_vl", "qwen3_vl.Qwen3VL.encode", lambda _, modules, inputs: modules["visual"](*inputs.values())[1]),
        ("qwen3_vl", "qwen3_vl_text.interleaved_axes", lambda *_: (0, 0, 0, 0, 1, 1, 2, 2)),
        ("qwen3_5", "qwen3_vl.Qwen3VL.mrope_positions", lambda *_: None),
        ("gemma4 large", "gemma4.Gemma4.bidirectional", property(lambda _: False, lambda *_: None)),
    ],
    ids=["DeepStack", "interleaved axes", "positions", "both ways"],
)
def test_the_bound_catches_a_newer_family_without(run, hardware, multimodal, monkeypatch, name, target, broken):
    monkeypatch.setattr(f"pipeline.models.families.{target}", broken)
    assert answers(run, hardware, multimodal(name), name) > 10 * BOUND


@only("mlx", "torch", "torch triton", "metal", "cuda")
@pytest.mark.parametrize("name", ["smolvlm", "janus", "qwen2_5_vl clips", "qwen2_audio"])
def test_families_in_bfloat16(run, hardware, multimodal, name):
    assert answers(run, hardware, multimodal(CASES[name][0]), name, "bfloat16") < 0.6


@only("cpu")
def test_the_bound_catches_positions_on_one_axis(run, hardware, multimodal, monkeypatch):
    monkeypatch.setattr("pipeline.models.families.qwen2_5_vl.Qwen25VL.mrope_positions", lambda *_: None)
    assert answers(run, hardware, multimodal("qwen2_5_vl"), "qwen2_5_vl") > 100 * BOUND


@only("cpu")
def test_the_bound_catches_a_picture_that_is_read_one_way(run, hardware, multimodal, monkeypatch):
    monkeypatch.setattr("pipeline.models.families.gemma3.Gemma3.bidirectional", False)
    assert answers(run, hardware, multimodal("gemma3"), "gemma3") > 10 * BOUND


@only("cpu")
@pytest.mark.parametrize("name", ["gemma3", "llama4"])
def test_no_chunk_or_match_inside_a_picture_changes_a_bit(run, hardware, multimodal, name):
    rows, settings = list(map(row_of, PICTURES)), (f"model={multimodal(name)}", *SETTINGS, *hardware.overrides())
    whole = run(rows, *settings, "scheduler.chunk_tokens=512", "cache.enabled=false").table
    assert error_of(whole.to_pylist()[3], multimodal(name), PICTURES[3]) < BOUND
    cut = run(rows, *settings, "scheduler.chunk_tokens=3", "cache.page_size=3", "cache.device_size=130KiB")
    assert steady(cut.table) == steady(whole)


@pytest.mark.parametrize(
    ("options", "settings"),
    [([], {}), (["media.language=German", "media.translate=true"], {"language": "de", "task": "translate"})],
    ids=["detected", "given"],
)
def test_whisper(run, hardware, multimodal, tmp_path, options, settings):
    path, recordings = multimodal("whisper"), [noise(1 + seed / 5, seed) for seed in range(5)]
    for index, samples in enumerate(recordings):
        (tmp_path / f"{index}.wav").write_bytes(wav(samples))
    table = run(tmp_path, f"model={path}", *SETTINGS, *hardware.overrides(), *options).table.to_pylist()
    for row, samples in zip(table, recordings, strict=True):
        language, tokens, logprobs = reference_for(path).transcribe(samples, 6, **settings)
        assert (f"<|{row['spoken_language']}|>", row["generated_tokens"]) == (language, tokens)
        assert distance(row, logprobs) < BOUND
    assert differ(table[0], table[1])


def test_whisper_with_timestamps(run, hardware, multimodal):
    """The recordings are too short for a second pass."""
    path, recordings = multimodal("whisper timed"), [noise(0.5, seed) for seed in (1, 2)]
    settings = *SETTINGS, "sampling.max_tokens=16", "media.timestamps=true", *hardware.overrides()
    table = run([{"audio": wav(samples)} for samples in recordings], f"model={path}", *settings).table.to_pylist()
    for row, samples in zip(table, recordings, strict=True):
        language, tokens, logprobs = reference_for(path).transcribe(samples, 16, **ONE_TIMED_PASS)
        assert (f"<|{row['spoken_language']}|>", row["generated_tokens"]) == (language, tokens)
        assert distance(row, logprobs) < BOUND
    assert differ(table[0], table[1])


def test_whisper_joins_the_segments_of_a_long_recording(run, hardware, multimodal, tmp_path):
    path, samples = multimodal("whisper"), noise(5, 0)
    (tmp_path / "long.wav").write_bytes(wav(samples))
    result = run(tmp_path, f"model={path}", *SETTINGS, *hardware.overrides())
    (row,), spans = result.table.to_pylist(), cut_at_pauses(samples, 32_000)
    parts = [
        reference_for(path).transcribe(samples[slice(*span)], 6, language=row["spoken_language"]) for span in spans
    ]
    assert row["generated_tokens"] == [token for _, tokens, _ in parts for token in tokens]
    assert result.metrics["media_encoded"] == len(spans) > 2
    assert result.metrics["prefill_tokens"] == result.metrics["prefill_tokens_optimal"]
