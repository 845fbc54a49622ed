"""Locks a result folder, so that two running jobs cannot share it and a dead job does not block it."""

import fcntl
import json
import os
import socket
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from pipeline.errors import BrokenRun, Refusal, first_line
from pipeline.results.folder import ResultFolder

LEASE_FILE = ".prefold-lease.json"
RENEW_SECONDS = 3.0
STALE_SECONDS = 30.0
SETTLE_SECONDS = 1.0


def lock_folder(folder: ResultFolder) -> "SystemLock | Lease":
    if folder.local_path:
        try:
            return SystemLock(folder.local_path)
        except BlockingIOError:
            raise _already_locked(folder) from None
        except OSError as error:
            if not folder.local_path.is_dir():
                raise Refusal(f"Cannot write {folder.url}: {first_line(error)}\nChoose another output.path.") from None
    return Lease(folder)  # also for a network disk that cannot lock a folder


def _already_locked(folder: ResultFolder) -> Refusal:
    return Refusal(f"Another job is writing to {folder.url}. Wait for it, or choose another output.path.")


class SystemLock:
    """An `flock` on a local folder. The operating system releases it when the process dies."""

    def __init__(self, path: Path) -> None:
        self._path, self._is_new = path, not path.exists()
        path.mkdir(parents=True, exist_ok=True)
        self._descriptor = os.open(path, os.O_RDONLY)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            os.close(self._descriptor)
            raise

    def check(self) -> None:
        """Raise if the folder was replaced: the new one is not locked, and lacks our rows. Call before each write."""
        if not self._is_in_place():
            raise BrokenRun(f"{self._path} was removed or replaced while the job was writing to it. Run the job again.")

    def release(self) -> None:
        if self._is_new and self._is_in_place():
            with suppress(OSError):  # succeeds only if it is empty, as after a refusal
                self._path.rmdir()
        os.close(self._descriptor)

    def _is_in_place(self) -> bool:
        with suppress(OSError):
            return os.path.samestat(os.fstat(self._descriptor), self._path.stat())
        return False


class Lease:
    """A lock file that its holder keeps rewriting. An unchanging one is a dead job's, so clocks need not agree."""

    def __init__(self, folder: ResultFolder) -> None:
        self._folder = folder
        self._holder = {"token": uuid.uuid4().hex, "host": _host(), "process": os.getpid()}
        self._renewing = threading.Lock()
        self._lost = False
        self._wait_for_holder()
        self._write()
        time.sleep(SETTLE_SECONDS)  # of two jobs that write at once, the later one wins
        if self._read().get("token") != self._holder["token"]:
            raise _already_locked(folder)
        self._released = threading.Event()
        self._thread = threading.Thread(target=self._keep_renewing, name="lease", daemon=True)
        self._thread.start()

    def check(self) -> None:
        """Raise if another job took the lease while this one slept or was cut off. Call before each write."""
        if _is_long_ago(self._renewed_at):
            self._renew()
        if self._lost:
            raise BrokenRun(f"Another job has taken over {self._folder.url}, or the folder was removed.")

    def release(self) -> None:
        self._released.set()
        self._thread.join()
        with suppress(BrokenRun):
            if self._read().get("token") == self._holder["token"]:
                self._folder.remove(LEASE_FILE)

    def _wait_for_holder(self) -> None:
        """Return once the lease is free or stale. Refuse if its holder renews it meanwhile."""
        seen, deadline = self._read(), time.monotonic() + STALE_SECONDS
        if not seen or (seen.get("host") == _host() and not psutil.pid_exists(seen["process"])):
            return
        while time.monotonic() < deadline:
            time.sleep(RENEW_SECONDS / 3)
            if not (now := self._read()):
                return
            if now != seen:
                raise _already_locked(self._folder)

    def _keep_renewing(self) -> None:
        while not self._released.wait(RENEW_SECONDS) and not self._lost:
            with suppress(BrokenRun):  # the job's own writes report an unreachable store
                self._renew()

    def _renew(self) -> None:
        """Rewrite the lease if it is still ours. A missing one is lost: the job that took it may have finished."""
        with self._renewing:
            while not self._lost:
                asked_at = time.time()
                self._lost = self._read().get("token") != self._holder["token"]
                if not self._lost and not _is_long_ago(asked_at):  # else the answer may be from before a sleep
                    self._write()
                    return

    def _read(self) -> dict[str, Any]:
        with suppress(ValueError, TypeError):
            return dict(json.loads(self._folder.read(LEASE_FILE) or "{}"))
        return {}

    def _write(self) -> None:
        now = time.time()
        self._folder.write(LEASE_FILE, json.dumps(self._holder | {"time": now}).encode())
        self._renewed_at = now


def _is_long_ago(moment: float) -> bool:
    """Whether the lease may be going stale. It uses the wall clock, as a monotonic one may stop during sleep."""
    return abs(time.time() - moment) > STALE_SECONDS / 2


def _host() -> str:
    """Names the scope in which a process id is valid: one boot of one machine, and one container on it."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + str(Path("/proc/self/ns/pid").readlink())
    except OSError:
        return f"{socket.gethostname()} {uuid.getnode()}"
