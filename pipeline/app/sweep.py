"""Runs a sweep. Each job is a process of its own, so none inherits another's memory or cache."""

import os
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from typing import IO, Any

import xxhash
from rich.console import Console

from pipeline.app.variants import PER_RUN, Variants, variant_of
from pipeline.backends.hardware import detect
from pipeline.config.sweep import SweepJob, expand_sweep, read_launcher
from pipeline.config.validate import check_output
from pipeline.core import machine
from pipeline.core.child_processes import start_child
from pipeline.core.options import Options, OutputOptions
from pipeline.errors import BrokenRun, EditedJob, Interrupted, Refusal
from pipeline.quoting import python_command
from pipeline.results.export import ExportFile
from pipeline.results.folder import SWEEP_VERSION, ResultFolder
from pipeline.results.lock import Lease, SystemLock, lock_folder

EXIT_CODES_BEST_FIRST = (0, 3, 2, 1)
POLL_SECONDS = 0.05
FINISHED = (0, 3)  # exit codes


class SweepRecord:
    """A sweep's state in its folder: the lock, and a `sweep.json` that stays true whenever the sweep is killed."""

    def __init__(
        self, folder: ResultFolder, arguments: list[str], jobs: list[SweepJob], config_dir: str | None
    ) -> None:
        self.exit_codes: dict[int, int] = {}  # by the job's place in the sweep
        self.folders = list(range(len(jobs)))  # the number of each job's folder
        self.is_dry_run = not any(map(_writes, jobs))
        self._folder, self._arguments, self._jobs, self._config_dir = folder, arguments, jobs, config_dir
        # The folders that an overwriting sweep has yet to finish. A complete result in them is an older sweep's.
        self._outdated: set[int] = set()
        self._variants = Variants({}, lambda number: folder.exists(f"{number}/job.json"))
        self._lock: SystemLock | Lease | None = None

    def claim(self, output: OutputOptions) -> list[int]:
        """Lock the folder. Returns the folders to overwrite, because an interrupted sweep left their old results."""
        try:
            self._lock = None if self.is_dry_run else lock_folder(self._folder)
            stored = self._folder.read_json("sweep.json")
            if output.overwrite or not stored:
                self._outdated = set(self.folders) if output.overwrite else set()
                self._save()
                return []
            # Speed settings are outside a job's fingerprint, so its old timings could pass for those of the new ones.
            is_same = _of_the_sweep(stored["arguments"]) == self._arguments
            if not (is_same or output.update or self.is_dry_run):
                raise Refusal(
                    f"{self._folder.url} holds another sweep. Choose another output.path, or add output.overwrite=true."
                    "\nTo run only the variants that are new, add output.update=true."
                )
            self._outdated = set(stored.get("outdated", []))
            if not is_same or "variants" in stored:
                self._find_folders(stored)
            if not is_same:
                self._save()
            records = {number: self._folder.read_json(f"{number}/job.json") or {} for number in sorted(self._outdated)}
            return [number for number, record in records.items() if record.get("status") == "complete"]
        except BrokenRun as error:
            raise Refusal(str(error)) from None

    def add(self, job: int, exit_code: int) -> None:
        self.exit_codes[job] = exit_code
        if exit_code in FINISHED and _writes(self._jobs[job]):
            self._outdated.discard(self.folders[job])
        self._save()

    def move(self, job: int) -> None:
        """Give a job a new folder. Its old one keeps the results from before one of its files was edited."""
        variants, old = self._variants, self.folders[job]
        variants.by_folder |= dict(zip(self.folders, map(variant_of, self._jobs), strict=True))
        self.folders[job] = variants.place(self._jobs[job], None)
        del variants.by_folder[old]
        self._save()

    def close(self) -> None:
        if self._lock:
            self._lock.release()

    def _find_folders(self, stored: dict[str, Any]) -> None:
        variants = self._variants
        variants.by_folder = {int(number): arguments for number, arguments in stored.get("variants", {}).items()}
        if "variants" not in stored:  # job number n is then in folder n
            with suppress(Refusal):
                variants.by_folder = dict(
                    enumerate(map(variant_of, expand_sweep(stored["arguments"], self._config_dir)))
                )
        self.folders = list(map(variants.place, self._jobs, variants.find(self._jobs)))

    def _save(self) -> None:
        if not self._lock:
            return
        entries = [
            {"folder": str(self.folders[job]), "settings": self._jobs[job].swept, "exit_code": code}
            for job, code in sorted(self.exit_codes.items())
        ]
        content: dict[str, Any] = {"arguments": self._arguments, "jobs": entries, "outdated": sorted(self._outdated)}
        if self._variants.by_folder:  # the first release would look for job number n in folder n
            content |= {"format_version": SWEEP_VERSION, "variants": self._variants.by_folder}
        self._lock.check()
        self._folder.write_json("sweep.json", content)


def _writes(job: SweepJob) -> bool:
    return isinstance(job.options, Options) and not (job.options.dry_run or job.options.estimate)


def _of_the_sweep(arguments: Sequence[str]) -> list[str]:
    return [text for text in arguments if not text.lstrip("+").startswith(PER_RUN)]


def run_sweep(arguments: Sequence[str], config_dir: str | None, console: Console) -> int:
    """Run every job, and return the worst exit code."""
    arguments, jobs_at_once = read_launcher(arguments)
    jobs, arguments = expand_sweep(arguments, config_dir), _of_the_sweep(arguments)
    output = next(job.options.output for job in jobs if isinstance(job.options, Options))
    check_output(output)
    name = xxhash.xxh3_64_hexdigest("\0".join(arguments).encode())[:10]
    folder = ResultFolder(output.path or f"outputs/sweep-{name}")
    start = [sys.executable, "-m", "pipeline", "--in-sweep", *(["--config-dir", config_dir] if config_dir else [])]
    at_once = min(jobs_at_once, len(jobs))
    commands = [[*start, *map(str, job.arguments), *_resource_share(job, at_once)] for job in jobs]
    export = ExportFile(output.export).url if output.export else None

    def run(places: list[int]) -> list[int]:
        """Run these jobs. Returns those that have been edited since their folders were written."""

        def announce(at: int) -> None:
            settings = " ".join(f"{key}={value}" for key, value in jobs[places[at]].swept.items())
            console.print(f"\nJob {places[at] + 1} of {len(jobs)}: {settings}", style="bold")

        edited, numbers = [], record.folders
        whole = [commands[job] + _output_of(numbers[job], folder, export, numbers[job] in outdated) for job in places]
        with closing(_run_commands(whole, at_once, announce)) as endings:
            for at, code in endings:
                if code == EditedJob.exit_code_in_sweep and output.update and not record.is_dry_run:
                    record.move(places[at])
                    edited.append(places[at])
                else:
                    record.add(places[at], code if code in EXIT_CODES_BEST_FIRST else 1)
        return edited

    with closing(SweepRecord(folder, arguments, jobs, config_dir)) as record:
        outdated, left = record.claim(output), list(range(len(jobs)))
        try:
            while left:
                left = run(left)
        except Interrupted as interruption:
            interruption.writes_nothing = record.is_dry_run
            interruption.has_overwritten = output.overwrite and not record.is_dry_run
            raise

    codes = list(record.exit_codes.values())
    console.print(f"\n{codes.count(0)} of {len(jobs)} jobs succeeded.")
    if not record.is_dry_run:
        console.print(f"Compare them with: {python_command('pipeline.report', folder.url)}")
    return max(codes, key=EXIT_CODES_BEST_FIRST.index)


def _output_of(number: int, folder: ResultFolder, export: str | None, is_outdated: bool) -> list[str]:
    arguments = [f"output.path={folder.url}/{number}"]
    if export:
        stem, ending = os.path.splitext(export)  # noqa: PTH122 (it may be a URL)
        arguments.append(f"output.export={stem}-{number}{ending}")
    if is_outdated:
        arguments += ["output.overwrite=true", "output.retry_failed=false", "output.update=false"]
    return arguments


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
