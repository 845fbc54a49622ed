"""The programs that tests call."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


def require(present: bool, what: str) -> None:
    """Skips without `what`, except in CI, where a skip would go unnoticed."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is missing")


def tool(name: str) -> str:
    path = shutil.which(name, path=Path(sys.executable).parent) or shutil.which(name)
    require(path is not None, name)
    return str(path)


def run(*command: str | Path, cwd: Path | None = None) -> list[str]:
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=900, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.splitlines()
