"""Media as users give it: in cells, templates, conversations and folders."""

import base64

import pytest

from pipeline.core.step import MediaPlaceholder
from pipeline.errors import Refusal
from pipeline.media import loader
from pipeline.media.item import Item, from_cell, to_cell
from pipeline.media.source import Source
from pipeline.models.families.janus import Janus
from tests.support.media import encoded, paged, picture, tone, video, wav
from tests.support.media_rows import Clip, error_of, noise, row_of

A, B = picture(1), picture(2)
BOUND = 0.02  # the cache is float16


@pytest.fixture
def look(run, multimodal):
    def job(dataset, *overrides, family="smolvlm"):
        return run(dataset, f"model={multimodal(family)}", "sampling.logprobs=2", *overrides).table.to_pylist()

    return job


@pytest.fixture
def smolvlm(multimodal):
    return multimodal("smolvlm")


def test_every_form_of_a_picture_is_one_item(run, smolvlm, tmp_path):
    (tmp_path / "a.png").write_bytes(data := encoded(A))
    text = base64.b64encode(data).decode()
    part = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{text}"}}
    forms = [
        "a.png",
        str(tmp_path / "a.png"),
        text,
        part["image_url"]["url"],
        {"bytes": text, "path": None},
        ["a.png"],
        [part],
    ]
    result = run([{"image": form, "prompt": "?"} for form in forms], f"model={smolvlm}", "sampling.logprobs=2")
    assert (result.metrics["media_items"], result.metrics["media_encoded"]) == (7, 1)
    assert error_of(result.table.to_pylist()[-1], smolvlm, [A, "?"]) < BOUND


@pytest.mark.parametrize(
    ("template", "content"),
    [
        ("{{ q }}", [A, A, B, "Why?"]),
        ("{{ q }} {{ image }}!", [A, B, "Why? ", A, "!"]),
        ("{{ images[1] }} or {{ image }}", [B, " or ", A]),
        ("{% for each in images %}{{ loop.index }}:{{ each }}{% endfor %}{{ image }}", ["1:", A, "2:", B, A]),
        ("{{ images[1:] }}{{ image | replace('0', '7') }}", [B, A]),
        ("{% if image %}Say{% endif %}{{ images }}", [A, "Say", A, B]),
    ],
)
def test_a_template_places_items_and_the_others_come_first(look, smolvlm, template, content):
    (row,) = look([{"image": A, "images": [A, B], "q": "Why?"}], f"prompt.template={template}")
    assert error_of(row, smolvlm, content) < BOUND


def test_empty_parts_of_a_conversation_take_the_columns_items(look, smolvlm):
    parts = [{"type": "text", "text": "a"}, {"type": "image"}, {"type": "text", "text": "b"}, {"type": "image"}]
    rows = [{"images": images, "messages": [{"role": "user", "content": parts}]} for images in ([A, B], [A])]
    whole, short = look(rows)
    assert error_of(whole, smolvlm, ["a", A, "b", B]) < BOUND
    assert "empty image part" in short["error"]


def test_empty_parts_take_items_of_their_kind_and_leave_none_over(look, smolvlm):
    clip, messages = Clip(2), [{"role": "user", "content": [{"type": "image"}, {"type": "video"}]}]
    whole, spare = look([{"video": clip.data, "images": images, "Messages": messages} for images in ([A], [A, B])])
    assert error_of(whole, smolvlm, [A, clip]) < BOUND
    assert "'images' has 2 items, and the messages have parts for 1" in spare["error"]


@pytest.mark.parametrize(
    "template", ["{{ image | urlencode }}", "{{ images[0].endswith('g') }}", "{{ (image | string)[:9] }}"]
)
def test_a_media_cell_is_not_text(look, template):
    assert look([{"image": A, "images": [A]}], f"prompt.template={template}")[0]["error"].startswith("tokenize: ")


def test_relative_paths_start_at_each_tables_own_folder(look, smolvlm, tmp_path):
    for name, image in {"test": A, "train": B, ".": picture(3)}.items():
        (tmp_path / "in" / name).mkdir(parents=True, exist_ok=True)
        image.save(tmp_path / "in" / name / "0.png")
        if name != ".":
            (tmp_path / "in" / name / "metadata.csv").write_text("file_name,text\n0.png,?\n")
    for row, image in zip(look(tmp_path / "in"), (A, B), strict=True):
        assert error_of(row, smolvlm, [image, "?"]) < BOUND


def test_a_long_file_in_a_cell_travels_once():
    items = [Item(Source("audio", data=b"sound"), "audio", "digest", samples=(at, at + 1)) for at in range(3)]
    media = [MediaPlaceholder(item, ((at, 1),)) for at, item in enumerate(items)]
    assert [entry["data"] for entry in to_cell(media)] == [b"sound", None, None]
    assert from_cell(to_cell(media)) == media


def test_a_document_is_not_read_for_each_of_its_pages(look, tmp_path, monkeypatch):
    (tmp_path / "in").mkdir()
    for name in range(3):
        (tmp_path / "in" / f"{name}.tiff").write_bytes(paged([picture(20 * name + at) for at in range(20)], "TIFF"))
    reads, read = [], loader.read
    monkeypatch.setattr(loader, "DOCUMENT_BYTES", 1)
    monkeypatch.setattr(loader, "read", lambda source, *given: reads.append(source) or read(source, *given))
    assert not any(row["error"] for row in look(tmp_path / "in", "prompt.template=?"))
    assert len(reads) < 40


def test_qwen_shrinks_a_picture_to_a_number_of_tokens(look):
    rows = [{"image": picture(size=(80, 80)), "text": "?"}]
    default, small = (look(rows, *settings, family="qwen2_5_vl")[0] for settings in ([], ["media.max_image_tokens=9"]))
    assert default["num_input_tokens"] - small["num_input_tokens"] == 25 - 9


def test_a_named_column_and_a_row_without_media(look, smolvlm):
    with_one, without = look([{"scan": A, "q": "?"}, {"scan": None, "q": "?"}], "dataset.media=scan")
    assert error_of(with_one, smolvlm, [A, "?"]) < BOUND
    assert (without["error"], without["num_input_tokens"]) == (None, with_one["num_input_tokens"] - 19)


def test_raw_completion_has_one_bos_and_the_span(look):
    plain, spelled = (
        look([{"image": A}], "prompt.chat=false", f"prompt.template={start}{{{{ image }}}}x", family="janus")[0]
        for start in ("", "<s>")
    )
    assert plain["num_input_tokens"] == 1 + 18 + 1
    assert plain["logprobs"] == spelled["logprobs"]


def test_a_cell_that_spells_a_placeholder_is_text(look):
    plain, spelled = look([{"image": A, "text": text} for text in ("", "<image><video>")])
    assert spelled["num_input_tokens"] == plain["num_input_tokens"] + len("<image><video>")


def test_a_count_mismatch_is_a_row_error(look, monkeypatch):
    assert "2 media placeholders for 1 items" in look([{"image": A}], "prompt.template=<image>?")[0]["error"]
    encode = Janus.encode
    monkeypatch.setattr(Janus, "encode", lambda *given: encode(*given)[1:])
    assert "gave 15 rows for 16 placeholders" in look([{"image": A, "text": "?"}], family="janus")[0]["error"]


def test_frames_are_shared_among_a_rows_clips(look, smolvlm):
    long, short, still = Clip(12, seed=1), Clip(4, seed=2), Clip(1, seed=3)
    contents = [[long, "?"], [long, A, short, "?"], [still, "?"], [A, "?"], [still] * 9]
    rows = look(list(map(row_of, contents)), "media.max_frames=8")
    assert [row["num_frames"] for row in rows] == [8, 8, 1, None, None]
    assert error_of(rows[1], smolvlm, contents[1], frames=[6, 2]) < BOUND
    assert "media.max_frames" in rows[4]["error"]


def test_a_folder_with_pages_and_a_clip(look, smolvlm, tmp_path):
    (tmp_path / "in" / "sub").mkdir(parents=True)
    files = {
        "[1] a.png": encoded(A),
        "b.tiff": paged([A, B], "TIFF"),
        "c.pdf": paged([A, B]),
        "sub/d.mp4": video([A, B]),
    }
    for name, data in (files | {"sub/e.wav": wav(tone()), "sub/f.jpg": b"not a picture"}).items():
        (tmp_path / "in" / name).write_bytes(data)
    rows = look(tmp_path / "in", "prompt.template={{ path }}:{{ image }}")
    assert [(row["path"], row["page"]) for row in rows[1:5]] == [
        ("b.tiff", 1),
        ("b.tiff", 2),
        ("c.pdf", 1),
        ("c.pdf", 2),
    ]
    assert error_of(rows[0], smolvlm, ["[1] a.png:", A]) < BOUND
    assert error_of(rows[2], smolvlm, ["b.tiff:", B]) < BOUND
    assert rows[3]["logprobs"] != rows[4]["logprobs"]
    assert rows[5]["num_frames"] == 2
    assert rows[6]["error"] == "tokenize: e.wav: it is audio, and the model takes only image and video"
    assert rows[7]["error"].startswith("tokenize: f.jpg: ")


def test_a_document_in_a_cell_shows_all_its_pages(look, smolvlm):
    rows = look([{"image": paged(pages, "TIFF"), "text": "?"} for pages in ([A, B], [A] * 31)])
    assert error_of(rows[0], smolvlm, [A, B, "?"]) < BOUND
    assert "31 pages" in rows[1]["error"]


def test_bad_media_fails_only_its_own_rows(look, tmp_path):
    jpeg = encoded(picture(size=(200, 200)), "JPEG")
    for name, data in {"good.jpg": jpeg, "cut.jpg": jpeg[:-300], "huge.png": encoded(picture(size=(400, 400)))}.items():
        (tmp_path / name).write_bytes(data)
    names = ["good.jpg", "cut.jpg", "cut.jpg", "absent.jpg", "huge.png", "http://127.0.0.1:9/a.jpg", "good.jpg"]
    rows = look(
        [{"image": name, "text": str(at)} for at, name in enumerate(names)], "media.max_pixels=50000", "sampling.n=2"
    )
    errors = [row["error"] for row in rows[::2]]
    assert errors == [row["error"] for row in rows[1::2]]
    assert errors[0] is errors[6] is None
    assert errors[1] == errors[2]
    for error, words in zip(
        errors[2:6], ["prefill: cut.jpg", "tokenize: absent.jpg", "max_pixels", "allow_remote"], strict=True
    ):
        assert words in error


def test_a_file_that_changes_during_the_job_is_not_taken_for_the_old_one(look, tmp_path, monkeypatch):
    A.save(tmp_path / "a.png")
    prepare = Janus.prepare
    monkeypatch.setattr(
        Janus, "prepare", lambda *given, **named: B.save(tmp_path / "a.png") or prepare(*given, **named)
    )
    assert "changed while" in look([{"image": "a.png", "text": "?"}], family="janus")[0]["error"]


def test_whisper_takes_a_clips_sound_and_several_samples(look):
    rows = [{"video": video([A, B], samples=noise(1, 0))}, {"video": video([A, B])}, {"video": None}]
    table = look(rows, "sampling.n=2", "sampling.temperature=2", family="whisper")
    assert table[0]["generated_tokens"] != table[1]["generated_tokens"]
    assert [row["error"] is None for row in table] == [True] * 2 + [False] * 4


def test_long_sound_is_several_items_and_too_little_is_an_error(look, run, multimodal):
    result = run([row_of([noise(5, 0), "?"]), row_of([noise(0.01, 0), "?"])], f"model={multimodal('qwen2_audio')}")
    assert result.metrics["media_items"] == 3
    assert result.table["error"][0].as_py() is None
    assert "too short" in result.table["error"][1].as_py()


@pytest.mark.parametrize(
    ("family", "rows", "options", "message"),
    [
        (None, {"image": "a.png", "text": "?"}, [], "'image' is image.*model=smolvlm_256m"),
        (None, {"audio": "a.wav", "text": "?"}, [], "model=whisper_base"),
        (None, {"scan": "a.png", "text": "?"}, ["dataset.media=scan"], "model=smolvlm_256m"),
        (None, {"text": "?"}, ["media.max_frames=3"], "max_frames does not apply"),
        ("idefics3", {"video": "a.mp4", "text": "?"}, [], "model=smolvlm2_256m"),
        ("idefics3", {"image": "a.png"}, [], "Ask something"),
        ("idefics3", {"scan": "a.png", "text": "?"}, ["dataset.media=scna"], "not a column"),
        ("janus", {"image": "a.png", "text": "?"}, ["media.split_images=true"], "split_images does not apply"),
        ("janus", {"image": "a.png", "text": "?"}, ["media.language=de"], "language does not apply"),
        ("whisper", {"audio": "a.wav"}, ["media.max_frames=2"], "max_frames does not apply"),
        ("whisper", {"text": "?"}, [], "needs audio"),
        ("whisper", {"audio": "a.wav"}, ["prompt.template=Hi"], "only transcribes"),
        ("whisper", {"audio": "a.wav"}, ["media.language=Germn"], "Did you mean 'german'"),
        ("whisper", {"audio": "a.wav"}, ["cache.page_size=5"], "must divide"),
        ("whisper", {"audio": "a.wav"}, ["media.timestamps=true"], "needs timestamp tokens"),
        ("whisper timed", {"audio": "a.wav"}, ["media.timestamps=true", "sampling.stop=x"], "with sampling.stop:"),
        ("qwen2_audio", {"audio": "a.wav", "text": "?"}, ["media.timestamps=true"], "timestamps does not apply"),
    ],
)
def test_refusals(run, multimodal, family, rows, options, message):
    with pytest.raises(Refusal, match=message):
        run([rows], *options, *([f"model={multimodal(family)}"] if family else []))


def test_a_text_model_refuses_a_folder_and_parts_but_can_read_cells_as_text(run, tmp_path):
    (tmp_path / "in").mkdir()
    A.save(tmp_path / "in" / "a.png")
    with pytest.raises(Refusal, match="model=smolvlm_256m"):
        run(tmp_path / "in", "prompt.template=?")
    assert "smolvlm_256m" in run([row_of([A, "?"])]).table["error"][0].as_py()
    settings = "media.enabled=false", "prompt.chat=false", "prompt.template={{ image }}"
    assert run([{"image": "a.png"}], *settings).table["num_input_tokens"][0].as_py() == len("a.png")
