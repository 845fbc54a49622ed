"""`make gpu-check`, rehearsed on a CPU. No test looks at a time."""

import ast
import re
import sys
import time
from argparse import Namespace
from functools import cache
from pathlib import Path
from subprocess import run as run_command

import psutil
import pytest
import torch
from huggingface_hub.errors import LocalEntryNotFoundError
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.gpu_check import __main__ as command
from benchmarks.gpu_check import report
from benchmarks.gpu_check.journal import Journal
from benchmarks.gpu_check.part import run_part
from benchmarks.gpu_check.processes import FAILED, PASSED, TIMED_OUT, Ending, run_until
from benchmarks.gpu_check.sizing import MODELS, TINY, Model, Peaks, choose
from benchmarks.random_model import save_quickly
from benchmarks.workloads import ROOT, SHAPES
from pipeline.backends.torch.backend import TorchBackend
from pipeline.errors import Refusal
from tests.support.absent import what_is_absent
from tests.support.engines import distinct_tokens
from tests.support.gpu_files import may_have_gpu_tests

GB = 10**9
QUICK = {"docqa": SHAPES["docqa"]}


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Runs a rehearsal, and gives its report. All but the tests run in this process, which has done their imports."""

    def here(commands, *arguments):
        if "pytest" in commands[0]:
            return run_until(commands, *arguments)
        *_, name, folder, deadline = commands[0]
        try:
            run_part(name, Journal(Path(folder)), float(deadline))
        except (Exception, SystemExit) as error:
            return Ending(FAILED, repr(error))
        return Ending(PASSED)

    def rehearse(library, *skip):
        output = tmp_path / "report.md"
        command.Check(Namespace(rehearse=library, skip=skip, seconds=3000, output=output), Journal(tmp_path)).run()
        return output.read_text()

    monkeypatch.setattr(command, "run_until", here)
    monkeypatch.setattr("benchmarks.gpu_check.rounds.SHAPES", QUICK)
    threads = torch.get_num_threads()
    yield rehearse
    torch.set_num_threads(threads)


def assert_has_figures(text, peers, workloads=QUICK):
    assert "**Passed.**" in text, text
    assert len(re.findall(r"^\| (Decode|Prefill).* [\d.]+% \| (70|55)%", text, re.MULTILINE)) == 3
    for name in workloads:
        assert re.search(
            rf"^\| {name} .* \(1\) \|( [\d.]+ \(1\), [\d.]+x Prefold's \|){{{peers}}}$", text, re.MULTILINE
        )
    assert "| The host, in 16 decode steps" in text


@pytest.mark.slow
def test_a_rehearsal_on_torch(check):
    assert_has_figures(text := check("torch"), peers=1)
    assert re.search(r"## Tests\n\n[1-9]\d* passed\.\n", text)
    assert "`aten::mm`" in text


@pytest.mark.slow
def test_a_rehearsal_on_mlx(check):
    assert_has_figures(text := check("mlx", "transformers", "tests"), peers=1)
    assert "| mlx_lm | passed |" in text
    assert "| tests | left out |" in text


@pytest.mark.exhaustive
@pytest.mark.parametrize(("library", "peers"), [("torch", 1), ("mlx", 2)])
def test_the_command_itself(library, peers, tmp_path):
    arguments = f"ARGS=--rehearse {library} --seconds 3000 --output {tmp_path}/report.md"
    run_command(["make", "gpu-check", f"PYTHON={sys.executable}", arguments], cwd=ROOT, check=True)
    assert_has_figures((tmp_path / "report.md").read_text(), peers, SHAPES)


@pytest.mark.slow
def test_a_dropped_kernel_fails_its_part_and_the_next_part_still_runs(check, monkeypatch):
    def with_a_bad_kernel(backend, *arguments, start=TorchBackend.__init__):
        start(backend, *arguments)
        backend.trials.passes("a good kernel", (1, 2), lambda: True)
        backend.trials.passes("a bad kernel", (3, 4), lambda: False)

    monkeypatch.setattr(TorchBackend, "__init__", with_a_bad_kernel)
    text = check("torch", "tests")
    assert "**Failed: prefold (failed).**" in text
    assert "| a good kernel | (1, 2) | passed |" in text
    assert "| a bad kernel | (3, 4) | **dropped**: its answers differ" in text
    assert "| transformers | passed |" in text


@pytest.mark.slow
def test_a_part_that_hangs_is_ended_with_its_children(tmp_path):
    commands = [["sh", "-c", "echo fine"], ["sh", "-c", "sleep 600 & echo $!; wait"]]
    status, child = run_until(commands, {}, time.time() + 1, tmp_path / "part", lambda: None)
    assert status == TIMED_OUT
    left = [process for process in psutil.process_iter(["status"]) if process.pid == int(child)]
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in psutil.wait_procs(left, 0.5)[1])

    crash = [["sh", "-c", "echo last words; kill -SEGV $$"]]
    status, output = run_until(crash, {}, time.time() + 60, tmp_path / "part", lambda: None)
    assert (status, output.partition(" fault")[0]) == (FAILED, "last words\nEnded by a signal: Segmentation")


def test_a_report_accounts_for_every_test_while_a_line_is_being_written(tmp_path):
    journal = Journal(tmp_path)
    journal.add("request", rehearsal=None)
    for _ in range(2):
        journal.add("collected", tests=4)
        journal.add("file", name="b.py", outcome="skipped", detail="b.py needs the package peft")
    for name, outcome, detail in [(1, "passed", ""), (2, "failed", "E  assert 1 < 0"), (3, "skipped", "one GPU")]:
        journal.add("test", name=f"a.py::{name}", outcome="unfinished", detail="")
        journal.add("test", name=f"a.py::{name}", outcome=outcome, detail=detail)
    journal.add("test", name="a.py::4", outcome="unfinished", detail="")
    with (tmp_path / "journal.jsonl").open("a") as stream:
        stream.write('{"test": {"na')

    text = report.render(journal)
    assert "**Not finished.**" in text
    assert "4 not reached, 1 passed, 1 failed, 1 skipped, 1 unfinished." in text
    assert "- failed: `a.py::2`\n- unfinished: `a.py::4`" in text
    assert "| one GPU | 1 |\n| b.py needs the package peft | all |\n" in text
    assert "    E  assert 1 < 0" in text


@pytest.mark.parametrize("config", [TINY, MODELS["Qwen3-8B"] | {"num_hidden_layers": 2}])
def test_the_least_work_is_counted_from_the_models_own_matrices(config):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**{"tie_word_embeddings": True} | config))

    def weights(module):
        return sum(matrix.numel() for matrix in module.parameters() if matrix.dim() == 2)

    counts, layers, attention = Model(config), model.model.layers, model.model.layers[0].self_attn
    assert counts.stored_bytes == 2 * weights(model)
    cache = len(layers) * (attention.k_proj.out_features + attention.v_proj.out_features)
    assert counts.decode_bytes(3, 5) == 2 * (weights(layers) + weights(model.lm_head) + 3 * 5 * cache)
    pairs = 1 + 2 + 3  # of a query and a key, each with a product for its score and one for its value
    assert counts.prefill_flops(3) == 2 * (3 * weights(layers[:-1]) + 2 * pairs * attention.q_proj.out_features)


@pytest.mark.parametrize(
    ("memory", "disk", "rate", "teraflops", "expected"),
    [
        (84, 60, 3000, 800, ("Qwen3-8B", 1)),
        (41, 60, 1400, 260, ("Qwen3-8B", 2)),
        (84, 20, 3000, 800, ("Qwen3-4B", 1)),
        (24, 60, 900, 160, ("Qwen3-4B", 2)),
        (48, 60, 400, 14, ("Qwen3-1.7B", 8)),
        (2, 60, 60, 2, ("Qwen3-0.6B", 32)),
    ],
)
def test_a_smaller_or_slower_device_gets_less_to_do(memory, disk, rate, teraflops, expected):
    assert choose(memory * GB, disk * GB, Peaks(rate * GB, teraflops * 1e12)) == expected


def test_quick_weights_are_a_checkpoint_of_distinct_random_rows(tmp_path, monkeypatch):
    monkeypatch.setattr("benchmarks.random_model.DRAWN_NUMBERS", 4099)  # fewer than a matrix has
    folder = save_quickly(TINY | {"tie_word_embeddings": False}, tmp_path)
    model, loading = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values())
    for weight in model.parameters():
        if weight.dim() == 1:
            assert (weight == 1).all()
        else:
            assert weight.float().std().item() == pytest.approx(0.02, rel=0.1)
            assert len(weight.detach().float().unique(dim=0)) == len(weight)


def test_rows_of_tokens_have_the_sharing_of_their_shape():
    rows = SHAPES["docqa"].token_rows(160, 50_000, seed=0)
    assert sum(map(len, rows)) == pytest.approx(38_000, rel=0.05)
    assert distinct_tokens(rows) == pytest.approx(9_100, rel=0.05)


@cache
def packages_imported_by(file):
    """At its top level, and through the other files of the tests."""
    found = set()
    for line in ast.parse(file.read_text()).body:
        if isinstance(line, ast.Import | ast.ImportFrom):
            parents = [line.module] if isinstance(line, ast.ImportFrom) else []
            for name in [*parents, *(".".join([*parents, alias.name]) for alias in line.names)]:
                other = ROOT / f"{name.replace('.', '/')}.py"
                is_ours = name.startswith("tests.") and other.is_file()
                found |= packages_imported_by(other) if is_ours else {name.partition(".")[0]}
    return found


def test_no_file_of_gpu_tests_is_skipped_whole_for_a_package_that_only_some_of_them_need():
    optional = {"av", "compressed_tensors", "gguf", "hypothesis", "jsonschema", "llguidance", "mlx", "peft", "triton"}
    files = [file for folder in ("backends", "conformance") for file in (ROOT / "tests" / folder).glob("test_*.py")]
    needing = {
        file.stem.removeprefix("test_")
        for file in filter(may_have_gpu_tests, files)
        if "mlx" not in file.stem and packages_imported_by(file) & optional
    }
    assert needing == {"bridge", "family_adapters", "hardware", "quantised_safetensors", "torch_quantised_models"}


def test_only_a_missing_package_or_model_is_a_reason_to_skip():
    def cause_of(failing):
        try:
            try:
                failing()
            except Exception:
                raise Refusal("as the product words it") from None
        except Refusal as error:
            return what_is_absent(error)

    def unreachable():
        raise LocalEntryNotFoundError("not in the cache")

    assert cause_of(lambda: __import__("no_such_package.part")) == "the package no_such_package"
    assert "hub" in cause_of(unreachable)
    for fault in (lambda: __import__("torch.no_such_part"), lambda: __import__("pipeline.renamed"), lambda: 1 / 0):
        assert cause_of(fault) is None
