"""Ends child processes when their parent dies, even of SIGKILL.

The children read a pipe that nobody writes to. Only the parent holds its writing end, so the read returns when it dies.
"""

import os
import signal
import subprocess
import threading
import time
from typing import Any

PIPE_VARIABLE = "PREFOLD_PARENT_PIPE"
GRACE_SECONDS = 5


class ParentPipe:
    def __init__(self) -> None:
        self._reading, self._writing = os.pipe()

    def start(self, command: list[str], **settings: Any) -> "subprocess.Popen[bytes]":
        """Start a child that inherits the pipe. The command must call `end_with_parent`."""
        environment = os.environ | {PIPE_VARIABLE: str(self._reading)}
        return subprocess.Popen(command, pass_fds=[self._reading], env=environment, **settings)

    def close(self) -> None:
        os.close(self._reading)
        os.close(self._writing)


def end_with_parent() -> None:
    def watch(descriptor: int) -> None:
        os.read(descriptor, 1)
        os.kill(os.getpid(), signal.SIGTERM)  # so that the job saves its finished rows
        time.sleep(GRACE_SECONDS)
        os.kill(os.getpid(), signal.SIGKILL)

    if descriptor := os.environ.pop(PIPE_VARIABLE, None):
        threading.Thread(target=watch, args=[int(descriptor)], name="parent-watch", daemon=True).start()
