"""The Makefile's own logic, on a copy of it, with nothing installed."""

import platform
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support.tools import run, tool

ROOT = Path(__file__).parents[1]


@pytest.fixture
def checkout(tmp_path):
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "native").mkdir()
    return tmp_path


def refusal_of_this_python(checkout, target):
    """What make says once the project asks for a Python that is yet to come."""
    project = checkout / "pyproject.toml"
    project.write_text(re.sub(r'requires-python = ".*"', 'requires-python = ">=3.100"', project.read_text()))
    command = [tool("make"), target, f"PYTHON={sys.executable}"]
    done = subprocess.run(command, cwd=checkout, capture_output=True, text=True)
    assert done.returncode != 0
    return done.stderr


@pytest.mark.parametrize("target", ["demo", "test-lowest", "test-newest"])
def test_an_old_python_is_refused_before_an_environment_is_made(checkout, target):
    said = refusal_of_this_python(checkout, target)
    assert f"needs Python 3.100 or later, and {sys.executable} is {platform.python_version()}." in said
    assert "make PYTHON=python3.100" in said
    assert not (checkout / ".venv").exists()
    assert list(checkout.rglob("pyvenv.cfg")) == []


def test_an_environment_that_has_an_old_python_is_refused(checkout):
    (programs := checkout / ".venv" / "bin").mkdir(parents=True)
    (programs / "python").symlink_to(sys.executable)
    (programs / "pip").touch()
    assert "Delete .venv" in refusal_of_this_python(checkout, "setup")


def test_the_lowest_versions_are_the_bounds_of_all_that_users_install(checkout):
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())
    extras = declared["project"]["optional-dependencies"]
    lines = [*declared["build-system"]["requires"], *declared["project"]["dependencies"]]
    lines += [line for extra in extras.keys() - {"dev"} for line in extras[extra]]
    run(tool("make"), "build/lowest.txt", cwd=checkout)
    pins = (checkout / "build" / "lowest.txt").read_text().splitlines()
    for wanted in map(Requirement, lines):
        bounds = [bound.version for bound in wanted.specifier if bound.operator == ">="]
        assert bounds, f"{wanted.name} has no lower bound"
        assert f"{wanted.name}=={bounds[0]}" in pins
