import tracemalloc

import numpy as np
import pyarrow as pa
import pytest

from pipeline.report.answers import tally
from pipeline.report.answers.warnings import warn_of_one_label, warnings_about
from pipeline.report.summary import gather
from pipeline.tasks.evaluation import is_correct, scores


def analysed(folder):
    return gather(folder)[0].analysis


def test_the_matrix_and_each_labels_figures(stored):
    gold = ["a", "A ", "a", "a", "b", "b", "90000", "90000", "b", None]
    answers = ["A", "a", "b", "what?", "b", "a", "90,000", "a", "b", "b"]
    analysis = analysed(stored("job", answers, gold, error=[None] * 8 + ["broken", None]))
    assert (analysis.accuracy, analysis.baseline) == (4 / 9, ("a", 4 / 9))
    confusion = analysis.confusion
    assert confusion.columns == ["90000", "a", "b", "(other)", "(none)"]
    assert confusion.counts == [[1, 1, 0, 0, 0], [0, 2, 1, 1, 0], [0, 1, 1, 0, 1]]
    figures = [(label.support, label.precision, label.recall, label.f1) for label in confusion.labels]
    assert figures == [(2, 1, 1 / 2, 2 / 3), (4, 1 / 2, 1 / 2, 1 / 2), (3, 1 / 2, 1 / 3, 2 / 5)]


@pytest.mark.parametrize("seed", range(4))
def test_the_figures_equal_the_metrics_and_a_filter_on_the_table(stored, seed):
    random = np.random.default_rng(seed)
    gold = random.choice(["a", "B", "1.0", ""], 300).tolist()
    answers = random.choice(["A", "b", "1"], 300).tolist()
    errors = ["broken" if value < 0.05 else None for value in random.random(300)]
    sure = random.random(300).round(2).astype(np.float32)
    analysis = analysed(stored("job", answers, gold, part_rows=70, error=errors, choice_probability=sure))

    failed = np.array(errors).astype(bool)
    correct = [is_correct(*sample) for sample in zip(answers, gold, failed, strict=True)]
    metrics = scores(zip(answers, gold, correct, failed, strict=True), 1)
    assert analysis.accuracy == metrics["accuracy"]
    assert analysis.interval(analysis.right, analysis.judged) == (metrics["accuracy_low"], metrics["accuracy_high"])

    for cut in analysis.coverage.curve():
        kept = [correct[at] for at in np.flatnonzero((sure >= cut.threshold) & ~failed)]
        assert (cut.kept, cut.judged, cut.right) == (len(kept), len(kept) - kept.count(None), kept.count(True))
    assert [round(cut.coverage, 1) for cut in analysis.coverage.listed()][3::2] == [0.5, 0.1]
    sound = np.flatnonzero(~failed).tolist()
    assert [row.sample.row for row in analysis.least_certain.rows] == sorted(sound, key=lambda at: sure[at])[:12]
    wrong = sorted((at for at in sound if correct[at] is False), key=lambda at: -sure[at])[:12]
    assert [row.inputs for row in analysis.wrong.rows] == [{"text": f"row {at}"} for at in wrong]


def test_without_a_column_of_probabilities_they_come_from_the_scores(stored):
    analysis = analysed(stored("job", ["a", "b"], choice_logprobs=np.log([[0.03, 0.01], [0.2, 0.3]]).tolist()))
    assert [row.sample.confidence for row in analysis.least_certain.rows] == pytest.approx([0.6, 0.75])


@pytest.mark.parametrize(
    ("given", "right", "warns"),
    [
        (100, 50, True),
        (90, 50, True),
        (75, 50, False),
        (97, 96, False),
        (100, 96, True),
        (100, 100, False),
        (96, None, True),
        (90, None, False),
    ],
)
def test_one_label_may_take_nearly_all_only_if_it_should(stored, caplog, given, right, warns):
    gold = right and ["no"] * (100 - right) + ["yes"] * right
    folder = stored("job", ["no"] * (100 - given) + ["yes"] * given, gold, part_rows=10)
    assert any("one answer, 'yes'" in warning for warning in warnings_about(analysed(folder))) == warns
    warn_of_one_label(folder)
    assert len(caplog.messages) == (warns and bool(gold))  # this job names no choices


@pytest.mark.parametrize(("right", "message"), [(50, "no better"), (55, "not clearly better"), (70, None)])
def test_the_baseline_must_be_beaten(stored, right, message):
    gold = ["a", "b"] * 50
    found = list(warnings_about(analysed(stored("job", gold[:right] + ["c"] * (100 - right), gold))))
    assert [message in warning for warning in found] == [True] * bool(message)


def test_many_failed_cut_truncated_or_empty_rows(stored):
    def warnings(count):
        def some(value, other):
            return [other] * (100 - count) + [value] * count

        columns = {"finish_reason": some("length", "stop"), "prompt_truncated": some(True, False)}
        answers = [""] * count + list(map(str, range(100 - count)))
        return list(warnings_about(analysed(stored(str(count), answers, error=some("too long", None), **columns))))

    assert warnings(4) == []
    assert [warning.removeprefix("5 of 100 rows ")[:14] for warning in warnings(5)] == [
        *("failed. The fi", "were cut off b", "had their prom", "have an empty ")
    ]


def test_free_text_takes_no_more_memory_for_more_rows(stored, monkeypatch):
    monkeypatch.setattr(tally, "MAX_KEYS", 200)
    monkeypatch.setattr("pipeline.report.answers.analysis.MAX_PAIRS", 200)

    def peak(rows):
        texts = pa.array(["often" if at % 4 == 0 else f"{at} {'long ' * 40}" for at in range(rows)])
        folder = stored(str(rows), texts.to_pylist(), texts.to_pylist(), part_rows=500)
        tracemalloc.start()
        analysis = analysed(folder)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert (analysis.baseline, analysis.confusion, analysis.given.is_exact) == (("often", 0.25), None, False)
        return size

    assert peak(6000) < 1.3 * peak(1500)
