"""Checkpoints that were trained to give something other than the next token."""

import json
import shutil

import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, AutoModelForTokenClassification

from pipeline.errors import Refusal
from tests.support.checkpoints import save_tiny

ROWS = [{"text": "a"}, {"text": "b"}]
NEEDS_LOGITS = [[], ["dag=score"], ["dry_run=true"]]


def save_as(kind, source, folder, **settings):
    shutil.copytree(source, folder)
    torch.manual_seed(0)
    kind.from_config(AutoConfig.from_pretrained(source, **settings)).save_pretrained(folder)
    return folder


def relabel(folder, architectures):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"architectures": architectures}))


@pytest.fixture
def classifier(tiny, tmp_path):
    """With tied embeddings, nothing that a language model loads is missing."""
    return save_as(AutoModelForSequenceClassification, tiny, tmp_path / "classifier", tie_word_embeddings=True)


@pytest.mark.parametrize("task", NEEDS_LOGITS)
def test_a_classifier_is_not_run_as_a_language_model(run, classifier, task):
    with pytest.raises(Refusal, match=r"LlamaForSequenceClassification.*not a language model"):
        run(ROWS, f"model={classifier}", *task)


def test_nor_on_the_general_route(run, tmp_path):
    gpt2 = save_tiny(tmp_path / "gpt2", "gpt2", head_dim=None)
    with pytest.raises(Refusal, match="GPT2ForTokenClassification"):
        run(ROWS, f"model={save_as(AutoModelForTokenClassification, gpt2, tmp_path / 'tagger')}")


@pytest.mark.parametrize("architectures", [["LlamaForRewardModel"], ["LlamaForCausalLM"], None])
def test_nor_under_another_name(run, classifier, architectures):
    relabel(classifier, architectures)
    with pytest.raises(Refusal, match="not a language model"):
        run(ROWS, f"model={classifier}")


def test_nor_as_a_draft_model(run, classifier):
    with pytest.raises(Refusal, match="not a language model"):
        run(ROWS, "speculation=draft", f"speculation.model={classifier}")


@pytest.mark.parametrize("tied", [False, True])
def test_a_backbone_without_a_head_is_refused(run, tiny, tmp_path, tied):
    backbone = save_as(AutoModel, tiny, tmp_path / "backbone", tie_word_embeddings=tied)
    with pytest.raises(Refusal, match="LlamaModel, which has no language-model head"):
        run(ROWS, f"model={backbone}")


def test_a_backbone_whose_embeddings_are_its_head_runs_with_a_warning(run, tmp_path, caplog):
    gpt2 = save_tiny(tmp_path / "gpt2", "gpt2", head_dim=None)
    AutoModel.from_pretrained(gpt2).save_pretrained(backbone := shutil.copytree(gpt2, tmp_path / "backbone"))
    assert (
        run(ROWS, f"model={backbone}").table["generated_tokens"] == run(ROWS, f"model={gpt2}").table["generated_tokens"]
    )
    assert caplog.text.count("GPT2Model, which has no language-model head") == 1


def test_a_classifier_still_embeds(run, classifier):
    assert [len(vector) for vector in run(ROWS, f"model={classifier}", "dag=embed").table["embedding"]] == [72, 72]


def test_of_request_lines_a_classifier_answers_only_embeddings(run, classifier):
    bodies = {"/v1/embeddings": {"input": "a"}, "/v1/completions": {"prompt": "a"}}
    lines = [{"custom_id": url, "method": "POST", "url": url, "body": body} for url, body in bodies.items()]
    embedded, completed = run(lines, f"model={classifier}").table["error"].to_pylist()
    assert embedded is None
    assert "not a language model" in completed


def test_an_encoder_is_refused_for_what_it_is_and_not_for_its_tokenizer(run, tmp_path):
    AutoConfig.for_model("albert", architectures=["AlbertForSequenceClassification"]).save_pretrained(tmp_path)
    with pytest.raises(Refusal, match="an encoder of a type that is not built in"):
        run(ROWS, f"model={tmp_path}")
