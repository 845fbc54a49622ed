"""With media too, a row's bits are those of the row run alone with every cache off, and each item is encoded once."""

from itertools import accumulate

import pytest
from PIL import Image

from pipeline.cache.radix import RadixTree
from pipeline.engine.embedder import MAX_THREADS
from pipeline.errors import Refusal
from pipeline.models.families.janus import Janus
from tests.support.media import encoded, picture, tone, wav
from tests.support.media_rows import Clip, noise, row_of

COLD = "cache.enabled=false", "scheduler.max_running=1", "scheduler.merge_duplicates=false", "media.cache_size=1"
SETTINGS = "sampling.logprobs=2", "sampling.temperature=0.8"
A, B = picture(1), picture(2, (24, 56))
PICTURES = [[A, "one"], [A, B, "two"], [B, A, "two"], [A, A], ["see ", A, "one"], [A, "one more"], ["no picture"]]
X, Y = noise(1, 0), noise(3, 1)
CONTENTS = {
    "smolvlm": [*PICTURES, [Clip(4), A, "?"]],
    "qwen2_5_vl": [*PICTURES, [Clip(4), A, "?"]],
    "janus": PICTURES,
    "qwen2_audio": [[X, "one"], [X, "two"], [Y, X]],
}


def bits(result):
    assert not result.metrics["rows_failed"]
    return result.table.select(["generated_tokens", "logprobs", "top_logprobs"]).to_pylist()


@pytest.mark.parametrize("family", [*CONTENTS, "whisper"])
def test_speed_settings_change_no_bit(run, multimodal, family):
    """Chunks end inside items, and with short ones a later row's hit ends inside an item too."""
    rows = list(map(row_of, CONTENTS[family])) if family in CONTENTS else [{"audio": wav(pcm)} for pcm in (X, Y, X)]
    job = rows, f"model={multimodal(family)}", *SETTINGS, *["media.split_images=true"] * (family == "smolvlm")
    expected = bits(run(*job, *COLD))
    for settings in (
        ["scheduler.chunk_tokens=1"],
        ["scheduler.chunk_tokens=7", "cache.page_size=1", "hardware.threads=3"],
        ["scheduler.chunk_tokens=64", "prefix_match.enabled=false", "hardware.threads=1"],
    ):
        assert bits(run(*job, *settings)) == expected


def test_a_hit_that_ends_inside_a_picture(run, multimodal):
    """The first row enters the tree in pieces, and the second row's picture pushes only its last pieces out."""
    rows = [row_of([A, "one"]), row_of([B, "two"]), row_of([A, "one again"])]
    job = rows, f"model={multimodal('idefics3')}", *SETTINGS, "media.split_images=true", "prefix_match.enabled=false"
    small = "scheduler.chunk_tokens=7", "scheduler.max_running=1", "cache.page_size=1", f"cache.device_size={140 * 256}"
    result = run(*job, *small)
    assert bits(result) == bits(run(*job, *COLD))
    assert 10 < result.table["num_cached_tokens"][2].as_py() < 80


@pytest.mark.parametrize("family", ["qwen3_vl", pytest.param("gemma4 large", marks=pytest.mark.slow)])
def test_a_hit_that_ends_inside_a_picture_of_a_newer_family(run, multimodal, monkeypatch, family):
    """Every match is cut short, as if the end of the picture had been evicted."""
    rows = [row_of([A, "one"]), row_of([A, "two"])]
    job = rows, f"model={multimodal(family)}", *SETTINGS, "scheduler.max_running=1", "scheduler.chunk_tokens=7"
    expected, match = bits(run(*job, *COLD)), RadixTree.match
    monkeypatch.setattr(RadixTree, "match", lambda tree, keys, limit: match(tree, keys, min(limit, 19)))
    result = run(*job)
    assert result.table["num_cached_tokens"].to_pylist() == [0, 19]
    assert bits(result) == expected


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5", "gemma4 large"])
def test_newer_families_keep_their_bits_through_forks_and_preemption(run, multimodal, family):
    rows = [row_of([picture(seed % 4), "?" * (1 + seed)]) for seed in range(6)]
    job = rows, f"model={multimodal(family)}", *SETTINGS, "sampling.max_tokens=60", "sampling.ignore_eos=true"
    size = {"qwen3_vl": "100KiB", "qwen3_5": "200KiB", "gemma4 large": "250KiB"}[family]
    result = run(*job, "sampling.n=2", f"cache.device_size={size}", "cache.page_size=4", "scheduler.chunk_tokens=13")
    assert result.metrics["preemptions"]
    assert bits(result) == bits(run(*job, "sampling.n=2", *COLD))


def test_preemption(run, multimodal):
    rows = [row_of([picture(seed), "?"]) for seed in range(12)]
    job = rows, f"model={multimodal('qwen2_5_vl')}", *SETTINGS, "sampling.max_tokens=40", "sampling.ignore_eos=true"
    result = run(*job, f"cache.device_size={200 * 256}", "cache.page_size=4", "media.cache_size=1")
    assert result.metrics["preemptions"]
    assert bits(result) == bits(run(*job, *COLD))


@pytest.mark.slow
def test_red_blue_red_and_then_two_thousand_others(run, multimodal):
    red, blue = (encoded(Image.new("RGB", (8, 8), colour)) for colour in ("red", "blue"))
    images = [red, blue, red, *(encoded(picture(seed, (8, 8))) for seed in range(2000))]
    job = f"model={multimodal('janus')}", "prompt.template=?", "sampling.logprobs=2", "sampling.max_tokens=1"
    result = run([{"image": image} for image in images], *job, "media.cache_size=64KiB", "cache.device_size=1MiB")
    found = bits(result)
    assert found[0] == found[2]
    assert len({str(row) for row in found}) == result.metrics["media_encoded"] == 2002
    assert found[::50] == bits(run([{"image": image} for image in images[::50]], *job, *COLD))


def test_one_buffer_in_two_shapes_or_at_two_rates_is_two_items(run, multimodal):
    pixels = picture(size=(64, 32))
    images = [encoded(pixels, "BMP"), encoded(Image.frombytes("RGB", (32, 64), pixels.tobytes()), "BMP")]
    sounds = [{"array": tone(0.5).tolist(), "sampling_rate": rate} for rate in (8000, 16_000)]
    for family, rows in (
        ("janus", [{"image": image, "text": "?"} for image in images]),
        ("whisper", [{"audio": sound} for sound in sounds]),
    ):
        result = run(rows, f"model={multimodal(family)}", "sampling.logprobs=2")
        assert result.metrics["media_encoded"] == 2
        assert bits(result)[0] != bits(result)[1]


@pytest.mark.parametrize("as_folder", [False, True])
def test_a_file_overwritten_at_the_same_path_is_another_job(run, multimodal, tmp_path, write_rows, as_folder):
    (tmp_path / "in").mkdir()
    dataset = tmp_path / "in" if as_folder else write_rows([{"image": "in/a.png"}])
    job = (
        dataset,
        f"model={multimodal('janus')}",
        "sampling.logprobs=2",
        "prompt.template=?",
        f"output.path={tmp_path}/o",
    )
    A.save(tmp_path / "in" / "a.png")
    before = bits(run(*job))
    picture(5).save(tmp_path / "in" / "a.png")
    with pytest.raises(Refusal, match="the media of row 0"):
        run(*job)
    assert bits(run(*job, "output.overwrite=true")) != before


@pytest.mark.parametrize(
    ("settings", "encoded_count"),
    [
        (["media.cache_size=1"], 3),  # its tokens are cached, so its embeddings are not needed
        (["cache.enabled=false", "prefix_match.enabled=false"], 3),
        (["cache.enabled=false", "prefix_match.enabled=false", "media.cache_size=1"], 12),
    ],
)
def test_an_item_is_encoded_once_while_either_cache_holds_it(run, multimodal, settings, encoded_count):
    rows = [row_of([picture(seed), question]) for question in "abcd" for seed in range(3)]
    metrics = run(rows, f"model={multimodal('janus')}", *settings).metrics
    assert (metrics["media_items"], metrics["media_encoded"]) == (12, encoded_count)


def test_only_a_few_items_are_decoded_ahead_of_the_model(run, multimodal, monkeypatch):
    waiting, prepare, encode = [0], Janus.prepare, Janus.encode
    monkeypatch.setattr(Janus, "prepare", lambda *given, **named: waiting.append(1) or prepare(*given, **named))
    monkeypatch.setattr(Janus, "encode", lambda *given: waiting.append(-1) or encode(*given))
    run([row_of([picture(seed), "?"]) for seed in range(60)], f"model={multimodal('janus')}")
    assert waiting.count(1) == 60
    assert 1 < max(accumulate(waiting)) <= MAX_THREADS + 1
