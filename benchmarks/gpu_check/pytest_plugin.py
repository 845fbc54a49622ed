"""Has pytest run one share of its tests, and write each outcome to a check's journal."""

import os
from pathlib import Path

import pytest

from benchmarks.gpu_check.journal import Journal

FIRST = "tests/conformance/"  # in case the time runs out


class Recorder:
    def __init__(self, journal: Journal, share: int, shares: int) -> None:
        self._journal, self._share = journal, slice(share, None, shares)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = sorted(items, key=lambda item: not item.nodeid.startswith(FIRST))[self._share]
        self._journal.add("collected", tests=len(items))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._add("file", report)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._journal.add("test", name=nodeid, outcome="unfinished", detail="")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._add("test", report)

    def _add(self, kind: str, report: pytest.CollectReport | pytest.TestReport) -> None:
        skip = report.longrepr if isinstance(report.longrepr, tuple) else None
        detail = skip[2].removeprefix("Skipped: ") if skip else report.longreprtext
        self._journal.add(kind, name=report.nodeid, outcome=report.outcome, detail=detail)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--journal", type=Path, help="the folder of the check")
    parser.addoption("--share", help="as in 0/4, for the first of four")


def pytest_configure(config: pytest.Config) -> None:
    share, shares = map(int, config.option.share.split("/"))
    if hasattr(os, "sched_setaffinity"):  # the threads of the CPU backend would spin against the other shares'
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, cores[share::shares] or cores)
    config.pluginmanager.register(Recorder(Journal(config.option.journal), share, shares))
