"""With output.update=true, a sweep runs only its new or edited variants, and the new rows of the others."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from pipeline.app.runner import run_job
from pipeline.app.sweep import run_sweep
from pipeline.config.compose import load_options
from pipeline.errors import EditedJob, Refusal
from pipeline.report.terminal import plain_console
from stages.model_stage import ModelStage
from tests.support.jobs import snapshot
from tests.support.updates import UPDATE, rows_of

ROOT = Path(__file__).parents[2]


@pytest.fixture
def usual(tiny, write_rows, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(rows_of(0, 1))
    for name in "abc":
        Path(f"{name}.j2").write_text(name + " {{ text }}")
    return [f"model={tiny}", "hardware=cpu", "dataset=rows.jsonl", "sampling.max_tokens=1", "output.path=s"]


@pytest.fixture
def sweep(usual, monkeypatch):
    """Runs a sweep's jobs in this process. Returns the rows that each prompt file's job computed."""
    asked, add = {}, ModelStage._add_requests

    def adding(self, batch):
        asked.setdefault(self.job.options.prompt.file, []).extend(batch["row"].field("id").to_pylist())
        return add(self, batch)

    def launch(commands, *_):
        for number, command in enumerate(commands):
            try:
                run_job(load_options(command[4:]), plain_console(quiet=True), 0)
                yield number, 0
            except EditedJob as error:
                yield number, error.exit_code_in_sweep

    def run(*arguments, usual=usual):
        asked.clear()
        assert run_sweep([*usual, *arguments], None, plain_console(quiet=True)) == 0
        return asked

    monkeypatch.setattr(ModelStage, "_add_requests", adding)
    monkeypatch.setattr("pipeline.app.sweep._run_commands", launch)
    return run


def folders():
    return {
        job["settings"]["prompt.file"]: job["folder"] for job in json.loads(Path("s/sweep.json").read_text())["jobs"]
    }


@pytest.mark.slow
def test_added_edited_and_removed_variants(sweep, usual, write_rows):
    sweep("prompt.file=a.j2,b.j2")
    with pytest.raises(Refusal, match=r"only the variants that are new, add output\.update=true"):
        sweep("prompt.file=c.j2,a.j2,b.j2")
    assert sweep("prompt.file=c.j2,a.j2,b.j2", UPDATE) == {"c.j2": [0, 1]}
    assert folders() == {"c.j2": "2", "a.j2": "0", "b.j2": "1"}

    before = snapshot(Path("s/0"))
    Path("a.j2").write_text("edited {{ text }}")
    assert sweep("prompt.file=c.j2,a.j2", UPDATE) == {"a.j2": [0, 1]}
    assert (folders(), snapshot(Path("s/0"))) == ({"c.j2": "2", "a.j2": "3"}, before)
    assert sweep("prompt.file=c.j2,a.j2") == {}

    write_rows(rows_of(1, 2), "next.jsonl")
    usual = [argument.replace("rows.jsonl", "next.jsonl") for argument in usual]
    assert sweep("prompt.file=a.j2,b.j2", UPDATE, usual=usual) == {"a.j2": [2], "b.j2": [2]}
    assert folders() == {"a.j2": "3", "b.j2": "1"}


def test_it_needs_a_folder(sweep, usual):
    with pytest.raises(Refusal, match=r"needs output\.path"):
        sweep("prompt.file=a.j2,b.j2", UPDATE, usual=usual[:-1])


@pytest.mark.slow
def test_an_edited_variant_on_the_command_line(sweep, usual, monkeypatch):
    sweep("prompt.file=a.j2", "sampling.seed=1")
    Path("a.j2").write_text("edited {{ text }}")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    command = [sys.executable, "-m", "pipeline", "-m", *usual, "prompt.file=a.j2", "sampling.seed=1", UPDATE]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "differs in: prompt.template" in done.stdout
    assert "Table: s/1/data.parquet" in done.stdout
