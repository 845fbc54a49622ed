import json
import random
from types import SimpleNamespace

import pytest
from PIL import Image

from pipeline.core.options import MediaOptions, ModelOptions, PromptOptions
from pipeline.errors import RowError
from pipeline.media.loader import MediaLoader
from pipeline.models.loading.checkpoint import Checkpoint
from pipeline.prompts.builder import PromptBuilder
from pipeline.prompts.media.columns import MediaColumns
from pipeline.prompts.tokenizing.prompt_encoder import PromptEncoder


def build(checkpoint, row, answer_tokens=24, media=None, **options):
    options = PromptOptions(**{"overflow": "truncate"} | options)
    return PromptBuilder(options, checkpoint, list(row), media, answer_tokens).build(row)


def text(checkpoint, row, **options):
    return checkpoint.tokenizer.decode(build(checkpoint, row, **{"chat": False} | options).ids)


@pytest.fixture
def tokenised(monkeypatch):
    """The length of each text that is tokenised."""
    lengths, ids = [], PromptEncoder._ids
    monkeypatch.setattr(
        PromptEncoder,
        "_ids",
        lambda self, text, add_special_tokens: lengths.append(len(text)) or ids(self, text, add_special_tokens),
    )
    return lengths


@pytest.mark.parametrize(("answer_tokens", "room"), [(0, 1023), (24, 1000), (5000, 512)])
def test_room_is_left_for_the_answer(checkpoint, answer_tokens, room):
    fits, over = (build(checkpoint, {"text": "x" * n}, answer_tokens, chat=False) for n in (room, room + 1))
    assert (len(fits.ids), fits.truncated) == (room, False)
    assert (over.ids, over.truncated) == (fits.ids, True)


def test_without_truncation_only_a_full_context_fails(checkpoint):
    assert len(build(checkpoint, {"text": "x" * 1023}, chat=False, overflow="error").ids) == 1023
    with pytest.raises(RowError, match=r"has 1024 tokens.*prompt\.overflow=truncate"):
        build(checkpoint, {"text": "x" * 1024}, chat=False, overflow="error")


def test_the_longest_cells_are_cut_first(checkpoint):
    row = {"a": "a" * 5000, "b": {"c": ["b" * 700, "c" * 95]}, "n": 12}
    expected = f"<{'a' * 450}|{'b' * 450}|{'c' * 95}12>"
    assert text(checkpoint, row, template="<{{ a }}|{{ b.c | join('|') }}{{ n }}>", answer_tokens=23) == expected


def test_the_system_prompts_cells_are_cut(checkpoint):
    prompt = text(checkpoint, {"text": "Hi", "x": "x" * 2000}, system="[{{ x }}]", chat=True)
    assert len(prompt) > 900
    assert prompt == text(checkpoint, {"text": "Hi"}, system=f"[{'x' * prompt.count('x')}]", chat=True)


@pytest.mark.parametrize("character", ["猫", "e\u0301", "👩🏽\u200d🚀"])
def test_no_character_is_split(checkpoint, character):
    assert text(checkpoint, {"text": character * 2000}) == character * (1000 // len(character.encode()))


@pytest.mark.parametrize("store", [list, json.dumps])
def test_only_the_contents_of_messages_are_cut(checkpoint, store):
    def chat(length):
        parts = [{"type": "text", "text": "x" * length}, {"type": "text", "text": "Why?"}]
        return {"messages": store([{"role": "r" * 600, "content": "Hi"}, {"role": "user", "content": parts}])}

    built = build(checkpoint, chat(3000))
    assert built.ids == build(checkpoint, chat(1001 - len(build(checkpoint, chat(1)).ids))).ids
    assert len(built.ids) == 1000


def test_a_template_that_cannot_fit(checkpoint):
    with pytest.raises(RowError, match=r"even with its text cut short, the prompt has 1001 tokens.*answer needs 24"):
        build(checkpoint, {"a": "a" * 50}, template="x" * 1000 + "{{ a }}", chat=False)


def test_media_stay_whole_under_a_header_in_another_case(multimodal, tmp_path):
    checkpoint = Checkpoint(ModelOptions(str(multimodal("idefics3"))))
    Image.new("RGB", (32, 32)).save(tmp_path / "a.png")
    row = {"Image": "./" * 900 + "a.png", "text": "x" * 9000}
    loader = MediaLoader(MediaOptions(), str(tmp_path), checkpoint.media.accepted_media)
    options = SimpleNamespace(media=MediaOptions(), dataset=SimpleNamespace(media=None))
    media = MediaColumns(options, list(row), str(tmp_path), False), loader
    built = build(checkpoint, row, media=media, template="{{ text }}{{ image }}")
    assert (len(built.ids), len(built.media)) == (checkpoint.architecture.context_length - 24, 1)


@pytest.mark.parametrize("words", [9000, 40_000, 4_000_000])
def test_a_real_tokenizer_fills_the_room_in_a_few_tries(real, tokenised, words):
    vocabulary = ["the", "naïve", "internationalisation", "12,345", "of", "prompts.\n"]
    cell = " ".join(random.Random(words).choices(vocabulary, k=9000)) * (words // 9000)
    built = build(real, {"a": cell}, template="[{{ a }}]")
    assert len(tokenised) <= 12
    assert max(tokenised) <= 8 * 8192
    kept = real.tokenizer.decode(built.ids).partition("[")[2].partition("]")[0]
    chats = [[{"role": "user", "content": f"[{cell[: len(kept) + more]}]"}] for more in (0, 1)]
    fits, over = real.tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    assert built.ids == fits
    assert len(fits) <= 8192 - 24 < len(over)


@pytest.mark.parametrize("template", [None, "{{ text }}"])
def test_a_huge_cell_is_judged_by_its_length(checkpoint, tokenised, template):
    with pytest.raises(RowError, match=r"limit of [\d,]+ characters.*prompt\.overflow=truncate"):
        build(checkpoint, {"text": "x" * 60_000_000}, template=template, overflow="error")
    assert not tokenised


def test_the_column_exists_only_with_truncation(run):
    rows = [{"text": "x"}, {"text": "x" * 2000}]
    table = run(rows, "prompt.overflow=truncate").table
    assert table["prompt_truncated"].to_pylist() == [False, True]
    assert table["num_input_tokens"][1].as_py() == 1020
    assert "prompt_truncated" not in run(rows[:1]).table.column_names
