import os
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from pipeline.app.sweep import run_sweep
from pipeline.config.compose import load_options
from pipeline.config.sweep import expand_sweep
from pipeline.core import machine
from pipeline.errors import Interrupted, Refusal
from pipeline.report.__main__ import report
from pipeline.report.summary import gather
from pipeline.report.terminal import plain_console
from pipeline.results.folder import ResultFolder

ROOT = Path(__file__).parents[2]
ODD_NAME = "<img src=x>$a_$ 猫.csv"


@pytest.fixture(scope="module")
def sweep(tiny, tmp_path_factory):
    """Four jobs: two that run and two whose dataset is missing."""
    folder = tmp_path_factory.mktemp("sweep")
    (folder / ODD_NAME).write_text("a\nsame start 1\nsame start 2\nsame start 3\n")
    arguments = [
        f"dataset={folder}/absent.csv,{folder}/{ODD_NAME}",
        "cache.enabled=true,false",
        "+experiment=benchmark",
    ]
    arguments += [f"model={tiny}", "prompt.template=Well, {{ a }}", f"output.path={folder}/jobs"]
    arguments += ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "hardware=cpu", f"output.export={folder}/all.csv"]
    done = subprocess.run(
        [sys.executable, "-m", "pipeline", "-m", *arguments], cwd=ROOT, capture_output=True, text=True
    )
    report(f"{folder}/jobs")
    return folder / "jobs", done


@pytest.mark.slow
def test_every_job_runs_and_the_worst_code_is_the_sweeps(sweep):
    folder, done = sweep
    assert (done.returncode, "2 of 4 jobs succeeded" in done.stdout) == (2, True)
    on, off = (pq.read_table(folder / job / "data.parquet")["generated_tokens"] for job in "23")
    assert on == off


@pytest.mark.slow
def test_each_job_exports_to_a_file_of_its_own(sweep):
    assert sorted(path.name for path in sweep[0].parent.glob("all*")) == ["all-2.csv", "all-3.csv"]


@pytest.mark.slow
def test_jobs_that_run_together_divide_the_machine_and_keep_their_lines_apart(sweep):
    folder, done = sweep
    hardware = ResultFolder(str(folder / "2")).read_json("job.json")["config"]["hardware"]
    assert (hardware["threads"], hardware["memory_share"]) == (max(machine.usable_cores() // 2, 1), 0.2)
    (third,) = (part for part in done.stdout.split("\nJob ") if part.startswith("3 of 4"))
    assert f"Table: {folder}/2/" in third


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["hydra/launcher=slurm"], "The choices are: basic, joblib"),
        (["hydra.launcher.n_jobs=2"], "needs hydra/launcher=joblib"),
        (["hydra/launcher=joblib", "hydra.launcher.n_jobs=0"], "other than 0"),
    ],
)
def test_a_launcher_that_cannot_run_is_refused(arguments, message):
    with pytest.raises(Refusal, match=message):
        run_sweep(arguments, None, plain_console(quiet=True))


@pytest.mark.slow
def test_the_summary_has_a_row_for_each_job(sweep):
    summary = pq.read_table(sweep[0] / "summary.parquet").to_pydict()
    assert summary["cache.enabled"] == [True, False, True, False]
    assert (summary["exit_code"], summary["generated_tokens"]) == ([2, 2, 0, 0], [None, None, 96, 96])
    assert summary["prefill_tokens"][2:] == [summary["prefill_tokens_optimal"][2], summary["input_tokens"][3]]
    assert summary["dataset"][2].endswith(ODD_NAME)
    assert min(summary["stage_seconds.prefill"][2:] + summary["stage_seconds.decode"][2:]) > 0


@pytest.mark.slow
def test_the_page_stands_alone_and_keeps_names_as_text(sweep):
    page = (sweep[0] / "report.html").read_text()
    assert page.count("<svg") == 4
    assert "&lt;img src=x&gt;$a_$ 猫.csv, cache=false" in page
    assert not any(part in page for part in ("<img", "<script", 'href="http', "@import"))


@pytest.mark.slow
def test_the_page_in_a_browser(sweep, tmp_path):
    if not shutil.which("chromium") and not os.environ.get("CI"):
        pytest.skip("needs chromium")
    quiet = "--no-first-run --disable-background-networking --disable-component-update --disable-sync --disable-quic"
    flags = [*quiet.split(), "--host-resolver-rules=MAP * ~NOTFOUND", "--headless", "--no-sandbox", "--disable-gpu"]
    command = ["chromium", *flags, f"--user-data-dir={tmp_path}", "--dump-dom", (sweep[0] / "report.html").as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    assert (shown.count("</svg></div>") + shown.count("</svg>\n</div>"), shown.count("<details")) == (4, 2)
    assert "<img" not in shown


def test_one_run_can_be_reported(run, capsys):
    result = run([{"text": "a"}, {"text": None}], "output.prefix=x_", "output.format=arrow", "sampling.ignore_eos=true")
    report(result.path)
    assert "tokens/s" in capsys.readouterr().out
    assert pq.read_table(f"{result.path}/summary.parquet")["exit_code"].to_pylist() == [3]
    assert gather(ResultFolder(result.path))[0].answer_lengths == {4: 1, 0: 1}


def test_a_folder_without_results_is_refused(tmp_path):
    with pytest.raises(Refusal, match="no sweep and no job"):
        report(str(tmp_path))


@pytest.mark.parametrize(("experiment", "count"), [("throughput", 12), ("precision", 4), ("optimisations", 7)])
def test_a_preset_gives_distinct_jobs_that_start_afresh(experiment, count):
    jobs = expand_sweep([f"+experiment={experiment}"], None)
    options = [load_options([str(argument) for argument in job.arguments]) for job in jobs]
    assert len({repr(each) for each in options}) == count
    assert all(each.output.overwrite and each.sampling.ignore_eos and not each.sampling.stop for each in options)
    with pytest.raises(Refusal, match="Add -m"):
        load_options([f"+experiment={experiment}"])


def test_the_users_values_replace_a_presets():
    jobs = expand_sweep(["+experiment=precision", "model.precision=full,int8"], None)
    assert [job.swept for job in jobs] == [{"model.precision": "full"}, {"model.precision": "int8"}]


def test_a_mistyped_key_refuses_the_whole_sweep():
    with pytest.raises(Refusal, match=r"Did you mean 'sampling\.seed'"):
        expand_sweep(["sampling.sed=1,2"], None)


@pytest.mark.parametrize(
    "arguments", [["sampling.seed=1,2", "sampling.seed=3"], ["+experiment=optimisations", "scheduler.max_running=64"]]
)
def test_a_sweep_that_another_argument_cancels_is_refused(arguments):
    with pytest.raises(Refusal, match="would be the same"):
        expand_sweep(arguments, None)


@pytest.mark.slow
def test_another_sweep_cannot_take_over_the_folder(sweep):
    before = (sweep[0] / "sweep.json").read_bytes()
    with pytest.raises(Refusal, match="holds another sweep"):
        run_sweep(["cache.enabled=false,true", f"output.path={sweep[0]}"], None, plain_console(quiet=True))
    assert (sweep[0] / "sweep.json").read_bytes() == before


@pytest.mark.parametrize("finished", [0, 1])
def test_an_interrupted_sweep_that_overwrites_resumes_with_what_it_had_not_replaced(tmp_path, monkeypatch, finished):
    folder, launched, console = ResultFolder(str(tmp_path)), [], plain_console(quiet=True)
    folder.write_json("sweep.json", {"arguments": ["of another sweep"], "jobs": []})
    for number, status in enumerate(["complete", "running", "complete"]):
        folder.write_json(f"{number}/job.json", {"status": status})

    def launch(commands, *_):
        launched.append([load_options(command[4:]).output.overwrite for command in commands])
        yield from ((number, 0) for number in range(finished if len(launched) == 1 else len(commands)))
        if len(launched) == 1:
            raise Interrupted(2)

    monkeypatch.setattr("pipeline.app.sweep._run_commands", launch)
    arguments = ["sampling.seed=1,2,3", f"output.path={tmp_path}"]
    with pytest.raises(Interrupted) as stop:
        run_sweep([*arguments, "output.overwrite=true"], None, console)
    assert stop.value.has_overwritten
    for _ in range(2):
        assert run_sweep([*arguments, "output.overwrite=false"], None, console) == 0
    assert launched == [[True] * 3, [not finished, False, True], [False] * 3]
