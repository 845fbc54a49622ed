"""dag=rerank, with a cross-encoder and with a language model that answers yes or no."""

import shutil

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from pipeline.errors import Refusal
from tests.support.search_models import PAIRS, add_modules, bytes_with_end, column, pair_rows, pooling, save_model
from tests.support.templates import tokenizer_for

# From the model card of Qwen3-Reranker.
BEFORE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
)
AFTER = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"


@pytest.fixture(scope="module")
def cross_encoder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("cross"), "bert", AutoModelForSequenceClassification, num_labels=1)


def save_judge(folder, model_type):
    tokenizer = tokenizer_for("qwen3")
    tokenizer.add_tokens(["yes", "no"])
    return save_model(folder, model_type, AutoModelForCausalLM, tokenizer)


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    return save_judge(tmp_path_factory.mktemp("judge"), "qwen3")


@torch.inference_mode()
def log_odds(model, prompts, answers=("yes", "no")):
    tokenizer, model = AutoTokenizer.from_pretrained(model), AutoModelForCausalLM.from_pretrained(model)
    yes, no = tokenizer.convert_tokens_to_ids(list(answers))
    return [(logits := model(torch.tensor([ids])).logits[0, -1])[yes] - logits[no] for ids in prompts]


def published_prompts(model, pairs, max_length=512, instruction=INSTRUCTION):
    encode = AutoTokenizer.from_pretrained(model).encode
    bodies = (f"{BEFORE}<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {text}" for query, text in pairs)
    return [encode(body)[: max_length - len(encode(AFTER))] + encode(AFTER) for body in bodies]


def test_a_cross_encoder_gives_its_logit(run, cross_encoder):
    rows = [{"Question": query, "a": text[:2], "b": text[2:]} for query, text in PAIRS]
    result = run(rows, "dag=rerank", f"model={cross_encoder}", "rerank.document={{ a }}{{ b }}")
    tokenizer = AutoTokenizer.from_pretrained(cross_encoder)
    inputs = tokenizer(*map(list, zip(*PAIRS, strict=True)), truncation=True, padding=True, return_tensors="pt")
    with torch.inference_mode():
        expected = AutoModelForSequenceClassification.from_pretrained(cross_encoder)(**inputs).logits[:, 0]
    np.testing.assert_allclose(column(result, "relevance"), expected, atol=2e-5)
    assert column(result, "prompt_truncated") == [False, True, True, True]


def test_a_cell_that_is_no_text_fails_with_the_option_that_could_show_it(run, cross_encoder):
    result = run([{"query": "who?", "document": ["a", "b"]}], "dag=rerank", f"model={cross_encoder}")
    assert "say how to show it with rerank.document" in result.table["error"][0].as_py()


def test_a_language_model_is_asked_the_published_question_and_shares_its_query(run, judge):
    result = run(pair_rows(), "dag=rerank", f"model={judge}", "prompt.max_length=400", "cache.dtype=float32")
    expected = log_odds(judge, published_prompts(judge, PAIRS, 400))
    np.testing.assert_allclose(column(result, "relevance"), expected, atol=5e-5)
    assert column(result, "prompt_truncated")[:2] == [False, True]
    shared = len(published_prompts(judge, [("who?", "")])[0]) - len(AutoTokenizer.from_pretrained(judge).encode(AFTER))
    assert max(column(result, "num_cached_tokens")[:2]) == shared


@pytest.mark.slow
def test_another_family_is_asked_through_its_own_chat_template(run, tmp_path, caplog):
    model = save_judge(tmp_path / "model", "llama")
    result = run(
        pair_rows(PAIRS[:1]), "dag=rerank", f"model={model}", "rerank.instruction=Be fair", "cache.dtype=float32"
    )
    assert "is asked a general question" in caplog.text
    expected = log_odds(model, published_prompts(model, PAIRS[:1], instruction="Be fair"))
    np.testing.assert_allclose(column(result, "relevance"), expected, atol=5e-5)


def test_a_cross_encoder_may_have_the_files_of_the_embedding_model_that_it_came_from(run, cross_encoder, tmp_path):
    copy = add_modules(shutil.copytree(cross_encoder, tmp_path / "copy"), pooling("cls_token"))
    one, other = (
        column(run(pair_rows(), "dag=rerank", f"model={model}"), "relevance") for model in (cross_encoder, copy)
    )
    assert one == other


def test_a_decoder_with_a_head_is_noted_to_get_no_question(run, tmp_path, caplog):
    model = save_model(tmp_path / "model", "qwen3", AutoModelForSequenceClassification, bytes_with_end(), num_labels=1)
    run(pair_rows(), "dag=rerank", f"model={model}")
    assert "no question around them" in caplog.text


@pytest.mark.parametrize(
    ("kind", "key", "dag"),
    [
        (AutoModelForCausalLM, "AutoModel", "rerank"),  # as in jina-reranker-v3
        (AutoModelForSequenceClassification, "AutoModelForSequenceClassification", "classify"),
    ],
)
def test_a_model_that_scores_with_code_of_its_own_is_refused(run, tmp_path, kind, key, dag):
    model = save_model(tmp_path / "model", "qwen3", kind, bytes_with_end(), auto_map={key: "modeling.ForRanking"})
    with pytest.raises(Refusal, match=r"code of its own, modeling\.ForRanking"):
        run(pair_rows(), f"dag={dag}", f"model={model}")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("rerank.instruction=Be fair", "no place for rerank.instruction"),
        ("prompt.prefill=Verdict", "no place for prompt.prefill"),
        ("prompt.chat=false", "needs the whole question"),
    ],
)
def test_an_option_that_a_template_for_pairs_would_not_heed_is_refused(run, judge, tmp_path, override, message):
    template = shutil.copytree(judge, tmp_path / "model") / "chat_template.jinja"
    template.write_text("{% for m in messages if m.role in ('query', 'document') %}{{ m.content }}\n{% endfor %}")
    given = [f"prompt.chat_template={template}"] * ("prefill" in override)
    with pytest.raises(Refusal, match=message):
        run(pair_rows(), "dag=rerank", f"model={template.parent}", *given, override)


def test_a_template_and_answers_of_your_own(run, judge):
    own = "prompt.template={{ query }}|{{ document }}=", "prompt.chat=false", "rerank.answers=[1,0]"
    result = run(pair_rows(PAIRS[:1]), "dag=rerank", f"model={judge}", "cache.dtype=float32", *own)
    expected = log_odds(judge, [AutoTokenizer.from_pretrained(judge).encode("who?|A cat.=")], "10")
    np.testing.assert_allclose(column(result, "relevance"), expected, atol=5e-5)


@pytest.mark.slow
def test_it_is_a_step_of_a_graph(run_graph, cross_encoder):
    nodes = {"score": {"_target_": "stages.rerank.Rerank", "inputs": ["load"], "model": str(cross_encoder)}}
    relevances = column(run_graph(pair_rows(), nodes, f"model={cross_encoder}"), "score_relevance")
    assert len(set(relevances)) == len(PAIRS)


@pytest.mark.parametrize(
    ("model", "overrides", "message"),
    [
        ("cross_encoder", ["dag=embed"], "is a reranker.*Use dag=rerank"),
        ("cross_encoder", ["dag=rerank", "rerank.query=qeury"], "Did you mean 'query'"),
        ("cross_encoder", ["dag=rerank", "rerank.query=document"], "Which column is the document"),
        ("cross_encoder", ["dag=rerank", "prompt.template={{ query }}"], "no place for prompt.template"),
        ("cross_encoder", ["dag=rerank", "rerank.answers=[a,b]"], "rerank.answers is set, and no step"),
        ("cross_encoder", ["dag=rerank", "evaluate.gold=query"], "cannot be compared with relevance"),
        ("judge", ["dag=rerank", "rerank.answers=[Yes,No]"], "'Yes' is not one token"),
        ("judge", ["dag=rerank", "prompt.template={{ query }}", "rerank.query=query"], "rerank.query is set"),
        ("judge", ["prompt.template={{ query }}", "prompt.max_length=9"], "prompt.max_length is set"),
    ],
)
def test_refusals(run, request, model, overrides, message):
    with pytest.raises(Refusal, match=message):
        run(pair_rows(), f"model={request.getfixturevalue(model)}", *overrides)
