import html
import shutil
import tarfile
from html.parser import HTMLParser
from pathlib import Path

import pyarrow as pa
import pytest

import pipeline
from pipeline.errors import BrokenRun, Refusal
from pipeline.report import charts
from pipeline.report.__main__ import report
from pipeline.report.findings import Findings
from pipeline.report.summary import JobSummary, gather, gather_all
from pipeline.results.folder import ResultFolder
from tests.support.jobs import break_after

FIXTURES = Path(__file__).parents[1] / "fixtures"
GOLD = ["a", "b"] * 50
ROWS = [{"text": f"row {at}", "label": "ab"[at % 2]} for at in range(12)]


def wrong_on(rows):
    return [{"a": "b", "b": "a"}[label] if at in rows else label for at, label in enumerate(GOLD)]


def verdict(*folders):
    return " ".join(Findings(gather_all(folders)).verdict)


def test_a_lead_of_one_row_could_be_chance(stored):
    said = verdict(stored("x", wrong_on(range(20)), GOLD), stored("y", wrong_on(range(5, 24)), GOLD))
    assert said == (
        "Job 'y' leads, with 81.0% on 100 rows (95% interval 72.2% to 87.5%); always answering 'a' gives 50.0%. "
        "Its lead of 1.0 points over job 'x' could be chance: "
        "it does better on 5 of 100 rows and worse on 4 (p = 1.00)."
    )


def test_a_lead_that_is_clear_between_two_is_not_among_four(stored):
    best, *others = (stored(str(at), wrong_on(range(wrong)), GOLD) for at, wrong in enumerate([10, 17, 40, 40]))
    assert "is unlikely to be chance" in verdict(best, others[0])
    assert "could be chance" in (said := verdict(best, *others))
    assert said.endswith("(p = 0.094, allowing for picking the best of 4).")


def test_jobs_on_other_rows_are_not_ranked(stored):
    said = verdict(stored("x", GOLD, GOLD), stored("y", wrong_on(range(40)), GOLD, dataset="others"))
    assert ("lead" in said, "are not compared" in said) == (False, True)
    said = verdict(stored("short", GOLD[:20], GOLD[:20]), stored("whole", wrong_on(range(50, 90)), GOLD))
    assert ("right on the same rows" in said, "not all answered the same rows" in said) == (True, True)


def test_two_sheets_of_a_workbook_are_not_paired(stored):
    folders = [stored(sheet, GOLD, GOLD) for sheet in ("May", "June")]
    job = folders[0].read_json("job.json")
    job["config"]["dataset"]["sheet"] = "May"
    folders[0].write_json("job.json", job)
    assert "are not compared" in verdict(*folders)


def test_users_text_stays_text(stored, tmp_path):
    odd = "<img src=x>\"'</td></svg>{{ 7*7 }}$a_$\u202e"
    gold = [f"{odd}{at % 25}" for at in range(100)]
    columns = {"text": [odd] * 100, "choice_probability": [0.5] * 100, "error": [odd] + [None] * 99, "template": odd}
    folders = [stored(f"<b>{at}", gold[::-1], gold, **columns).url for at in range(2)]
    built = pipeline.compare(*folders, output=tmp_path / "report")
    chart = charts.grouped_bars([JobSummary("0", {"key": "<img>$a_$\u202e\udcff"}, 0).label], "x", {"_": [1]}, "{}")

    tags, parser = set(), HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.add(tag)
    parser.feed(built.page + chart)
    assert tags.isdisjoint({"img", "script"})
    assert "<b>0" not in built.page
    assert "\u202e" not in built.page + chart.encode().decode()
    assert html.unescape(built.page).count(odd[:-1] + "\\u202e") > 100
    assert html.unescape(built._repr_html_().split('"')[1]) == built.page


def test_two_prompts_from_python(run, tmp_path, monkeypatch, caplog, capsys):
    monkeypatch.chdir(tmp_path)
    settings = "dag=classify", "classify.choices=[a,b b b b b b]", "evaluate.gold=label", "output.prefix=m_"
    first = run(pa.Table.from_pylist(ROWS), *settings, "prompt.template=First {{ text }}")
    assert "one answer, 'a', was given to all 12 rows" in caplog.messages[-1]
    assert "one answer, 'a'" in Path(first.path, "prefold.log").read_text()
    others = "prompt.template=Second {{ text }}", "output.keep=[text]", "output.format=arrow"
    second = run(pa.Table.from_pylist(ROWS), *settings, *others)

    built = pipeline.compare(first, second)
    assert capsys.readouterr().out == ""
    assert [job.accuracy for job in built.jobs] == [first.metrics["accuracy"], second.metrics["accuracy"]]
    assert built.summary.column_names[:3] == ["job", "prompt.template", "exit_code"]
    assert built.summary["majority_baseline"].to_pylist() == [0.5, None]
    page = Path(built.path, "report.html").read_text()
    parts = ["Warnings", "<pre>Second {{ text }}", "Confusion matrix", "against coverage", "Wrong rows", "Speed"]
    assert sorted(parts, key=page.index) == parts
    assert "the table lacks the right answers" in page


def test_a_vote_with_a_pattern_has_the_accuracy_of_its_metrics(run):
    settings = "dag=sample_then_vote", "sampling.n=3", "evaluate.gold=label", "evaluate.pattern=[a-e]"
    result = run(ROWS, *settings, "sampling.regex=[abx]!")
    (job,) = gather(ResultFolder(result.path))
    assert 0 < job.accuracy == result.metrics["accuracy"]
    assert job.analysis.interval(job.analysis.right, 36)[0] == pytest.approx(result.metrics["accuracy_low"])
    assert sum(label.hits for label in job.analysis.confusion.labels) == job.analysis.right
    assert len({row.sample.row for row in job.analysis.least_certain.rows}) == 12
    assert job.analysis.reader.columns.confidence == "vote_share"


def test_right_answers_that_are_letters(run):
    rows = [{"text": f"row {at}", "label": "ABB"[at % 3], "options": [f"{at}", f"{at} or so on"]} for at in range(12)]
    settings = "dag=classify", "evaluate.gold=label", "evaluate.gold_as=letter"
    variants = ["classify.choices=[no,yes]", "output.keep=[text]"], ["classify.choices_column=options"]
    results = [run(rows, *settings, *variant) for variant in variants]
    fixed, by_row = (gather(ResultFolder(result.path))[0] for result in results)
    assert [fixed.accuracy, by_row.accuracy] == [result.metrics["accuracy"] for result in results]
    assert [(label.name, label.support) for label in fixed.analysis.confusion.labels] == [("no", 4), ("yes", 8)]
    assert (list(fixed.analysis.steps), list(by_row.analysis.steps)) == ([], ["choice_index"])
    assert (by_row.analysis.confusion, by_row.analysis.baseline) == (None, ("B", 2 / 3))
    assert by_row.analysis.wrong.rows[0].sample.gold.endswith("or so on")
    assert "In choice_index, one answer, '0', was given to all 12 rows." in Findings([by_row]).warnings


def test_a_cascade_is_judged_by_its_final_choice(run, tiny):
    settings = "dag=cascade", f"cascade.model={tiny}", "classify.choices=[a,b,c]", "evaluate.gold=label"
    result = run(ROWS, *settings, "sampling.max_tokens=256")
    (job,) = gather(ResultFolder(result.path))
    assert (job.analysis.reader.columns.answer, job.accuracy) == ("choice", result.metrics["accuracy"])
    assert [label.name for label in job.analysis.confusion.labels] == ["a", "b", "c"]
    assert job.analysis.steps["small_choice"].total == 12


def test_json_answers_are_scored_by_field(run):
    schema = '{"type":"object","properties":{"Kind":{"const":"a"},"n":{"const":1}},"required":["Kind","n"]}'
    rows = [{"text": row["text"], "label": f'{{"kind": "{row["label"]}", "n": 1.0}}'} for row in ROWS]
    result = run(rows, f"sampling.json_schema={schema}", "sampling.max_tokens=60", "evaluate.gold=label")
    built = pipeline.compare(result)
    fields = built.jobs[0].analysis.fields
    assert {name: (field.right, field.judged) for name, field in fields.items()} == {"kind": (6, 12), "n": (12, 12)}
    assert "Each field" in built.page


def test_a_sweep_shows_the_job_that_is_under_way(run, tmp_path, monkeypatch, capsys):
    sweep = ResultFolder(str(tmp_path / "sweep"))
    sweep.write_json("sweep.json", {"jobs": []})
    break_after(monkeypatch, 5)
    settings = "dag=classify", "classify.choices=[a,b]", "evaluate.gold=label", "scheduler.max_running=1"
    with pytest.raises(BrokenRun):
        run(ROWS, *settings, f"output.path={sweep.url}/0")
    correct = pipeline.read(f"{sweep.url}/0").table["correct"].to_pylist()
    report(sweep.url)
    printed = capsys.readouterr().out
    assert f"The accuracy is {sum(correct) / len(correct):.1%} on {len(correct)} rows" in printed
    assert f"not finished. The figures are of the {len(correct)} of 12 rows" in printed


def test_the_folders_of_the_first_release(tmp_path):
    with tarfile.open(FIXTURES / "release-1" / "folders.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    jobs = gather_all([ResultFolder(str(path)) for path in sorted(tmp_path.glob("[wh]*/outputs/*"))])
    assert {job.analysis.reader.columns.answer for job in jobs} == {
        *(None, "generated_text", "parsed", "choice", "classify_choice", "vote", "final")
    }
    half, whole = (job for job in jobs if job.accuracy is not None)
    assert (half.analysis.rows, whole.accuracy) == (7, whole.metrics["accuracy"])
    assert whole.analysis.reader.columns.confidence == "choice_logprobs"
    assert any("in judge_choice, one answer, 'No'" in warning for warning in Findings(jobs).warnings)


@pytest.mark.parametrize("content", [b"", None])
def test_a_damaged_table_gives_a_warning_and_no_figures(tmp_path, content):
    folder = shutil.copytree(FIXTURES / "format-1" / "finished", tmp_path / "job")
    part = folder / "data.parquet" / "part-00000001.parquet"
    part.write_bytes(bytes(part.stat().st_size) if content is None else content)
    (warning,) = Findings(gather(ResultFolder(str(folder)))).warnings
    assert warning.startswith("Its answers cannot be read.")


def test_wrong_arguments(stored):
    url = stored("job", GOLD).url
    for arguments, message in [((), "at least one"), ((url, f"{url}/"), "given twice"), (([url],), "not a list")]:
        with pytest.raises(Refusal, match=message):
            pipeline.compare(*arguments)
