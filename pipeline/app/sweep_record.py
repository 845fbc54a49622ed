"""A sweep's state in its folder: the lock, and a `sweep.json` that stays true whenever the sweep is killed."""

from pipeline.config.sweep import SweepJob
from pipeline.core.options import Options
from pipeline.errors import BrokenRun, Refusal
from pipeline.results.folder import ResultFolder
from pipeline.results.lock import Lease, SystemLock, lock_folder

FINISHED = (0, 3)  # exit codes


class SweepRecord:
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
            return [number for number in sorted(self._outdated) if self._is_complete(number)]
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

    def _is_complete(self, number: int) -> bool:
        return (self._folder.read_json(f"{number}/job.json") or {}).get("status") == "complete"

    def _save(self) -> None:
        entries = [
            {"folder": str(number), "settings": self._jobs[number].swept, "exit_code": code}
            for number, code in sorted(self.exit_codes.items())
        ]
        content = {"arguments": self._arguments, "jobs": entries, "outdated": sorted(self._outdated)}
        self._folder.write_json("sweep.json", content)


def _writes(job: SweepJob) -> bool:
    return isinstance(job.options, Options) and not job.options.dry_run
