"""dag=classify with a sequence classifier's own head."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from pipeline.errors import Refusal
from tests.support.search_models import PAIRS, TEXTS, bytes_with_end, column, save_model, text_rows, unrounded

NAMES = ["Bad", "Fair", "Good"]
LABELS = {"id2label": dict(enumerate(NAMES))}


def save_classifier(folder, model_type="bert", **settings):
    return save_model(folder, model_type, AutoModelForSequenceClassification, **settings)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return save_classifier(tmp_path_factory.mktemp("classifier"), **LABELS)


@torch.inference_mode()
def logits(model, *texts):
    tokenizer, model = AutoTokenizer.from_pretrained(model), AutoModelForSequenceClassification.from_pretrained(model)
    rows = (tokenizer(*row, truncation=True, return_tensors="pt") for row in zip(*texts, strict=True))
    return torch.cat([model(**row).logits for row in rows])


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("distilbert", {}),
        ("roberta", {}),
        ("modernbert", {"classifier_pooling": "mean", "classifier_bias": True}),
        ("llama", {"tokenizer": bytes_with_end()}),
        ("gemma3_text", {"tokenizer": bytes_with_end(), "use_bidirectional_attention": True}),
    ],
)
@pytest.mark.slow
def test_each_kind_of_head(run, tmp_path, family, settings):
    model = save_classifier(tmp_path / "model", family, **LABELS, **settings)
    result, expected = run(text_rows(), "dag=classify", f"model={model}", *unrounded(model)), logits(model, TEXTS)
    np.testing.assert_allclose(column(result, "choice_logprobs"), expected.log_softmax(1), atol=5e-5)
    np.testing.assert_allclose(column(result, "choice_probability"), expected.softmax(1).amax(1), atol=5e-5)
    assert column(result, "choice") == [NAMES[best] for best in expected.argmax(1)]


def test_some_of_the_labels_for_pairs_with_their_accuracy(run, classifier):
    shares = logits(classifier, *zip(*PAIRS, strict=True))[:, [2, 0]].softmax(1)
    best = [["good", "bad"][at] for at in shares.argmax(1)]
    rows = [{"text": one, "claim": other, "gold": best[0]} for one, other in PAIRS]
    options = "classify.choices=[good,bad]", "classify.text_pair=claim", "evaluate.gold=gold"
    result = run(rows, "dag=classify", f"model={classifier}", *options)
    assert column(result, "choice") == best
    np.testing.assert_allclose(column(result, "choice_probability"), shares.amax(1), atol=2e-5)
    assert result.metrics["accuracy"] == pytest.approx(best.count(best[0]) / len(best))


def test_labels_that_do_not_exclude_each_other_and_have_no_names(run, tmp_path):
    model = save_classifier(tmp_path / "model", num_labels=6, problem_type="multi_label_classification")
    result = run(text_rows(), "dag=classify", f"model={model}", "classify.choices=[a,b,c,d,e,f]")
    expected = logits(model, TEXTS).sigmoid()
    np.testing.assert_allclose(np.exp(column(result, "choice_logprobs")), expected, atol=2e-5)
    chosen = [[name for name, share in zip("abcdef", row, strict=True) if share > 0.5] for row in expected]
    assert column(result, "chosen_labels") == chosen
    assert 0 < len(chosen[0]) < 6


@pytest.mark.parametrize("outputs", [1, 2])
@pytest.mark.slow
def test_regression(run, tmp_path, outputs):
    model = save_classifier(tmp_path / "model", num_labels=outputs, problem_type="regression")
    predictions = column(run(text_rows(), "dag=classify", f"model={model}"), "prediction")
    np.testing.assert_allclose(predictions, logits(model, TEXTS).squeeze(1), atol=2e-5)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["dag=classify", "classify.choices=[Good,Great]"], "'Great' is not one.*They are: Bad, Fair, Good"),
        (["dag=classify", "classify.choices=[Good,good]"], "twice"),
        (["dag=classify", "classify.method=best"], "classify.method is set, and no step"),
        (["dag=classify", "classify.choices_column=text"], "classify.choices_column is set, and no step"),
        (["dag=generate"], "labels Bad, Fair, Good. Use dag=classify"),
        (["dag=embed"], "Use dag=classify"),
        (["dag=rerank"], "Use dag=classify"),
    ],
)
def test_refusals(run, classifier, overrides, message):
    with pytest.raises(Refusal, match=message):
        run(text_rows(), f"model={classifier}", *overrides)
