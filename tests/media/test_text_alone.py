"""A multimodal checkpoint runs on text with neither its encoder nor its processor."""

import shutil

import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, is_torchvision_available

from pipeline.core.compatibility import FIRST_VERSION, Behaviour
from pipeline.errors import Refusal
from tests.support.any_type import save_any
from tests.support.checkpoints import reference_logprobs
from tests.support.media import encoded, picture
from tests.support.media_rows import distance, row_of
from tests.support.templates import template_source

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
TAKES_BOTH = (
    "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}[{% for part in m.content %}"
    "{{ part.text or '<|image_pad|>' }}{% endfor %}]{% endif %}{% endfor %}"
)
PICTURE_ROW = [{"image": encoded(picture()), "text": "?"}]


@pytest.fixture(scope="module")
def mistral3(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mistral3")
    return folder, save_any("mistral3", folder)


def edit_weights(source, target, rename):
    """A copy with its weights renamed, and without those whose name becomes None."""
    shutil.copytree(source, target)
    weights = {rename(name): tensor for name, tensor in load_file(source / "model.safetensors").items()}
    save_file({name: tensor for name, tensor in weights.items() if name}, target / "model.safetensors")
    return target


@pytest.mark.parametrize(
    ("decoder", "head"),
    [
        ("language_model.model.", "language_model.lm_head."),
        ("model.language_model.", "lm_head."),
        ("llm.", "llm.lm_head."),
    ],
)
def test_the_decoder_is_ours_under_any_prefix(run, mistral3, tmp_path, decoder, head):
    def rename(name):
        if name.startswith("language_model."):
            return name.replace("language_model.model.", decoder).replace("language_model.lm_head.", head)
        return None

    folder, reference = mistral3
    path = edit_weights(folder, tmp_path / "model", rename)
    result = run([{"messages": CHAT}], f"model={path}", "sampling.logprobs=3", "cache.dtype=float32")
    (row,) = result.table.to_pylist()
    prompt = AutoTokenizer.from_pretrained(path).apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    assert (result.metrics["route"], row["num_input_tokens"]) == ("built_in", len(prompt))
    assert distance(row, reference_logprobs(reference, prompt, row["generated_tokens"])) < 1e-3


def test_media_is_refused_with_the_reason(run, mistral3, tmp_path):
    path = shutil.copytree(mistral3[0], tmp_path / "model")
    with pytest.raises(Refusal, match=r"'image' is image.* cannot be run: it has no preprocessor_config\.json"):
        run(PICTURE_ROW, f"model={path}")
    (error,) = run([row_of([picture(), "?"])], f"model={path}").table["error"].to_pylist()
    assert error.endswith("media cannot be run: it has no preprocessor_config.json")


@pytest.mark.skipif(is_torchvision_available(), reason="needs a machine without torchvision")
def test_a_processor_that_needs_torchvision_names_the_extra(run, mistral3, tmp_path):
    path = shutil.copytree(mistral3[0], tmp_path / "model")
    (path / "preprocessor_config.json").write_text('{"image_processor_type": "PixtralImageProcessorFast"}')
    with pytest.raises(Refusal, match=r"needs torchvision.*prefold\[vision\]"):
        run(PICTURE_ROW, f"model={path}")
    assert run([{"text": "?"}], f"model={path}").metrics["rows_failed"] == 0


@pytest.mark.parametrize("family", ["qwen3_vl", pytest.param("gemma3", marks=pytest.mark.slow)])
def test_a_built_in_family_needs_no_encoder_or_processor_for_text(run, multimodal, tmp_path, family):
    rows, settings = [row_of(["Why?"])], ["sampling.logprobs=2"]
    expected = run(rows, f"model={multimodal(family)}", *settings).table["logprobs"]
    path = edit_weights(multimodal(family), tmp_path / "model", lambda name: None if "vis" in name else name)
    text, shown = run([*rows, row_of([picture(), "?"])], f"model={path}", *settings).table.to_pylist()
    assert text["logprobs"] == expected[0].as_py()
    assert "The checkpoint has no weight vis" in shown["error"]
    with pytest.raises(Refusal, match="The checkpoint has no weight vis"):
        run(PICTURE_ROW, f"model={path}")
    (path / "preprocessor_config.json").unlink()
    assert run(rows, f"model={path}", *settings).table["logprobs"] == expected


def test_a_model_that_changes_its_decoders_logits_is_run_whole(run, mistral3, monkeypatch):
    whole = type(mistral3[1])
    forward = whole.forward

    def doubled(*arguments, **named):
        output = forward(*arguments, **named)
        output.logits = output.logits * 2
        return output

    monkeypatch.setattr(whole, "forward", doubled)
    assert run([{"text": "?"}], f"model={mistral3[0]}").metrics["route"] == "general"


def test_text_goes_as_a_string_to_a_template_that_takes_one(run, multimodal, tmp_path):
    """Gemma 4's template puts a space after a system prompt that comes as a list of parts."""
    template = tmp_path / "template.jinja"
    template.write_text(TAKES_BOTH)
    result = run([{"messages": CHAT}], f"model={multimodal('qwen3_vl')}", f"prompt.chat_template={template}")
    assert result.table["num_input_tokens"].to_pylist() == [len("Be brief.Why?")]


def test_a_template_that_takes_only_strings_in_alternating_turns(run, mistral3, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text(template_source("mistral"))
    assert not run([{"text": "?"}], f"model={mistral3[0]}", f"prompt.chat_template={template}").metrics["rows_failed"]


def test_a_folder_of_the_first_release_goes_on_without_media(run, multimodal, tmp_path, monkeypatch, caplog):
    """That release ran Qwen3.5 as a text model."""
    rows = [row_of(["one", "two"]), row_of([picture(), "?"])]
    template = tmp_path / "template.jinja"
    template.write_text(TAKES_BOTH)
    job = rows, f"model={multimodal('qwen3_5')}", f"prompt.chat_template={template}"
    with monkeypatch.context() as patch:
        patch.setattr("pipeline.inputs.dataset.Behaviour", lambda: Behaviour(FIRST_VERSION))
        run(*job, f"output.path={tmp_path}/old", "dataset.limit=1")
    old, new = run(*job, f"output.path={tmp_path}/old").table, run(*job).table
    assert "still gives this model no images" in caplog.text
    assert old.schema == new.schema
    assert old["num_input_tokens"][0].as_py() == new["num_input_tokens"][0].as_py() + len("\n")
    assert ("not text" in old["error"][1].as_py(), new["error"][1].as_py()) == (True, None)


def test_a_text_model_may_draft_for_it(run, mistral3, tiny):
    job = [{"text": text} for text in ("Why?", "How so", "No.")], f"model={mistral3[0]}", "sampling.logprobs=1"
    drafted = run(*job, "speculation=draft", f"speculation.model={tiny}")
    assert drafted.metrics["draft_tokens"]
    assert drafted.table["logprobs"] == run(*job).table["logprobs"]
