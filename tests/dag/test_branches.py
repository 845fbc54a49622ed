import random
import threading
import time

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.dag.branches import join
from pipeline.dag.executor import LocalExecutor
from pipeline.dag.stage import Operator, Stage
from tests.support.graphs import ask, node

BATCH = 4


def rows(indices, **more):
    indices = list(indices)
    columns = {"row_index": indices, "sample_index": pa.array([0] * len(indices), pa.int32())}
    return pa.record_batch(columns | {"error": pa.nulls(len(indices), pa.string())} | more)


class Source(Stage):
    made = 0

    def run(self, batches):
        for start in range(0, 2000, BATCH):
            self.made += BATCH
            yield rows(range(start, start + BATCH))


class Quick(Stage):
    def run(self, batches):
        return batches


class Slow(Stage):
    """It also holds rows back, as a sort does."""

    def run(self, batches):
        for window in zip(*[batches] * 10, strict=True):
            time.sleep(0.004)
            yield from reversed(window)


class Failing(Stage):
    def run(self, batches):
        yield next(batches)
        raise ValueError("broken")


def diamond(left, right, runs_model):
    branches = left(None, "left"), right(None, "right")
    for branch in branches:
        branch.runs_model = runs_model
    middle = [Operator(branch, ("source",)) for branch in branches]
    return [Operator(Source(None, "source")), *middle, Operator(Quick(None, "sink"), ("left", "right"))]


@pytest.mark.parametrize("runs_model", [False, True])
@pytest.mark.parametrize("sides", [(Slow, Quick), (Quick, Slow)])
def test_a_diamond_with_a_slow_branch_neither_stalls_nor_grows(sides, runs_model):
    stages, seen, lead = diamond(*sides, runs_model), [], 0
    with LocalExecutor(stages, {}).running() as batches:
        for batch in batches:
            seen += batch["row_index"].to_pylist()
            lead = max(lead, stages[0].stage.made - len(seen))
    assert sorted(seen) == list(range(2000))
    assert lead <= BATCH * (2 * 10 + 3 * (Stage.buffer + 1))  # two of the slow one's windows, and the buffers


@pytest.mark.parametrize("runs_model", [False, True])
def test_a_failure_in_one_branch_stops_the_others(runs_model):
    threads = threading.active_count()
    with (
        pytest.raises(ValueError, match="broken"),
        LocalExecutor(diamond(Slow, Failing, runs_model), {}).running() as out,
    ):
        list(out)
    assert threading.active_count() == threads


@given(st.integers(1, 40), st.integers(2, 4), st.integers(0, 1000))
def test_a_join_pairs_rows_in_any_order(count, sides, seed):
    rng = random.Random(seed)

    def branch(side):
        order = rng.sample(range(count), count)
        while order:
            taken, order = order[: (size := rng.randint(1, 9))], order[size:]
            batch = rows(taken, **{f"side{side}": [index * side for index in taken]})
            errors = pa.array([f"side {side}" if index == side else None for index in taken], pa.string())
            yield batch.set_column(2, "error", errors)

    joined = [row for batch in join(list(map(branch, range(sides))), [1] * sides) for row in batch.to_pylist()]
    assert sorted(joined, key=lambda row: row["row_index"]) == [
        {"row_index": at, "sample_index": 0, "error": f"side {at}" if at < sides else None}
        | {f"side{side}": at * side for side in range(sides)}
        for at in range(count)
    ]


LEADS = []


class Dawdle(Stage):
    """Notes how far the other branch's model has run ahead of it."""

    def run(self, batches):
        passed = 0
        for batch in batches:
            time.sleep(0.03)
            passed += len(batch)
            LEADS.append(self.job.metrics.counts["generated_tokens"] - passed)
            yield batch


def nothing(text: str) -> bool:
    return True


def test_a_model_waits_for_a_slow_branch_of_a_real_job(run_graph):
    nodes = {
        "quick": ask("{{ text }}", "load", tokens=1),
        "slow": node(Dawdle, "load"),
        "met": node(nothing, "quick", "slow"),
    }
    result = run_graph([{"text": str(at % 7)} for at in range(6000)], nodes, "prefix_match.window_size=64KiB")
    assert (result.metrics["rows"], result.metrics["rows_failed"]) == (6000, 0)
    assert max(LEADS) <= 1500
