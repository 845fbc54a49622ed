"""A sweep is killed. Its jobs end with it, and its report never pairs one sweep's settings with another's results."""

import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from pipeline.app.runner import run_job
from pipeline.app.sweep import run_sweep
from pipeline.config.compose import load_options
from pipeline.errors import Refusal
from pipeline.report.summary import gather
from pipeline.report.terminal import plain_console
from pipeline.results.folder import ResultFolder

ROOT = Path(__file__).parents[2]
OLD, NEW = "scheduler.max_running=1,2", "scheduler.max_running=3,4"


class Killed(BaseException):
    """As after SIGKILL, the sweep has no chance to write anything."""


@pytest.fixture
def sweep(tiny, write_rows, tmp_path, monkeypatch):
    """Runs a sweep's jobs in this process. It is killed after job `killed_after`, or each job ends with `code`."""
    usual = [
        f"model={tiny}",
        f"dataset={write_rows([{'text': 'a'}])}",
        "sampling.max_tokens=1",
        f"output.path={tmp_path}/s",
    ]

    def run(*arguments, killed_after=None, code=0):
        def launch(commands, *_):
            for number, command in enumerate(commands):
                if not code:
                    run_job(load_options(command[4:]), plain_console(quiet=True), 0)
                if number == killed_after:
                    raise Killed
                yield number, code

        monkeypatch.setattr("pipeline.app.sweep._run_commands", launch)
        with suppress(Killed):
            run_sweep([*usual, *arguments], None, plain_console(quiet=True))

    return run


def reported(tmp_path):
    """For each job that has results in the report: the setting shown, and the one that it ran with."""
    folder = ResultFolder(f"{tmp_path}/s")
    ran_with = {job.name: folder.read_json(f"{job.name}/job.json") for job in gather(folder) if job.metrics}
    return [
        (int(job.settings["scheduler.max_running"]), ran_with[job.name]["config"]["scheduler"]["max_running"])
        for job in gather(folder)
        if job.metrics
    ]


def test_killed_in_the_first_job_that_overwrites(sweep, tmp_path):
    sweep(OLD)
    sweep(NEW, "output.overwrite=true", killed_after=0)
    with pytest.raises(Refusal, match="has finished yet"):
        reported(tmp_path)
    with pytest.raises(Refusal, match="holds another sweep"):
        sweep(OLD)
    sweep(NEW)
    assert reported(tmp_path) == [(3, 3), (4, 4)]


def test_killed_in_a_later_job(sweep, tmp_path):
    sweep(OLD)
    sweep(NEW, "output.overwrite=true", killed_after=1)
    assert reported(tmp_path) == [(3, 3)]


def test_the_folder_is_a_sweeps_from_its_first_job(sweep):
    sweep(OLD, killed_after=0)
    with pytest.raises(Refusal, match="holds another sweep"):
        sweep(NEW)


@pytest.mark.parametrize("code", [1, 2])
def test_a_job_that_fails_to_overwrite_is_still_outdated(sweep, tmp_path, code):
    sweep(OLD)
    sweep(NEW, "output.overwrite=true", code=code)
    sweep(NEW)
    assert reported(tmp_path) == [(3, 3), (4, 4)]


def test_a_running_sweep_cannot_be_overwritten(tmp_path, monkeypatch):
    def launch(*_):
        monkeypatch.setattr("pipeline.app.sweep._run_commands", lambda *_: pytest.fail("the second sweep began"))
        run_sweep([NEW, f"output.path={tmp_path}", "output.overwrite=true"], None, plain_console(quiet=True))

    monkeypatch.setattr("pipeline.app.sweep._run_commands", launch)
    with pytest.raises(Refusal, match="Another job is writing"):
        run_sweep([OLD, f"output.path={tmp_path}"], None, plain_console(quiet=True))


def test_a_dry_run_leaves_the_old_report(sweep, tmp_path):
    sweep(OLD)
    sweep(NEW, "output.overwrite=true", "dry_run=true")
    assert reported(tmp_path) == [(1, 1), (2, 2)]


@pytest.mark.parametrize(
    ("launcher", "awaited"),
    [
        ([], None),
        pytest.param([], "0/journal", marks=pytest.mark.slow),
        pytest.param(["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"], "1/journal", marks=pytest.mark.slow),
    ],
)
def test_the_jobs_end_with_the_sweep(tiny, write_rows, tmp_path, launcher, awaited):
    rows = write_rows({"text": str(number)} for number in range(50_000))
    arguments = [f"model={tiny}", f"dataset={rows}", "sampling.seed=1,2", "sampling.ignore_eos=true", *launcher]
    command = [sys.executable, "-m", "pipeline", "-m", *arguments, f"output.path={tmp_path}/s"]
    with psutil.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL) as sweep:
        while not (jobs := sweep.children()) or (awaited and not (tmp_path / "s" / awaited).exists()):
            assert sweep.poll() is None
            time.sleep(0.05)
        sweep.kill()
    try:
        deadline = time.monotonic() + 30  # the rows would take many minutes
        while any(map(is_running, jobs)) and time.monotonic() < deadline:
            time.sleep(0.05)
        assert not any(map(is_running, jobs))
    finally:
        for job in filter(is_running, jobs):
            job.kill()


def is_running(process):
    """An orphan that has ended stays a zombie where nothing reaps it, as in some containers."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
