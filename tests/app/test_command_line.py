import json
import os
import pty
import shlex
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from pipeline.results.folder import ResultFolder
from pipeline.results.journal import Journal

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "pipeline"]


@pytest.fixture
def arguments(tiny, tmp_path):
    return [f"model={tiny}", f"output.path={tmp_path}/result", "sampling.max_tokens=4"]


def launch(*arguments):
    return subprocess.run([*COMMAND, *arguments], cwd=ROOT, capture_output=True, text=True, timeout=300)


def test_help_opens_with_examples_and_imports_nothing_heavy():
    done = subprocess.run([sys.executable, "-X", "importtime", *COMMAND[1:], "--help"], cwd=ROOT, capture_output=True)
    assert b"Examples:\n  python -m pipeline" in done.stdout[:120]
    assert not any(name in done.stderr for name in (b"torch", b"pyarrow", b"hydra"))


@pytest.mark.slow
def test_the_demo(tmp_path):
    done = launch(f"output.path={tmp_path}")
    assert (done.returncode, f"Table: {tmp_path}/data.parquet" in done.stdout) == (0, True)
    assert "\x1b" not in done.stdout
    rows = pq.read_table(tmp_path / "data.parquet").to_pylist()
    assert {row["finish_reason"] for row in rows} == {"stop"}
    assert "password" in rows[3]["generated_text"].lower()


def test_a_refusal_is_a_few_lines():
    done = launch("sampling.max_token=3")
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr == "Error: sampling.max_token is not an option. Did you mean 'sampling.max_tokens'?\n"


def test_failed_rows_exit_3_and_cells_are_printed_as_text(arguments, write_rows):
    done = launch(*arguments, f"dataset={write_rows([{'text': '[/red] ' + chr(27) + '[2J'}, {'text': None}])}")
    assert done.returncode == 3
    assert "[/red] \\x1b[2J" in done.stdout
    assert "1 failed; see the error column. The first: tokenize: 'text' is null" in done.stdout


def test_a_dry_run(arguments, write_rows, tmp_path):
    path = write_rows([{"a": "xyz1"}, {"a": "xyz2"}])
    done = launch(*arguments, f"dataset={path}", "prompt.template=Say, {{ a }}", "prompt.chat=false", "dry_run=true")
    for line in ("load -> tokenize -> prefix_match -> prefill -> decode -> write", "Say, xyz2", "44% are shared"):
        assert line in done.stdout
    assert "built_in" in done.stdout
    assert (done.returncode, (tmp_path / "result").exists()) == (0, False)


@pytest.mark.parametrize("number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)])
def test_a_terminal_shows_a_bar_and_an_interruption_keeps_finished_rows(arguments, write_rows, tmp_path, number):
    arguments += [f"dataset={write_rows([{'text': str(i)} for i in range(50_000)])}", "sampling.max_tokens=60"]
    extra = ["output.overwrite=true"] * (number == signal.SIGTERM)
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(
        [*COMMAND, *extra, *arguments], cwd=ROOT, stdout=theirs, stderr=subprocess.PIPE, env=environment
    ) as job:
        os.close(theirs)
        screen = b""
        while b" left" not in screen:
            screen += os.read(ours, 4096)
        job.send_signal(number)
        with suppress(OSError):
            while os.read(ours, 4096):
                pass
        last_line = job.stderr.read().decode().splitlines()[-1]
    assert all(part.encode() in screen for part in ("━", "/50,000 rows", "tokens/s", "reused"))
    assert (job.returncode, shlex.split(last_line)[3:]) == (
        128 + number,
        [*arguments, *["output.overwrite=false"] * len(extra)],
    )
    record = json.loads((tmp_path / "result" / "job.json").read_text())
    assert record["status"] == "running"
    frames = Journal(ResultFolder(str(tmp_path / "result")), record["fingerprint"]).recover()
    assert 0 < record["rows_done"] == sum(map(len, frames)) < 50_000


def test_the_stage_in_the_docs_runs_even_when_nobody_reads_the_output(arguments, write_rows, tmp_path):
    arguments += [f"dataset={write_rows([{'text': '猫'}])}", "--config-dir", "docs/examples", "dag=counted"]
    with subprocess.Popen([*COMMAND, *arguments], cwd=ROOT, stdout=subprocess.PIPE) as job:
        job.stdout.close()
    (row,) = pq.read_table(tmp_path / "result" / "data.parquet").to_pylist()
    assert (job.returncode, row["words"]) == (0, len(row["generated_text"].split()))
    assert row["characters"] == len(row["generated_text"])
