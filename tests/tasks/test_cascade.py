"""`dag=cascade`: a large model labels again the rows that a small one is unsure of."""

from statistics import median

import pytest

import pipeline
from pipeline.config.compose import load_options
from pipeline.errors import Refusal
from tests.support.checkpoints import save_tiny

CHOICES = ["a", "b", "c", "d", "e"]
ROWS = [{"text": f"Ticket {at * 37}", "options": CHOICES, "team": CHOICES[at % 5]} for at in range(12)]
LABELS = "classify.choices=[a,b,c,d,e]"


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("large"), num_hidden_layers=4)


@pytest.fixture
def cascade(tiny, large, write_rows, tmp_path):
    def run_job(rows, *overrides):
        models = f"model={tiny}", f"cascade.model={large}", "hardware=cpu"
        return pipeline.run(write_rows(rows), ["dag=cascade", *models, f"output.path={tmp_path}/both", *overrides])

    return run_job


@pytest.mark.parametrize("settings", [[LABELS], ["classify.choices_column=options", "classify.method=best"]])
def test_the_large_model_labels_only_the_uncertain_rows(run, cascade, large, settings):
    small, whole = (run(ROWS, "dag=classify", LABELS, *model).table.to_pylist() for model in ([], [f"model={large}"]))
    threshold = median(row["choice_probability"] for row in small)
    is_asked = [row["choice_probability"] < threshold for row in small]
    expected = [(whole if asked else small)[at] for at, asked in enumerate(is_asked)]
    labels = [row["choice"] for row in expected]
    assert labels not in ([row["choice"] for row in small], [row["choice"] for row in whole])

    result = cascade(ROWS, *settings, f"cascade.threshold={threshold}", "evaluate.gold=team")
    table, metrics = result.table, result.metrics
    assert table["choice"].to_pylist() == labels
    assert table["answered_by"].to_pylist() == ["large" if asked else "small" for asked in is_asked]
    assert metrics["rows_escalated"] == 6
    prompts = [row["num_input_tokens"] for row in small]
    assert metrics["input_tokens"] == sum(tokens * (1 + asked) for tokens, asked in zip(prompts, is_asked, strict=True))
    assert metrics["accuracy"] == sum(row["choice"] == row["team"] for row in expected) / len(ROWS)
    if settings == [LABELS]:
        assert table["choice_probability"].to_pylist() == [row["choice_probability"] for row in expected]


def test_a_failed_row_has_no_label_and_another_threshold_is_another_job(cascade):
    rows = [{"text": "a" * 2000}, {"text": "a"}]
    assert cascade(rows, LABELS, "cascade.threshold=0").table["answered_by"].to_pylist() == [None, "small"]
    with pytest.raises(Refusal, match="differs in: dag"):
        cascade(rows, LABELS, "cascade.threshold=0.5")


def test_both_models_have_defaults_and_take_presets():
    def sizes(*overrides):
        options = load_options(["dag=cascade", "hardware=cpu", *overrides])
        return [path.split("-")[1] for path in (options.model.path, options.dag["large"]["model"]["path"])]

    assert sizes() == ["135M", "360M"]
    assert sizes("model=smollm2_360m", "cascade.model=smollm2_135m") == ["360M", "135M"]


def test_refusals(run, cascade):
    with pytest.raises(Refusal, match=r"cascade\.threshold is set, and no step"):
        run(ROWS, "dag=classify", LABELS, "cascade.threshold=0.5")
    for value, message in (("80", "less than or equal to 1"), ("null", r"needs cascade\.threshold")):
        with pytest.raises(Refusal, match=message):
            cascade(ROWS, LABELS, f"cascade.threshold={value}")
