"""What can be checked of the GitHub workflow without running it."""

import re
from pathlib import Path

import pytest

from tests.support.tools import run, tool

ROOT = Path(__file__).parents[1]
WORKFLOW = ROOT / ".github" / "workflows" / "ci.yml"


@pytest.mark.slow
def test_actionlint_accepts_it():
    assert run(tool("actionlint"), WORKFLOW) == []


def test_the_tests_that_it_names_exist():
    folders = re.findall(r"tests/\w+", WORKFLOW.read_text())
    assert folders
    assert [folder for folder in folders if not (ROOT / folder).is_dir()] == []
