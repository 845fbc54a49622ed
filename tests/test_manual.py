"""Holds the manual to the product: its links, its options, the files that it quotes and its commands."""

import re
import shlex
from functools import cache
from pathlib import Path

import openpyxl
import pytest

import pipeline
from pipeline.config.compose import CONF, load_options
from pipeline.config.sweep import expand_sweep, read_launcher
from pipeline.config.validate import option_keys
from pipeline.core.options import Options
from tests.support.manual import PAGES, ROOT, blocks, follow, make_checkout, prose

TUTORIAL = "docs/tutorial.md"
LINK = re.compile(r"\]\(([^)\s]+)\)")
CODE = re.compile(r"`([^`\n]+)`")
FILE_ENDINGS = ("csv", "hashes", "json", "jsonl", "log", "md", "parquet", "py", "safetensors", "yaml")


@cache
def anchors(page):
    """Those that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


def links(page):
    """Each link within the repository, as a path and an anchor."""
    targets = (target.partition("#") for target in LINK.findall(CODE.sub("", prose(page))) if "://" not in target)
    return [((ROOT / page).parent / (path or Path(page).name), anchor) for path, _, anchor in targets]


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    make_checkout(tmp_path)
    monkeypatch.chdir(tmp_path)
    yield
    pipeline.unload_model()


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_to_a_file_and_a_heading(page):
    broken = [
        f"{path.name}#{anchor}"
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert broken == []


def test_the_readme_lists_every_page():
    listed = {path.resolve() for path, _ in links("README.md")}
    assert [page for page in PAGES[1:] if (ROOT / page).resolve() not in listed] == []


def test_the_reference_lists_every_option_once():
    listed = re.findall(r"^\| `([a-z_]+\.[a-z_]+|dry_run|estimate)` \|", prose("docs/options.md"), re.MULTILINE)
    assert sorted(listed) == sorted(option_keys())


def test_the_reference_gives_the_default_of_each_number_and_switch():
    """Only a default that is a bare number, `true` or `false` is compared."""
    options = load_options(["hardware=cpu", "dataset=rows.csv"])
    rows = re.findall(r"^\| `(\w+)\.(\w+)` \| `?([\d.,]+|true|false)`? \|", prose("docs/options.md"), re.MULTILINE)
    listed = {
        (group, key): float({"true": 1, "false": 0}.get(text, text.replace(",", ""))) for group, key, text in rows
    }
    actual = {(group, key): getattr(getattr(options, group), key) for group, key in listed}
    settled = {name: value for name, value in actual.items() if value is not None}  # the others depend on the job
    assert len(settled) > 30
    assert {name: listed[name] for name in settled} == settled


def test_the_reference_lists_every_preset():
    named = set(CODE.findall(prose("docs/options.md")))
    groups = ("dag", "dataset", "executor", "hardware", "model", "speculation")
    assert {file.stem for group in groups for file in (CONF / group).glob("*.yaml")} <= named


@pytest.mark.parametrize("page", PAGES)
def test_every_option_that_a_page_names_exists(page):
    keys = set(option_keys())
    groups = "|".join({key.partition(".")[0] for key in keys})
    named = re.findall(rf"`'?\+?((?:{groups})\.([a-z_]+))[=`]", prose(page))
    assert {key for key, name in named if name not in FILE_ENDINGS} <= keys


@pytest.mark.parametrize("page", PAGES)
def test_a_quoted_file_is_quoted_as_it_is(page):
    assert [
        block.file for block in blocks(page) if block.file and block.code not in (ROOT / block.file).read_text()
    ] == []


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES)
def test_the_options_of_every_job_are_valid(page, checkout):
    """This covers the commands that cannot run here too."""
    for command in (command for block in blocks(page) if block.language == "sh" for command in block.commands()):
        if command.startswith("python -m pipeline "):
            arguments, folder = shlex.split(command.partition(" || ")[0], comments=True)[3:], None
            if "--config-dir" in arguments:
                at = arguments.index("--config-dir")
                folder, arguments = arguments[at + 1], arguments[:at] + arguments[at + 2 :]
            if "-m" in arguments:
                arguments, _ = read_launcher([argument for argument in arguments if argument != "-m"])
                assert {type(job.options) for job in expand_sweep(arguments, folder)} == {Options}
            elif "--help" not in arguments:
                load_options(arguments, folder)


@pytest.mark.slow
def test_the_tutorial_labels_compares_exports_and_updates(checkout):
    printed = follow(TUTORIAL)
    assert "Job 'labels' leads" in printed and "24 kept, 2 new, 0 changed" in printed
    header, *rows = openpyxl.load_workbook("outputs/tutorial/labels.xlsx").active.values
    labels = {row[0]: row[header.index("choice")] for row in rows}
    assert (len(labels), labels["002"], labels["005"], labels["026"]) == (26, "negative", "positive", "negative")


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "page", [page for page in PAGES if page != TUTORIAL and any(block.is_runnable for block in blocks(page))]
)
def test_a_page_runs_as_printed(page, checkout):
    follow(page)
