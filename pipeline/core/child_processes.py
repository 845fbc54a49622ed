"""Ends child processes when their parent dies, even of SIGKILL."""

import os
import signal
import subprocess
import threading
import time
from typing import Any

VARIABLE = "PREFOLD_LIFELINE"
GRACE_SECONDS = 5


class Lifeline:
    """A pipe that nobody writes to. Only the parent holds its writing end, so the children's read ends when it dies."""

    def __init__(self) -> None:
        self._reading, self._writing = os.pipe()

    def start(self, command: list[str], **settings: Any) -> "subprocess.Popen[bytes]":
        """The command must call `end_with_parent`."""
        environment = os.environ | {VARIABLE: str(self._reading)}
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

    if descriptor := os.environ.pop(VARIABLE, None):
        threading.Thread(target=watch, args=[int(descriptor)], name="lifeline", daemon=True).start()
