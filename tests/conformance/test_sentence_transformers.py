"""Embeddings and relevances against sentence-transformers itself, on tiny checkpoints and on real ones."""

import csv
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, pipeline

from tests.support import search_models as parts
from tests.support.search_models import PAIRS, TEXTS, column, pair_rows, save_model, text_rows, unrounded

pytestmark = pytest.mark.slow
ENCODERS = ["bert", "roberta", "xlm-roberta", "distilbert", "mpnet", "modernbert"]
PROMPTS = {"query": "query: ", "document": "A text: "}
PAIR_TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>Q' if m.role == 'query' else m.role }}: {{ m.content }}\n{% endfor %}"
    "<|im_end|>{% if add_generation_prompt %}Verdict:{% endif %}"
)
REVIEWS = list(csv.DictReader((Path(__file__).parents[2] / "docs/reviews.csv").read_text().splitlines()))
REAL_TEXTS = [row["text"] for row in REVIEWS[:6]] + [" ".join(row["text"] for row in REVIEWS) * 8, "", "Köln 東京 🙂"]


@pytest.fixture(scope="module")
def st():
    import sentence_transformers  # takes seconds

    return sentence_transformers


@pytest.fixture
def modules(st):
    return st.sentence_transformer.modules


def check_embeddings(run, st, model, *overrides, texts=TEXTS, bound=2e-5, **arguments):
    ours = column(run(text_rows(texts), "dag=embed", f"model={model}", *unrounded(model), *overrides), "embedding")
    theirs = st.SentenceTransformer(str(model), device="cpu").encode(texts, **arguments)
    np.testing.assert_allclose(ours, theirs, atol=bound)


def check_relevances(run, st, model, pairs=PAIRS, bound=5e-5):
    ours = column(run(pair_rows(pairs), "dag=rerank", f"model={model}", *unrounded(model)), "relevance")
    theirs = st.CrossEncoder(str(model), device="cpu").predict(pairs, activation_fn=torch.nn.Identity())
    np.testing.assert_allclose(ours, theirs, atol=bound)


@pytest.mark.parametrize(
    ("family", "mode"),
    list(zip(ENCODERS, ["cls", "max", "mean_sqrt_len_tokens", "weightedmean", "mean", ("mean", "cls")], strict=True)),
)
def test_an_encoder_in_the_newest_layout(run, st, modules, tmp_path, family, mode):
    first = modules.Transformer(str(save_model(tmp_path / "base", family)), max_seq_length=30)
    pooling = modules.Pooling(32, mode, include_prompt=False)
    torch.manual_seed(1)
    dense = modules.Dense(pooling.get_embedding_dimension(), 20, activation_function=torch.nn.GELU(), use_residual=True)
    layers = [first, pooling, dense, modules.Dropout(), modules.LayerNorm(20), modules.Normalize()]
    st.SentenceTransformer(modules=layers, prompts=PROMPTS, default_prompt_name="document", truncate_dim=12).save(
        str(saved := tmp_path / "saved"), create_model_card=False
    )
    check_embeddings(run, st, saved)
    check_embeddings(
        run,
        st,
        saved,
        "embed.prompt_name=query",
        "embed.normalize=true",
        prompt_name="query",
        normalize_embeddings=True,
    )


def test_an_older_layout_with_several_poolings_and_lower_case(run, st, tmp_path):
    layers = parts.pooling("max_tokens", "cls_token"), parts.dense(64, 10), parts.NORMALIZE
    settings = {"max_seq_length": 20, "do_lower_case": True}
    check_embeddings(run, st, parts.add_modules(save_model(tmp_path, "bert"), *layers, transformer=settings))


def test_an_encoder_with_no_files_of_sentence_transformers(run, st, tmp_path):
    check_embeddings(run, st, save_model(tmp_path, "bert"))


@pytest.mark.parametrize("tied", [True, False])
def test_qwen3_embedding_as_it_is_published(run, st, tmp_path, tied):
    model = save_model(tmp_path, "qwen3", tokenizer=parts.bytes_with_end(), tie_word_embeddings=tied)
    parts.add_modules(model, parts.pooling("lasttoken"), parts.NORMALIZE, prompts={"query": "Instruct: Find\nQuery:"})
    check_embeddings(run, st, model)
    check_embeddings(run, st, model, "embed.prompt_name=query", prompt_name="query")


def test_a_decoder_that_was_saved_to_be_given_its_chat_template(run, st, modules, tmp_path):
    first = modules.Transformer(str(save_model(tmp_path / "base", "qwen3", tokenizer=parts.bytes_with_end())))
    model = st.SentenceTransformer(modules=[first, modules.Pooling(32, "lasttoken")], prompts={"query": "Find"})
    model.save(str(saved := tmp_path / "saved"), create_model_card=False)
    assert "message" in (saved / "sentence_bert_config.json").read_text()
    check_embeddings(run, st, saved, "embed.prompt_name=query", prompt_name="query")


def test_embedding_gemma(run, st, modules, tmp_path):
    base = save_model(tmp_path / "base", "gemma3_text", use_bidirectional_attention=True)
    torch.manual_seed(1)
    layers = [modules.Dense(*sizes, bias=False, activation_function=None) for sizes in ((32, 64), (64, 32))]
    layers = [modules.Transformer(str(base)), modules.Pooling(32, "mean"), *layers, modules.Normalize()]
    st.SentenceTransformer(modules=layers, prompts=PROMPTS).save(str(tmp_path / "saved"), create_model_card=False)
    check_embeddings(run, st, tmp_path / "saved", "embed.prompt_name=document", prompt_name="document")


@pytest.mark.parametrize("family", ENCODERS)
def test_a_cross_encoder(run, st, tmp_path, family):
    base = save_model(tmp_path / "base", family, AutoModelForSequenceClassification, num_labels=1)
    st.CrossEncoder(str(base), max_length=30).save(str(saved := tmp_path / "saved"), create_model_card=False)
    check_relevances(run, st, saved)


@pytest.mark.parametrize(("family", "mode"), [("bert", "cls"), ("qwen3", "lasttoken")])
def test_a_cross_encoder_whose_head_is_made_of_modules(run, st, modules, tmp_path, family, mode):
    tokenizer = parts.bytes_with_end() if family == "qwen3" else parts.word_pieces()
    tokenizer.chat_template = None
    first = modules.Transformer(str(save_model(tmp_path / "base", family, tokenizer=tokenizer)))
    last = modules.Dense(32, 1, activation_function=None, module_output_name="scores")
    layers = [first, modules.Pooling(32, mode), last]
    st.CrossEncoder(modules=layers).save(str(saved := tmp_path / "saved"), create_model_card=False)
    check_relevances(run, st, saved)


@pytest.mark.parametrize("no", [7, None])
def test_a_language_model_with_a_template_for_pairs(run, st, modules, tmp_path, no):
    tokenizer = parts.bytes_with_end()
    tokenizer.chat_template, tokenizer.model_max_length = PAIR_TEMPLATE, 80
    base = save_model(tmp_path / "base", "qwen3", AutoModelForCausalLM, tokenizer)
    variables = {"chat_template": {"add_generation_prompt": True}}
    first = modules.Transformer(str(base), transformer_task="text-generation", processing_kwargs=variables)
    layers = [first, st.cross_encoder.modules.LogitScore(40, no)]
    model = st.CrossEncoder(modules=layers, prompts={"query": "Judge."}, default_prompt_name="query")
    model.save(str(saved := tmp_path / "saved"), create_model_card=False)
    check_relevances(run, st, saved)


@pytest.mark.parametrize("model", ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"])
def test_a_real_embedding_model(run, st, model):
    check_embeddings(run, st, model, texts=REAL_TEXTS)


def test_a_real_cross_encoder(run, st):
    pairs = [("Does the kettle work?", text) for text in REAL_TEXTS[:7]] + [(REAL_TEXTS[6], REAL_TEXTS[6][9:])]
    check_relevances(run, st, "cross-encoder/ms-marco-MiniLM-L6-v2", pairs, bound=1e-3)


def test_a_real_classifier(run):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    result = run(text_rows(REAL_TEXTS), "dag=classify", "model=distilbert_sst2")
    theirs = pipeline("text-classification", name, device="cpu")(REAL_TEXTS, truncation=True)
    assert column(result, "choice") == [row["label"] for row in theirs]
    np.testing.assert_allclose(column(result, "choice_probability"), [row["score"] for row in theirs], atol=1e-4)
