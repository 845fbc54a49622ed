"""dag=embed on a checkpoint from sentence-transformers. tests/conformance compares it with that library."""

import json
import shutil

import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoTokenizer

import pipeline
from pipeline.core.compatibility import FIRST_VERSION
from pipeline.errors import Refusal
from tests.support import search_models as parts
from tests.support.search_models import MAX_LENGTH, TEXTS, add_modules, column, save_model, text_rows

DENSE = parts.dense(32, 12)
PROMPTS = {"query": "Find: ", "passage": "Text: "}


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    folder = save_model(tmp_path_factory.mktemp("encoder"), "bert")
    return add_modules(folder, parts.pooling("mean_tokens"), DENSE, parts.NORMALIZE, prompts=PROMPTS)


@pytest.fixture
def embed(run, encoder):
    return lambda *overrides, texts=TEXTS: run(text_rows(texts), "dag=embed", f"model={encoder}", *overrides)


@torch.inference_mode()
def states(model, texts, max_length=MAX_LENGTH):
    tokenizer, model = AutoTokenizer.from_pretrained(model), AutoModel.from_pretrained(model)
    inputs = (tokenizer(text, truncation=True, max_length=max_length, return_tensors="pt") for text in texts)
    return [model(**row).last_hidden_state[0] for row in inputs]


def projected(pooled):
    return torch.tanh(torch.stack(pooled) @ DENSE[2]["linear.weight"].T + DENSE[2]["linear.bias"])


def test_the_checkpoint_brings_its_pooling_layers_and_length(embed, encoder, caplog):
    result = embed()
    expected = torch.nn.functional.normalize(projected([rows.mean(0) for rows in states(encoder, TEXTS)]))
    np.testing.assert_allclose(column(result, "embedding"), expected, atol=1e-5)
    assert column(result, "prompt_truncated") == [len(text) > 100 for text in TEXTS]
    assert "embed.prompt_name takes one of: query, passage" in caplog.text
    assert column(embed(texts=TEXTS[2:3]), "embedding") == column(result, "embedding")[2:3]


def test_options_override_them(embed, encoder):
    result = embed("embed.pooling=last", "embed.normalize=false", "prompt.max_length=12", "embed.prompt_name=document")
    expected = projected([rows[-1] for rows in states(encoder, [f"Text: {text}" for text in TEXTS], 12)])
    np.testing.assert_allclose(column(result, "embedding"), expected, atol=1e-5)


def test_bad_rows_fail_alone_and_special_tokens_stay_text(embed):
    table = embed("prompt.overflow=error", texts=["a", "b " * 50, None, "\ud800", "[SEP]"]).table
    assert [bool(error) for error in table["error"].to_pylist()] == [False, True, True, True, False]
    assert table["num_input_tokens"][4].as_py() == len("[SEP]") + 2


def test_lower_case_spares_the_special_tokens_of_a_template(embed, encoder, tmp_path):
    copy = shutil.copytree(encoder, tmp_path / "copy")
    (copy / "sentence_bert_config.json").write_text('{"do_lower_case": true}')
    template = "prompt.template={{ text }} [SEP] {{ text }}"
    lowered = embed(f"model={copy}", template, texts=["A Cat", "[SEP]"])
    assert column(lowered, "embedding") == column(embed(template, texts=["a cat", "[sep]"]), "embedding")


def test_no_text_is_cut_without_its_mark(run, encoder):
    with pytest.raises(Refusal, match=r"prompt_truncated.*output\.prefix"):
        run([{"text": TEXTS[3], "prompt_truncated": False}], "dag=embed", f"model={encoder}")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["dag=generate"], "is an embedding model.*Use dag=embed"),
        (["dag=score"], "Use dag=embed"),
        (["dag=rerank"], "Use dag=embed"),
        (["dag=classify", "classify.choices=[a,b]"], "Use dag=embed"),
        (["dag=embed", "embed.prompt_name=pasage"], "Did you mean 'passage'"),
        (["dag=embed", "embed.prompt_name=query", "embed.prompt=Q"], "not both"),
        (["dag=embed", "prompt.system=Hi"], "no place for prompt.system"),
        (["dag=embed", "prompt.max_length=65"], "more than the 64 tokens"),
        (["dag=embed", "prompt.max_length=2"], "no room for a text"),
    ],
)
def test_what_it_cannot_do_is_refused(write_rows, encoder, overrides, message):
    with pytest.raises(Refusal, match=message):
        pipeline.run(write_rows(text_rows()), [f"model={encoder}", "hardware=cpu", "dry_run=true", *overrides])


@pytest.mark.parametrize(
    ("file", "edit", "message"),
    [
        ("modules.json", ("models.Dense", "models.LSTM"), "the module LSTM"),
        ("modules.json", ("sentence_transformers.models.Dense", "custom.Dense"), "the module custom.Dense"),
        ("modules.json", ("2_Dense", "../2_Dense"), "outside its folder"),
        ("modules.json", ("[", ""), "Cannot use modules.json"),
        ("2_Dense/config.json", ("Tanh", "Mish"), "activation mish"),
        ("2_Dense/config.json", ("12", "13"), r"no linear.weight of shape \(13, 32\)"),
        ("2_Dense/model.safetensors", None, "since a pickle can run code"),
    ],
)
def test_modules_that_are_not_run_are_refused_by_name(embed, encoder, tmp_path, file, edit, message):
    file = (copy := shutil.copytree(encoder, tmp_path / "copy")) / file
    if edit:
        file.write_text(file.read_text().replace(*edit))
    else:
        file.rename(file.with_name("pytorch_model.bin"))
    with pytest.raises(Refusal, match=message):
        embed(f"model={copy}")


@pytest.mark.slow
def test_a_changed_module_makes_another_job_and_reloads_a_kept_model(encoder, tmp_path):
    copy, options = shutil.copytree(encoder, tmp_path / "copy"), {"dag": "embed", "hardware": "cpu"}
    pipeline.run(TEXTS, model=copy, options=options, output=tmp_path / "out")
    (copy / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode": "cls"}))
    with pytest.raises(Refusal, match="sentence-transformers' files"):
        pipeline.run(TEXTS, model=copy, options=options, output=tmp_path / "out")


def test_another_output_than_the_last_states_is_refused(embed, encoder, tmp_path):
    copy, text = shutil.copytree(encoder, tmp_path / "copy"), {"method_output_name": ["hidden_states", -2]}
    (copy / "sentence_bert_config.json").write_text(json.dumps({"modality_config": {"text": text}}))
    with pytest.raises(Refusal, match=r"the output .*hidden_states"):
        embed(f"model={copy}")


def test_a_decoder_with_code_of_its_own_gives_no_vectors_unasked(run, tmp_path, caplog):
    """As in stella_en_1.5B_v5, whose code makes the attention bidirectional."""
    own = {"AutoModel": "modeling.Bidirectional", "AutoModelForCausalLM": "modeling.ForCausalLM"}
    model = save_model(tmp_path / "model", "qwen3", tokenizer=parts.bytes_with_end(), auto_map=own)
    add_modules(model, parts.pooling("mean_tokens"))
    with pytest.raises(Refusal, match=r"code of its own, modeling\.Bidirectional"):
        run(text_rows(), "dag=embed", f"model={model}")
    line = {"custom_id": "a", "method": "POST", "url": "/v1/embeddings", "body": {"input": "a"}}
    assert "code of its own" in run([line], f"model={model}").table["error"][0].as_py()
    assert all(column(run(text_rows(), "dag=embed", f"model={model}", "embed.pooling=mean"), "embedding"))
    assert "may not be those that it was trained to give" in caplog.text


def test_request_lines_get_the_same_vectors(run, embed, encoder):
    bodies = [("/v1/embeddings", {"input": [TEXTS[0], TEXTS[2]]}), ("/v1/embeddings", {"input": TEXTS[3]})]
    bodies += [("/v1/completions", {"prompt": "a"}), ("/v1/embeddings", {"input": [5] * 64})]
    lines = [
        {"custom_id": str(at), "method": "POST", "url": url, "body": body} for at, (url, body) in enumerate(bodies)
    ]
    both, long, completion, whole_context = run(lines, f"model={encoder}").table.to_pylist()
    assert whole_context["error"] is None
    vectors = [item["embedding"] for item in json.loads(both["response"])["data"]]
    np.testing.assert_allclose(vectors, column(embed(), "embedding")[0:3:2], atol=1e-6)
    assert "the model takes 40" in long["error"]
    assert "answers only /v1/embeddings" in completion["error"]
    lines[1]["body"]["input"] = [TEXTS[0], TEXTS[3]]
    assert column(run(lines[:2], f"model={encoder}", "prompt.overflow=truncate"), "prompt_truncated") == [False, True]


def test_a_bare_decoder_is_read_at_its_end_token_with_no_chat_template(run, tmp_path):
    model = save_model(tmp_path / "model", "qwen3", tokenizer=parts.bytes_with_end())
    add_modules(model, parts.pooling("lasttoken"))
    result = run(text_rows(), "dag=embed", f"model={model}", "cache.dtype=float32")
    np.testing.assert_allclose(column(result, "embedding"), [rows[-1] for rows in states(model, TEXTS)], atol=2e-5)
    config = model / "config.json"
    config.write_text(config.read_text().replace("Qwen3Model", "Qwen3ForCausalLM"))  # as the published one says
    with pytest.raises(Refusal, match=r"without a language-model head.*dag=embed"):
        run(text_rows(), f"model={model}")


@pytest.mark.slow
def test_a_folder_of_the_first_release_goes_on_without_the_modules(run, tiny, tmp_path, caplog):
    model, folder = shutil.copytree(tiny, tmp_path / "model"), f"output.path={tmp_path / 'begun'}"
    run(text_rows(), "dag=embed", f"model={model}", folder, "dataset.limit=2", "embed.pooling=last")
    record = tmp_path / "begun/job.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"behaviour_version": FIRST_VERSION}))
    assert not any(key.startswith("embed.") for key in json.loads(record.read_text())["identity"])
    plain = column(run(text_rows(), "dag=embed", f"model={model}"), "embedding")
    add_modules(model, ("Pooling", {"pooling_mode": "mean"}, None))
    extended = run(text_rows(), "dag=embed", f"model={model}", folder)
    assert column(extended, "embedding") == plain
    assert "prompt_truncated" not in extended.table.schema.names
    assert "still embeds without the pooling" in caplog.text
