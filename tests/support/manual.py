"""Reads the manual's pages, and follows one as its reader would. CONTRIBUTING.md gives the rules for a code block."""

import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import duckdb

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", "CONTRIBUTING.md", *sorted(f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^```(\w*) ?(\S*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
SETS_UP = re.compile(r"(make|pip|git|source) ")


@dataclass(frozen=True)
class Block:
    """A code block. With a `file`, it quotes that file of the repository."""

    language: str
    file: str
    code: str

    @property
    def is_runnable(self):
        needs_more = self.code.startswith(("# Needs ", "-- Needs "))
        return self.language in ("sh", "python", "sql") and not (self.file or needs_more or SETS_UP.match(self.code))

    def commands(self):
        """Those of a shell block. One may go on over several lines, after a backslash or within single quotes."""
        command = ""
        for line in self.code.replace("\\\n", " ").splitlines(keepends=True):
            if command or not line.startswith("#"):
                command += line
            if command and command.count("'") % 2 == 0:
                yield command
                command = ""


def blocks(page):
    return [Block(*found) for found in FENCE.findall((ROOT / page).read_text())]


def prose(page):
    return FENCE.sub("", (ROOT / page).read_text())


def make_checkout(folder):
    """Give a folder what the examples use of a fresh clone."""
    for name in ("conf", "docs"):
        (folder / name).symlink_to(ROOT / name)
    (folder / "outputs").mkdir()


def shell(script):
    """Run a script with this Python as `python`, and return what it printed."""
    paths = {"PATH": Path(sys.executable).parent, "PYTHONPATH": ROOT}
    environment = {name: f"{first}{os.pathsep}{os.environ.get(name, '')}" for name, first in paths.items()}
    command = ["bash", "-e", "-o", "pipefail", "-c", script]
    done = subprocess.run(
        command, env=os.environ | environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    print(script, done.stdout, sep="")
    assert done.returncode == 0, f"This ended with code {done.returncode}:\n{script}{done.stdout}"
    return done.stdout


def follow(page):
    """Run a page's blocks in order, in the working directory. Returns what its commands printed."""
    printed, names = "", {"__name__": "__main__"}
    for block in (block for block in blocks(page) if block.is_runnable):
        if block.language == "sh":
            printed += shell(block.code)
        elif block.language == "python":
            exec(block.code, names)
        else:
            rows = duckdb.sql(block.code).fetchall()
            print(block.code, *rows, sep="\n")
            assert rows, block.code
    return printed
