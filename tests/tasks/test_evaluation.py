"""Accuracy against a column of right answers, and the vote among samples."""

from typing import TypedDict

import pytest

from pipeline.errors import BrokenRun, Refusal
from pipeline.report.findings import Findings
from pipeline.report.page import overview, render_page
from pipeline.report.summary import gather, summary_table
from pipeline.results.folder import ResultFolder
from pipeline.tasks.evaluation import is_correct, scores
from tests.support.graphs import ask, node
from tests.support.jobs import break_after

# A's F1 is 2*2/(3+3), B's 2*1/(1+3), and C's 0. The last row is left out, and the one before it fails.
PAIRS = [("A", "a "), ("A", "A"), ("A", "B"), ("B", "B"), ("C", "A"), (None, "B"), ("A", None)]
ROWS = [{"said": said, "Label": right} for said, right in PAIRS]


class Said(TypedDict):
    label: str


def echo(said) -> Said:
    return {"label": said}


NODES = {"a": ask("{{ said }}", "load"), "echo": node(echo, "a")}
GOLD = "evaluate.gold=label", "evaluate.answer=echo.label"


def test_failed_rows_count_as_wrong_also_after_a_resume(run_graph, monkeypatch, tmp_path):
    settings = (
        *GOLD,
        f"output.path={tmp_path}/kept",
        "output.keep=[said]",
        "output.prefix=my_",
        "scheduler.max_running=1",
    )
    break_after(monkeypatch, 3)
    with pytest.raises(BrokenRun):
        run_graph(ROWS, NODES, *settings)
    result = run_graph(ROWS, NODES, *settings)
    assert result.metrics["rows_resumed"] >= 3
    assert result.table["my_correct"].to_pylist() == [True, True, False, True, False, False, None]
    assert (result.metrics["accuracy"], result.metrics["rows_evaluated"]) == (3 / 6, 6)
    assert result.metrics["macro_f1"] == pytest.approx((2 / 3 + 1 / 2 + 0) / 3)


@pytest.mark.parametrize("pattern", [r"-?\d+(?:[,.]\d+)*", r"is \$?([\d,]{1,9})"])
def test_a_pattern_finds_the_answer_in_a_longer_text(run_graph, pattern):
    pairs = [("It is 3, so the sum is $90,000.", "90000"), ("It is 3, or it is 4", "3"), ("I cannot say", "3")]
    rows = [{"said": said, "label": right} for said, right in pairs]
    result = run_graph(rows, NODES, *GOLD, f"evaluate.pattern={pattern}")
    assert result.table["correct"].to_pylist() == [True, False, False]
    assert result.metrics["macro_f1"] == pytest.approx(1 / 3)  # over 90000, 3 and 4


@pytest.mark.parametrize("samples", [1, 4])
@pytest.mark.parametrize(("right", "rows", "low", "high"), [(81, 263, 0.2553, 0.3662), (0, 20, 0, 0.1611)])
def test_the_interval_is_wilsons_over_the_rows(samples, right, rows, low, high):
    """The figures are from Newcombe's comparison of such intervals (1998)."""
    found = scores([("a", "a", at < right, False) for at in range(rows)] * samples, samples)
    assert (found["accuracy_low"], found["accuracy_high"]) == pytest.approx((low, high), abs=5e-5)


def test_the_report_shows_accuracy_beside_speed(run):
    rows = [{"text": str(at), "label": "ab"[at % 2]} for at in range(8)]
    result = run(rows, "dag=classify", "classify.choices=[a,b]", "evaluate.gold=label")
    right = sum(row["choice"] == row["label"] for row in result.table.to_pylist()) / 8
    jobs = gather(ResultFolder(result.path))
    header, (cells,) = overview(jobs)
    assert cells[header.index("accuracy")] == f"{right:.1%}"
    assert summary_table(jobs)["accuracy"].to_pylist() == [right]
    assert "macro F1" in render_page("title", jobs, Findings(jobs))


@pytest.mark.parametrize("dry_run", ["true", "false"])
def test_right_answers_that_are_no_choice_get_a_warning(run, caplog, dry_run):
    settings = "dag=classify", "classify.choices=[good,bad]", "evaluate.gold=label", f"dry_run={dry_run}"
    run([{"text": "x", "label": label} for label in (" Good", "bad", None, "")], *settings)
    assert caplog.messages == []
    run([{"text": "x", "label": label} for label in ("good", 1, 1, "so-so\x1b[2J")], *settings)
    (warning,) = caplog.messages
    assert warning.startswith("Warning: in 3 of 4 rows, 'label' is none of classify.choices")
    assert r"'1', 'so-so\x1b[2j'" in warning


@pytest.mark.parametrize(
    ("answer", "gold", "correct"),
    [
        (" Billing\n", "billing", True),
        (7.0, "7", True),
        ("100.50", 100.5, True),
        ("100.0", "100", True),
        ("007", "7", False),
        ("90,000", 90000, True),
        ("-1234567.5", "-1,234,567.50", True),
        ("1,5", "15", False),
        ("0,125", "0125", False),
        (True, "TRUE", True),
        ({"a": 1, "b": None}, '{"a": 1.0}', True),
        ({"a": 1}, '{"a": 2}', False),
        (None, "a", False),
        ("", "", None),
        ("a", float("nan"), None),
    ],
)
def test_what_counts_as_equal(answer, gold, correct):
    assert is_correct(answer, gold, failed=False) is correct


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["evaluate.gold=labl"], "Did you mean 'Label'"),
        ([*GOLD, "evaluate.pattern=(a"], "evaluate.pattern is not a regex"),
        (["evaluate.gold=label", "evaluate.answer=echo", "evaluate.pattern=a"], "searches text"),
        (["evaluate.answer=echo"], "Name the column of right answers"),
        (["evaluate.gold=label", "evaluate.answer=echo.labels"], "have no 'labels'. Did you mean 'label'"),
    ],
)
def test_refusals(run_graph, overrides, message):
    with pytest.raises(Refusal, match=message):
        run_graph(ROWS, NODES, *overrides)


def parity(a_generated_tokens) -> str:
    return f"From 7 and 8 I get {a_generated_tokens[0] % 2}."


def test_a_vote_goes_to_the_most_common_answer_and_a_tie_to_the_earlier(run_graph):
    nodes = {
        "a": ask("{{ text }}", "load", sampling={"n": 4, "temperature": 2.0}),
        "b": ask("{{ a_generated_text }}", "a", tokens=9),  # so that a row's samples come apart
        "said": node(parity, "b"),
        "vote": node("vote", "said", column="said", pattern=r"(\d)\W"),
    }
    rows = [{"text": str(at), "label": "1"} for at in range(12)]
    result = run_graph(rows, nodes, "evaluate.gold=label", "scheduler.max_running=3")
    table, shares = result.table.to_pydict(), set()
    for start in range(0, 48, 4):
        said = [text[-2] for text in table["said"][start : start + 4]]
        winner = max(said, key=said.count)
        assert table["vote"][start : start + 4] == [winner] * 4
        assert table["vote_share"][start] == said.count(winner) / 4
        shares.add(table["vote_share"][start])
    assert {0.5, 0.75} <= shares
    assert result.metrics["accuracy"] == table["vote"].count("1") / 48


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ({"a": ask("x", "load"), "b": ask("x", "load"), "echo": node(echo, "a", "b")}, "ends in 2 answers"),
        ({"a": ask("x", "load"), "b": ask("x", "a", when="said == 'A'")}, "some rows skip b_generated_text"),
        (
            {"a": ask("x", "load", sampling={"json_schema": {"properties": {"k": {"enum": [1]}}, "type": "object"}})},
            r"answer=a_parsed\.k",
        ),
    ],
)
def test_an_answer_in_doubt_must_be_named(run_graph, nodes, message):
    with pytest.raises(Refusal, match=message):
        run_graph(ROWS, nodes, GOLD[0])


@pytest.mark.parametrize(
    "overrides",
    [
        ['sampling.json_schema={"enum": ["a"]}'],
        ["sampling.regex=a", "dag=draft_then_judge", "dag.revise.when=false"],
        ["sampling.regex=a", "output.prefix=my_", "evaluate.answer=my_generated_text"],
    ],
)
def test_the_answer_is_what_the_user_takes_it_for(run, overrides):
    rows = [{"text": "x", "label": label} for label in "aaab"]
    assert run(rows, GOLD[0], *overrides).metrics["accuracy"] == 0.75
