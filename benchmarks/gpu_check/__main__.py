"""Tests and times Prefold on this machine's GPU, with no network, and writes one report."""

import os
import signal
import sys
import tempfile
import time
from argparse import ArgumentParser, Namespace
from importlib.util import find_spec
from pathlib import Path

from benchmarks.gpu_check import report
from benchmarks.gpu_check.journal import Journal
from benchmarks.gpu_check.peers import PEERS
from benchmarks.gpu_check.plan import REHEARSALS, Plan
from benchmarks.gpu_check.processes import PASSED, run_until
from benchmarks.workloads import ROOT, SCRATCH, count

SECONDS = 450  # and a few more for ending processes and deleting the weights
# The most of the whole time that each part may take. The tests come last, and have all that is left.
SHARES = {"machine": 0.2, "weights": 0.15, "prefold": 0.35, "transformers": 0.14, "vllm": 0.25, "mlx_lm": 0.14}
KEPT_FOR_TESTS = 0.3
OPTIONAL = ("prefold", "transformers", "vllm", "mlx_lm", "tests")
ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "USE_HUB_KERNELS": "NO",  # transformers would look for them on the hub
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    "PYTHONFAULTHANDLER": "1",
    "PYTHONUNBUFFERED": "1",
    "CI": "",  # or else a test that lacks a package would fail
}
ONE_THREAD = {"OMP_NUM_THREADS": "1"}  # for tiny models, on which threads only wait for each other


class Check:
    def __init__(self, arguments: Namespace, journal: Journal) -> None:
        self._arguments, self._journal, self._ends_at = arguments, journal, time.time() + arguments.seconds
        journal.add("request", rehearsal=arguments.rehearse)

    def run(self) -> None:
        self._run("machine")
        if hardware := self._journal.last("hardware"):
            engines = [name for name in ("prefold", *PEERS[hardware["name"]]) if self._is_wanted(name)]
            has_weights = bool(engines and Plan.read(self._journal)) and self._run("weights")
            for name in engines:
                if has_weights:
                    self._run(name)
                else:
                    self._note(name, "not run", note="there is no model to time")
            if self._is_wanted("tests"):
                commands = pytest_commands(hardware["name"], hardware["test_processes"], self._journal.folder)
                self._run_commands("tests", commands, self._ends_at, ONE_THREAD)
        self._journal.add("end", at=time.time())
        self.write_report()

    def write_report(self) -> None:
        self._arguments.output.write_text(report.render(self._journal), encoding="utf-8")

    def _is_wanted(self, name: str) -> bool:
        if name in self._arguments.skip:
            self._note(name, report.LEFT_OUT, note="by --skip")
        elif name in ("vllm", "mlx_lm") and not find_spec(name):
            self._note(name, report.LEFT_OUT, note="it is not installed")
        else:
            return True
        return False

    def _run(self, name: str) -> bool:
        whole, kept = self._arguments.seconds, 0 if "tests" in self._arguments.skip else KEPT_FOR_TESTS
        deadline = min(time.time() + SHARES[name] * whole, self._ends_at - kept * whole)
        command = [sys.executable, "-m", "benchmarks.gpu_check.part", name, str(self._journal.folder), str(deadline)]
        return self._run_commands(name, [command], deadline, ONE_THREAD if self._arguments.rehearse else {})

    def _run_commands(self, name: str, commands: list[list[str]], deadline: float, more: dict[str, str]) -> bool:
        start, environment = time.time(), dict(os.environ) | ENVIRONMENT | more
        self._note(name, "running", note=f"for up to {max(deadline - start, 0):.0f} s")
        status, output = run_until(commands, environment, deadline, self._journal.folder / name, self.write_report)
        note = "" if status == PASSED else output.strip().rpartition("\n")[2]
        self._note(name, status, time.time() - start, note, output)
        return status == PASSED

    def _note(self, name: str, status: str, seconds: float = 0, note: str = "", output: str = "") -> None:
        self._journal.add("part", name=name, status=status, seconds=seconds, note=note, output=output)
        self.write_report()
        took, reason = f" after {seconds:.0f} s" if seconds else "", f" ({note})" if note else ""
        print(f"{name}: {status}{took}{reason}", flush=True)


def pytest_commands(hardware: str, shares: int, folder: Path) -> list[list[str]]:
    chosen = ["-m", hardware]
    if hardware in REHEARSALS:
        chosen = ["tests/conformance/test_answers.py", "-k", f"[{hardware}]"]
    command = [sys.executable, "-m", "pytest", *chosen, "-q", "--tb=short", "--no-summary", "-p", "no:cacheprovider"]
    command += ["--continue-on-collection-errors", "-p", "benchmarks.gpu_check.pytest_plugin"]
    return [
        [*command, f"--journal={folder}", f"--share={share}/{shares}", f"--basetemp={folder}/tests-{share}"]
        for share in range(shares)
    ]


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--output", type=Path, default=ROOT / "outputs" / "gpu-check.md", help="the report's file")
    parser.add_argument("--seconds", type=count, default=SECONDS, help=f"for the whole check; by default {SECONDS}")
    parser.add_argument("--skip", nargs="+", choices=OPTIONAL, default=[], help="parts to leave out")
    parser.add_argument("--rehearse", choices=REHEARSALS, help="run on the CPU with this library, at a tiny shape")
    arguments = parser.parse_args()
    try:
        arguments.output.parent.mkdir(parents=True, exist_ok=True)
        arguments.output.write_text("")
        SCRATCH.mkdir(parents=True, exist_ok=True)  # the system's temporary folder may be in memory
    except OSError as error:
        parser.error(str(error))

    for ending in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # the parts are ended, and the weights deleted
        signal.signal(ending, lambda *_: sys.exit(f"Stopped. The report so far: {arguments.output}"))
    with tempfile.TemporaryDirectory(prefix="gpu-check-", dir=SCRATCH) as folder:
        journal = Journal(Path(folder))
        Check(arguments, journal).run()
        print(f"{report.verdict(journal)}. Report: {arguments.output}")
        sys.exit(1 if report.faulty_parts(journal) else 0)


if __name__ == "__main__":
    main()
