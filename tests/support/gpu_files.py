"""A pytest plugin by which `-m cuda` and `-m metal` import only the files that may have such tests.

The others would take most of the time to collect, and bury the skips that matter under their own.
"""

import re
from functools import cache

import pytest

GPUS = ("cuda", "metal")
_SIGN = re.compile(r"[(,]\s*hardware[,)]|\bmark\.(cuda|metal)\b|\bsupport\.hardware\b")


@cache
def may_have_gpu_tests(path):
    files = path.rglob("test_*.py") if path.is_dir() else [path] * path.match("test_*.py")
    return any(_SIGN.search(file.read_text(encoding="utf-8")) for file in files)


def pytest_ignore_collect(collection_path, config):
    is_for_a_gpu = re.fullmatch(rf"({'|'.join(GPUS)})( and (not )?\w+)*", config.option.markexpr)
    return True if is_for_a_gpu and not may_have_gpu_tests(collection_path) else None


def pytest_itemcollected(item):
    """Every other run checks that no GPU's test would be missed."""
    if any(map(item.get_closest_marker, GPUS)) and not may_have_gpu_tests(item.path):
        raise pytest.UsageError(f"A GPU's run would miss {item.nodeid}. Add its form to {__name__}.")
