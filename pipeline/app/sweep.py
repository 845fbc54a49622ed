"""Runs a sweep. Each job is a process of its own, so none inherits another's memory or cache."""

import os
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from typing import IO

import xxhash
from rich.console import Console

from pipeline.backends.hardware import detect
from pipeline.config.sweep import SweepJob, expand_sweep, read_launcher
from pipeline.core import machine
from pipeline.core.child_processes import start_child
from pipeline.core.options import Options
from pipeline.errors import BrokenRun, Interrupted, Refusal
from pipeline.quoting import python_command
from pipeline.results.export import ExportFile
from pipeline.results.folder import ResultFolder
from pipeline.results.lock import Lease, SystemLock, lock_folder

EXIT_CODES_BEST_FIRST = (0, 3, 2, 1)
POLL_SECONDS = 0.05
FINISHED = (0, 3)  # exit codes


class SweepRecord:
    """A sweep's state in its folder: the lock, and a `sweep.json` that stays true whenever the sweep is killed."""

    def __init__(self, folder: ResultFolder, arguments: list[str], jobs: list[SweepJob]) -> None:
        self.exit_codes: dict[int, int] = {}
        self.is_dry_run = not any(map(_writes, jobs))
        self._folder, self._arguments, self._jobs = folder, arguments, jobs
        # The jobs that an overwriting sweep has yet to finish. A complete result in their folders is an older sweep's.
        self._outdated: set[int] = set()
        self._lock: SystemLock | Lease | None = None

    def claim(self, overwrite: bool) -> list[int]:
        """Lock the folder. Returns the jobs that must overwrite because an interrupted sweep left their old results."""
        if self.is_dry_run:
            return []
        try:
            self._lock = lock_folder(self._folder)
            stored = self._folder.read_json("sweep.json")
            if overwrite or not stored:
                self._outdated = set(range(len(self._jobs))) if overwrite else set()
                self._save()
                return []
            # Speed settings are outside a job's fingerprint, so its old timings could pass for those of the new ones.
            if stored["arguments"] != self._arguments:
                advice = "Choose another output.path, or add output.overwrite=true."
                raise Refusal(f"{self._folder.url} holds another sweep. {advice}")
            self._outdated = set(stored.get("outdated", []))
            records = {number: self._folder.read_json(f"{number}/job.json") or {} for number in sorted(self._outdated)}
            return [number for number, record in records.items() if record.get("status") == "complete"]
        except BrokenRun as error:
            raise Refusal(str(error)) from None

    def add(self, number: int, exit_code: int) -> None:
        self.exit_codes[number] = exit_code
        if exit_code in FINISHED and _writes(self._jobs[number]):
            self._outdated.discard(number)
        if self._lock:
            self._lock.check()
            self._save()

    def close(self) -> None:
        if self._lock:
            self._lock.release()

    def _save(self) -> None:
        entries = [
            {"folder": str(number), "settings": self._jobs[number].swept, "exit_code": code}
            for number, code in sorted(self.exit_codes.items())
        ]
        content = {"arguments": self._arguments, "jobs": entries, "outdated": sorted(self._outdated)}
        self._folder.write_json("sweep.json", content)


def _writes(job: SweepJob) -> bool:
    return isinstance(job.options, Options) and not (job.options.dry_run or job.options.estimate)


def run_sweep(arguments: Sequence[str], config_dir: str | None, console: Console) -> int:
    """Run every job, and return the worst exit code."""
    arguments, jobs_at_once = read_launcher(arguments)
    jobs = expand_sweep(arguments, config_dir)
    output = next(job.options.output for job in jobs if isinstance(job.options, Options))
    per_run = ("output.overwrite=", "output.retry_failed=", "output.export=")  # these do not make it another sweep
    arguments = [text for text in arguments if not text.lstrip("+").startswith(per_run)]
    arguments = [text for text in arguments if text != "estimate=true"]  # which must find the rows that are done
    name = xxhash.xxh3_64_hexdigest("\0".join(arguments).encode())[:10]
    folder = ResultFolder(output.path or f"outputs/sweep-{name}")
    command = [sys.executable, "-m", "pipeline", "--in-sweep", *(["--config-dir", config_dir] if config_dir else [])]
    at_once = min(jobs_at_once, len(jobs))
    commands = [
        [*command, *map(str, job.arguments), *_resource_share(job, at_once), f"output.path={folder.url}/{number}"]
        for number, job in enumerate(jobs)
    ]

    if output.export:
        stem, ending = os.path.splitext(ExportFile(output.export).url)  # noqa: PTH122 (it may be a URL)
        for number, own in enumerate(commands):
            own.append(f"output.export={stem}-{number}{ending}")

    def announce(number: int) -> None:
        settings = " ".join(f"{key}={value}" for key, value in jobs[number].swept.items())
        console.print(f"\nJob {number + 1} of {len(jobs)}: {settings}", style="bold")

    with closing(SweepRecord(folder, arguments, jobs)) as record:
        for number in record.claim(output.overwrite):
            commands[number] += ["output.overwrite=true", "output.retry_failed=false"]
        try:
            with closing(_run_commands(commands, at_once, announce)) as endings:
                for number, code in endings:
                    record.add(number, code if code in EXIT_CODES_BEST_FIRST else 1)
        except Interrupted as interruption:
            interruption.has_overwritten = output.overwrite and not record.is_dry_run
            raise

    codes = list(record.exit_codes.values())
    console.print(f"\n{codes.count(0)} of {len(jobs)} jobs succeeded.")
    if not record.is_dry_run:
        console.print(f"Compare them with: {python_command('pipeline.report', folder.url)}")
    return max(codes, key=EXIT_CODES_BEST_FIRST.index)


def _resource_share(job: SweepJob, at_once: int) -> list[str]:
    """The arguments that limit a job to its share of the cores and the memory."""
    if at_once == 1 or not isinstance(job.options, Options):
        return []
    hardware, executor = job.options.hardware, job.options.executor
    if executor.address:
        if not executor.workers:
            raise Refusal("Each job would take the whole cluster. Set executor.workers, and on CPUs hardware.threads.")
        return []
    name = detect(hardware.device).name if hardware.backend == "auto" else hardware.backend
    shares = [f"hardware.memory_share={hardware.memory_share / at_once:.6f}"]
    if (name == "cpu" or (name, hardware.device) == ("cuda", "cpu")) and not hardware.threads:
        processes = at_once * ((executor.workers or 1) + executor.prefill_workers)
        shares.append(f"hardware.threads={max(machine.usable_cores() // processes, 1)}")
    if executor.backend == "ray" and not executor.workers:
        shares.append("executor.workers=1")
    return shares


def _run_commands(
    commands: list[list[str]], at_once: int, announce: Callable[[int], None]
) -> Generator[tuple[int, int], None, None]:
    """Run the commands, and yield each one's number and exit code. Parallel jobs' output is shown when they end."""
    running: dict[int, tuple[subprocess.Popen[bytes], list[IO[bytes]]]] = {}
    waiting = deque(enumerate(commands))
    try:
        while waiting or running:
            while waiting and len(running) < at_once:
                number, command = waiting.popleft()
                out, err = (tempfile.TemporaryFile(), tempfile.TemporaryFile()) if at_once > 1 else (None, None)  # noqa: SIM115
                if at_once == 1:
                    announce(number)
                # In its own session, the job gets Ctrl-C once, from us, and not from the terminal too.
                process = start_child(command, stdin=subprocess.DEVNULL, stdout=out, stderr=err, start_new_session=True)
                running[number] = process, [out, err] if out and err else []
            time.sleep(POLL_SECONDS)
            for number in [number for number, (process, _) in running.items() if process.poll() is not None]:
                process, captured = running.pop(number)
                if captured:
                    announce(number)
                for file, stream in zip(captured, (sys.stdout, sys.stderr), strict=False):
                    with file:
                        file.seek(0)
                        print(file.read().decode(errors="replace"), end="", file=stream, flush=True)
                yield number, process.returncode
    finally:
        for process, _ in running.values():
            process.terminate()
        for process, _ in running.values():
            process.wait()
