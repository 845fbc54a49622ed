"""The real SmolVLM, SmolVLM2 and Whisper against transformers."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image, ImageDraw

import pipeline
from pipeline.config.compose import CONF
from pipeline.core.options import ModelOptions
from pipeline.models.families import MEDIA_FAMILIES
from pipeline.models.loading.checkpoint import Checkpoint
from tests.support.media import wav
from tests.support.media_reference import Reference, reference_for
from tests.support.media_rows import Clip, differ, distance, error_of, row_of
from tests.support.speech import spoken

BOUND = 0.05
SMOLVLM, SMOLVLM2 = "HuggingFaceTB/SmolVLM-256M-Instruct", "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
WHISPER = "openai/whisper-tiny"
SETTINGS = "sampling.max_tokens=8", "sampling.logprobs=3"


@pytest.fixture(autouse=True)
def forget_references():
    yield
    reference_for.cache_clear()


def disc(colour, size=(320, 240), left=60):
    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).ellipse((left, 40, left + 150, 190), colour)
    return image


@pytest.mark.slow
@pytest.mark.parametrize("split", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_smolvlm(run, split):
    size = (1000, 240) if split else (320, 240)  # a row of four tiles
    contents = [[disc(colour, size), "What colour is the circle?"] for colour in ("red", "blue")]
    result = run(list(map(row_of, contents)), "model=smolvlm_256m", *SETTINGS, f"media.split_images={split}")
    red, blue = result.table.to_pylist()
    assert error_of(red, SMOLVLM, contents[0], split=split) < BOUND
    assert red["num_input_tokens"] // 64 == (5 if split else 1)
    assert differ(red, blue)
    assert ("red" in red["generated_text"].lower(), "blue" in blue["generated_text"].lower()) == (True, True)


@pytest.mark.slow
def test_smolvlm_answers_alike_on_the_general_route(run, monkeypatch, tmp_path):
    """The copy's processor does not tile pictures, which the built-in family's does not either."""
    path = shutil.copytree(Checkpoint(ModelOptions(SMOLVLM)).weights.files[0].parent, tmp_path / "model")
    settings = json.loads((path / "preprocessor_config.json").read_text())
    (path / "preprocessor_config.json").write_text(json.dumps(settings | {"do_image_splitting": False}))
    contents = [[disc("red"), "What colour is the circle?"], [disc("red"), disc("blue"), "And the second?"]]
    job = list(map(row_of, contents)), f"model={path}", *SETTINGS
    built_in = run(*job).table.to_pylist()
    monkeypatch.delitem(MEDIA_FAMILIES, "idefics3")
    for row, expected in zip(run(*job).table.to_pylist(), built_in, strict=True):
        assert (row["error"], row["num_input_tokens"]) == (None, expected["num_input_tokens"])
        assert row["generated_text"] == expected["generated_text"]
        assert row["logprobs"] == pytest.approx(expected["logprobs"], abs=1e-3)


@pytest.mark.slow
def test_smolvlm2_on_frames(run):
    clips = (Clip(9, images=[disc(colour, left=10 * at) for at in range(9)]) for colour in ("red", "blue"))
    contents = [[clip, "Describe the video."] for clip in clips]
    red, blue = run(
        list(map(row_of, contents)), "model=smolvlm2_256m", *SETTINGS, "media.max_frames=3"
    ).table.to_pylist()
    assert error_of(red, SMOLVLM2, contents[0], frames=[3]) < BOUND
    assert differ(red, blue)


def test_whisper_detects_the_language_and_transcribes(run):
    sounds = [spoken("The weather is nice today."), spoken("Buenos días, ¿cómo está usted? Hace mucho calor.", "es")]
    settings = "model=whisper_tiny", *SETTINGS, "sampling.max_tokens=30"
    rows, reference = (
        run([{"audio": wav(samples)} for samples in sounds], *settings).table.to_pylist(),
        Reference(WHISPER),
    )
    for row, samples in zip(rows, sounds, strict=True):
        language, tokens, logprobs = reference.transcribe(samples, 30)
        assert (f"<|{row['spoken_language']}|>", row["generated_tokens"]) == (language, tokens)
        assert distance(row, logprobs) < BOUND
    assert [row["spoken_language"] for row in rows] == ["en", "es"]
    assert "today" in rows[0]["generated_text"]
    assert differ(*rows)


@pytest.mark.slow
def test_whisper_in_integers_says_the_same_with_the_same_bits(run):
    rows = [{"audio": wav(spoken(text))} for text in ("The weather is nice today.", "Please come to the market.")]
    job = rows, "model=whisper_tiny", "hardware=cpu", *SETTINGS
    integers = *job, "model.precision=int8", "cache.dtype=k16v8"
    full, rounded = (run(*settings).table.to_pydict() for settings in (job, integers))
    assert rounded["generated_text"] == full["generated_text"]
    assert 0 < np.abs(np.concatenate(rounded["logprobs"]) - np.concatenate(full["logprobs"])).max() < 0.3
    alone = run(*integers, "scheduler.max_running=1", "scheduler.chunk_tokens=100", "hardware.threads=1").table
    assert alone["logprobs"].to_pylist() == rounded["logprobs"]


@pytest.mark.slow
def test_whisper_hears_the_whole_of_any_length(run):
    words = ["morning", "weather", "country", "computer", "family"]
    sentences = [spoken(f"This sentence is about the {word}.") for word in words]

    def recording(seconds, count):
        """Sentences spread from its very start to its very end."""
        samples = np.zeros(round(seconds * 16_000), np.float32)
        for at, sentence in enumerate(sentences[:count]):
            start = (len(samples) - len(sentence)) * at // (count - 1)
            samples[start : start + len(sentence)] = sentence
        return samples

    plans = [(0, 0), (0.01, 0), (29.9, 3), (30.1, 3), (65, 5)]
    result = run([{"audio": wav(recording(*plan))} for plan in plans], "model=whisper_tiny", "sampling.max_tokens=60")
    empty, *rows = result.table.to_pylist()
    assert empty["error"].startswith("tokenize: ")
    assert result.metrics["media_encoded"] == 1 + 1 + 2 + 3
    for row, (_, count) in zip(rows, plans[1:], strict=True):
        places = [row["generated_text"].lower().find(word) for word in words[:count]]
        assert row["error"] is None
        assert -1 not in places, row["generated_text"]
        assert places == sorted(places)


def test_whisper_finds_the_language_after_silence_and_without_a_list_of_languages(run, tmp_path):
    path = shutil.copytree(Checkpoint(ModelOptions(WHISPER)).weights.files[0].parent, tmp_path / "model")
    rules = json.loads((path / "generation_config.json").read_text())
    (path / "generation_config.json").write_text(json.dumps({key: rules[key] for key in rules if key != "lang_to_id"}))
    speech = spoken("Buenos días, ¿cómo está usted? Hace mucho calor.", "es")
    table = run([{"audio": wav(np.concatenate([np.zeros(16_000 * 31), speech]))}], f"model={path}").table
    assert table["spoken_language"].to_pylist() == ["es"]


@pytest.mark.exhaustive
def test_granite_docling_reads_the_demos_receipt_as_doctags(tmp_path):
    rows = [{"image": str(CONF / "dataset/media/receipt.png"), "text": "Convert this page to docling."}]
    settings = ["model=granite_docling_258m", "hardware=cpu", f"output.path={tmp_path}/result"]
    (row,) = pipeline.run(rows, settings).table.to_pylist()
    assert (row["num_input_tokens"] // 64, row["finish_reason"]) == (17, "stop")
    assert row["generated_text"].startswith("<doctag>") and row["generated_text"].endswith("</doctag>")
    assert "Maple Bakery" in row["generated_text"] and "<fcel>Total<fcel>$7.50<nl>" in row["generated_text"]
