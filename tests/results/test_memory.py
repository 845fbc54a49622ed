"""What a job holds at once is set by its windows, and not by its rows."""

import time

import pyarrow as pa
import pyarrow.compute as pc
import pytest

from pipeline.dag.stage import Stage
from pipeline.results.folder import ResultFolder


class SlowFirstRow(Stage):
    """Holds row 0 back until every other row has passed."""

    def run(self, batches):
        held = []
        for batch in batches:
            is_first = pc.equal(batch["row_index"], 0)
            held += [batch.filter(is_first)] if pc.any(is_first).as_py() else []
            yield batch.filter(pc.invert(is_first))
        yield from held


@pytest.mark.slow
def test_memory_levels_off_with_a_slow_first_row_and_a_slow_writer(run, write_rows, monkeypatch):
    held, write_part = [], ResultFolder.write_part

    def slowly(*arguments):
        time.sleep(0.01)
        held.append(pa.total_allocated_bytes())
        write_part(*arguments)

    monkeypatch.setattr(ResultFolder, "write_part", slowly)
    node = f"+dag.slow={{_target_:{__name__}.SlowFirstRow,inputs:[decode]}}", "dag.write.inputs=[slow]"
    rows = write_rows({"text": "a", "ballast": f"{at:01000}"} for at in range(30_000))
    settings = "sampling.max_tokens=1", "prefix_match.window_size=256KiB", "scheduler.max_running=16"
    before = pa.total_allocated_bytes()
    assert run(rows, *node, *settings).metrics["rows"] == 30_000
    assert max(held) - before < 1.5 * (max(held[: len(held) // 4]) - before)
    assert max(held) - before < rows.stat().st_size * 0.7
