"""Runs docs/daily_loop.ipynb in a real kernel, as it stands."""

import json
import shutil
from pathlib import Path

import openpyxl
import pytest

DOCS = Path(__file__).parents[2] / "docs"
CELLS = [cell for cell in json.loads((DOCS / "daily_loop.ipynb").read_text())["cells"] if cell["cell_type"] == "code"]


def test_it_is_committed_without_outputs():
    assert not any(cell["outputs"] or cell["execution_count"] for cell in CELLS)


@pytest.mark.slow
def test_it_labels_compares_updates_and_exports(kernel, tmp_path):
    _, client = kernel
    shutil.copy(DOCS / "reviews.csv", tmp_path)
    messages = []

    def execute(code):
        reply = client.execute_interactive(code, timeout=600, output_hook=messages.append)["content"]
        assert reply["status"] == "ok", "\n".join(reply["traceback"])

    def shown(kind, form):
        return "\n".join(each["content"]["data"].get(form, "") for each in messages if each["msg_type"] == kind)

    for cell in CELLS:
        execute("".join(cell["source"]))
    assert "<progress" in shown("display_data", "text/html")
    assert "/24 rows" in shown("update_display_data", "text/plain")
    assert "22 kept, 2 new, 1 changed" in shown("display_data", "text/plain")
    assert "looks lovely on my desk.</td>" in shown("execute_result", "text/html")
    execute("assert second.metrics['accuracy'] > max(first.metrics['accuracy'], 0.5)")
    execute("assert len(report.summary) == 2 and report.verdict")

    execute("assert pipeline.run(reviews, **daily).metrics['rows_reused'] == 22")  # as when a cell is run again

    header, *rows = openpyxl.load_workbook(tmp_path / "outputs" / "moods.xlsx").active.values
    choices = {row[header.index("id")]: row[header.index("choice")] for row in rows}
    assert list(choices) == [f"{number:03}" for number in range(1, 27) if number != 20]
    assert set(choices.values()) == {"positive", "negative"}
