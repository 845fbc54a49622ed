import pytest

from pipeline.errors import BrokenRun
from tests.support.jobs import break_after


@pytest.fixture
def stop_after(again, monkeypatch):
    """Runs the module's `again`, and breaks it off after some rows."""

    def stopped(count, rows, *overrides):
        break_after(monkeypatch, count)
        with pytest.raises(BrokenRun, match="broken off"):
            again(rows, *overrides)

    return stopped
