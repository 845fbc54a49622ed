"""Names stay text on the terminal, printed commands can be pasted, and output that is lost costs no job."""

import logging
import re
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pyarrow.parquet as pq
import pytest

from pipeline.app import cli
from pipeline.app.runner import run_job
from pipeline.app.sweep import run_sweep
from pipeline.cache.__main__ import tend
from pipeline.config.compose import load_options
from pipeline.errors import Interrupted, Refusal
from pipeline.report.__main__ import report
from pipeline.report.terminal import plain_console

ROOT = Path(__file__).parents[2]
ESCAPES = "\x1b]0;title\x07\x9b2J\r\u202e"
SHOWN = r"\x1b]0;title\x07\x9b2J\r\u202e"
CONTROLS = set("\x1b\x07\x9b\r\u202e")
FULL = Path("/dev/full")
needs_full_device = pytest.mark.skipif(not FULL.exists(), reason="needs /dev/full")


def is_text(output):
    return SHOWN in output and not set(output) & CONTROLS


def words_in_bash(command):
    printed = subprocess.run(["bash", "-c", rf"printf '%s\0' {command}"], capture_output=True, check=True).stdout
    return printed.decode(errors="surrogateescape").split("\0")[:-1]


def test_a_columns_name_in_a_refusal(run):
    with pytest.raises(Refusal) as refusal:
        run([{f"a{ESCAPES}": "x"}], "prompt.template={{ text }}", "evaluate.gold=absent")
    assert is_text(str(refusal.value))


def test_the_names_of_a_dataset_a_folder_and_a_store(tiny, write_rows, tmp_path, capsys):
    rows, result, store = (
        write_rows([{"text": "a" * 99}], f"{ESCAPES}.jsonl"),
        f"{tmp_path}/r{ESCAPES}",
        f"{tmp_path}/{ESCAPES}",
    )
    arguments = [f"model={tiny}", f"dataset={rows}", f"output.path={result}", f"cache.storage={store}"]
    run_job(load_options([*arguments, "sampling.max_tokens=1"]), plain_console(), 0)
    assert is_text(capsys.readouterr().out)
    report(result)
    assert is_text(capsys.readouterr().out)
    tend(store, None)
    assert is_text(capsys.readouterr().out)


def test_a_warning(caplog):
    logging.getLogger("prefold").warning("Note: %s is 100%% left out.", ESCAPES)
    assert caplog.messages == [f"Note: {SHOWN} is 100% left out."]


def test_a_name_in_another_script_is_printed_as_it_is(capsys):
    plain_console().print(name := "表\u3000می\u200cروم")
    assert capsys.readouterr().out == f"{name}\n"


def test_an_unknown_flag(capsys):
    with pytest.raises(SystemExit):
        cli.main([f"--{ESCAPES}"])
    assert is_text(capsys.readouterr().err)


def test_the_command_that_resumes_can_be_pasted(monkeypatch, capsys):
    def interrupt(_):
        raise Interrupted(2)

    monkeypatch.setattr(cli, "_run", interrupt)
    monkeypatch.setattr(cli.signal, "signal", lambda *_: None)
    arguments = [f"dataset=it's \\ {ESCAPES}a.csv", "output.path=caf\udce9 猫", "prompt.template=a\n$b"]
    cli.main(arguments)
    command = capsys.readouterr().err.partition("This resumes:\n")[2]
    assert words_in_bash(command)[3:] == arguments
    assert not set(command) & CONTROLS


@pytest.mark.parametrize(
    ("argument", "writes"), [("estimate=True", False), ("dry_run=true", False), ("dag=score", True)]
)
def test_an_interrupted_job_offers_to_resume_only_if_it_writes(monkeypatch, capsys, argument, writes):
    def interrupt(*_):
        raise Interrupted(2)

    monkeypatch.setattr("pipeline.app.runner.run_job", interrupt)
    for name in ("signal.signal", "gc", "sys.setswitchinterval"):
        monkeypatch.setattr(f"pipeline.app.cli.{name}", Mock())
    assert cli.main([argument, "hardware=cpu"]) == 130
    assert ("This resumes" if writes else "Nothing was written") in capsys.readouterr().err


@pytest.mark.parametrize("name", ["my sweep", "$(a); it's", f"a{ESCAPES}"])
def test_a_sweeps_command_for_its_report_can_be_pasted(tmp_path, monkeypatch, capsys, name):
    def launch(commands, _, announce):
        for number in range(len(commands)):
            announce(number)
            yield number, 2

    monkeypatch.setattr("pipeline.app.sweep._run_commands", launch)
    run_sweep([f"dataset={ESCAPES}.csv,b.csv", f"output.path={tmp_path}/{name}"], None, plain_console())
    printed = capsys.readouterr().out
    assert is_text(printed)
    assert words_in_bash(printed.partition("Compare them with: ")[2])[1:] == [
        "-m",
        "pipeline.report",
        f"{tmp_path}/{name}",
    ]
    report(f"{tmp_path}/{name}")
    assert not set(capsys.readouterr().out) & CONTROLS


def launch(*arguments, **streams):
    return subprocess.run([sys.executable, "-m", *arguments], cwd=ROOT, text=True, timeout=300, **streams)


@needs_full_device
def test_a_job_finishes_with_its_standard_output_on_a_full_disk(tiny, write_rows, tmp_path):
    arguments = f"model={tiny}", f"dataset={write_rows([{'text': 'a'}])}", f"output.path={tmp_path}/result"
    with FULL.open("w") as full:
        done = launch("pipeline", *arguments, "sampling.max_tokens=1", stdout=full, stderr=subprocess.PIPE)
    assert (done.returncode, pq.read_table(tmp_path / "result" / "data.parquet").num_rows) == (0, 1)
    assert (done.stderr.count("\n"), "standard output" in done.stderr, "No space" in done.stderr) == (1, True, True)


@needs_full_device
@pytest.mark.parametrize("command", [["pipeline", "a=1"], ["pipeline.report", "absent"], ["pipeline.cache", "absent"]])
def test_a_refusal_keeps_its_exit_code_with_both_streams_on_a_full_disk(command):
    with FULL.open("w") as full:
        assert launch(*command, stdout=full, stderr=full).returncode == 2


def printed_by(capsys, tiny, rows, *settings):
    arguments = [f"model={tiny}", f"dataset={rows}", f"output.path={rows}.result", "prompt.template={{ text }}"]
    run_job(load_options([*arguments, *settings]), plain_console(), 0)
    return " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(("labels", "left_out"), [("ab", None), ("a ", "1 row"), ("  ", "2 rows")])
def test_the_summary_counts_the_rows_without_a_right_answer(tiny, write_rows, capsys, labels, left_out):
    rows = write_rows([{"text": "x", "label": label} for label in labels])
    printed = printed_by(capsys, tiny, rows, "dag=classify", "classify.choices=[a,b]", "evaluate.gold=label")
    assert f"leaves out {left_out} with no right answer" in printed if left_out else "leaves out" not in printed


def test_an_embedding_is_shown_as_its_first_numbers_and_its_length(tiny, write_rows, capsys):
    printed = printed_by(capsys, tiny, write_rows([{"text": "x"}]), "dag=embed")
    assert re.search(r"\[(\S+, ){3}…\] \(\d+ numbers\)", printed)
