"""Ends child processes when their parent dies, even of SIGKILL.

The children read a pipe that nobody writes to. Only the parent holds its writing end, so the read returns when it dies.
"""

import os
import signal
import subprocess
import threading
import time
from functools import cache
from typing import Any

PIPE_VARIABLE = "PREFOLD_PARENT_PIPE"
GRACE_SECONDS = 5
_pipe = cache(os.pipe)  # one for all the children, open for as long as this process lives


def start_child(command: list[str], **settings: Any) -> "subprocess.Popen[bytes]":
    """Start a child that inherits the pipe. The command must call `end_with_parent`."""
    reading, _ = _pipe()
    return subprocess.Popen(command, pass_fds=[reading], env=os.environ | {PIPE_VARIABLE: str(reading)}, **settings)


def end_with_parent() -> None:
    def watch(descriptor: int) -> None:
        os.read(descriptor, 1)
        os.kill(os.getpid(), signal.SIGTERM)  # so that the job saves its finished rows
        time.sleep(GRACE_SECONDS)
        os.kill(os.getpid(), signal.SIGKILL)

    if descriptor := os.environ.pop(PIPE_VARIABLE, None):
        threading.Thread(target=watch, args=[int(descriptor)], name="parent-watch", daemon=True).start()
