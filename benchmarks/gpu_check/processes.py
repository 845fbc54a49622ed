"""Runs commands side by side, and ends them at a deadline."""

import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from benchmarks.workloads import ROOT

PASSED, FAILED, TIMED_OUT = "passed", "failed", "timed out"
TICK_SECONDS = 2
TAIL_LINES = 40


class Ending(NamedTuple):
    status: str
    output: str = ""  # the last lines of the commands that did not pass


def run_until(
    commands: Sequence[Sequence[str]],
    environment: Mapping[str, str],
    deadline: float,
    log: Path,
    tick: Callable[[], None],
) -> Ending:
    """`deadline` is in `time.time`'s seconds. `tick` is called now and then while the commands run."""
    logs = [log.with_suffix(f".{number}.log") for number in range(len(commands))]
    with ExitStack() as stack:
        processes = []
        for command, path in zip(commands, logs, strict=True):
            with path.open("w") as output:
                process = subprocess.Popen(
                    command,
                    cwd=ROOT,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
            stack.callback(_end, process)
            processes.append(process)
        for process in processes:
            while process.poll() is None and (left := deadline - time.time()) > 0:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(min(left, TICK_SECONDS))
                tick()
        codes = [process.poll() for process in processes]
    tails = [_tail(path, code) for path, code in zip(logs, codes, strict=True) if code != 0]
    return Ending(FAILED if any(codes) else TIMED_OUT if tails else PASSED, "\n".join(tails))


def _end(process: subprocess.Popen[bytes]) -> None:
    """With its children, such as vLLM's engine, which would keep the GPU's memory from the next part."""
    with suppress(ProcessLookupError, PermissionError):  # macOS gives the second for a group that has just ended
        os.killpg(process.pid, signal.SIGKILL)
    with suppress(subprocess.TimeoutExpired):  # a process can be stuck in a driver
        process.wait(TICK_SECONDS)


def _tail(log: Path, code: int | None) -> str:
    lines = log.read_text(errors="replace").splitlines()[-TAIL_LINES:]
    return "\n".join([*lines, *([f"Ended by a signal: {signal.strsignal(-code)}"] if code and code < 0 else [])])
