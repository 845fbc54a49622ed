"""A pytest plugin that skips a test, with the reason, if it needs a package or a model that this machine lacks.

An owner of a GPU need not have the dev extras, the other backend's library or a network. In CI nothing is skipped.
"""

import os
from contextlib import contextmanager
from importlib.util import find_spec

import pytest
from huggingface_hub.errors import LocalEntryNotFoundError, OfflineModeIsEnabled

OURS = ("benchmarks", "pipeline", "prefold_native", "stages", "tests")


def what_is_absent(error):
    """The package or model whose absence led to this error, if any did."""
    while error:
        if isinstance(error, LocalEntryNotFoundError | OfflineModeIsEnabled):
            return "a model from the hub, which is out of reach"
        package = isinstance(error, ModuleNotFoundError) and (error.name or "").partition(".")[0]
        if package and package not in OURS and not find_spec(package):
            return f"the package {package}"
        error = error.__cause__ or error.__context__
    return None


@contextmanager
def skipping_for_what_is_absent(node):
    try:
        yield
    except Exception as error:
        if not os.environ.get("CI") and (absent := what_is_absent(error)):
            pytest.skip(f"{node.nodeid.partition('::')[0]} needs {absent}")
        raise


class Module(pytest.Module):
    def collect(self):
        with skipping_for_what_is_absent(self):
            return super().collect()


def pytest_pycollect_makemodule(module_path, parent):
    return Module.from_parent(parent, path=module_path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item):
    with skipping_for_what_is_absent(item):
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    with skipping_for_what_is_absent(item):
        return (yield)
