import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.cluster.resource_plan import plan_resources
from pipeline.cluster.shards import cut, in_pieces
from pipeline.config.validate import validate
from pipeline.errors import Refusal


@given(st.lists(st.tuples(st.integers(0, 500), st.integers(1, 500)), min_size=1, max_size=60), st.integers(1, 70))
def test_shards_hold_every_row_once(rows, count):
    shared, work = np.array(rows).T
    parts = [range(len(rows))[part] for part in cut(shared, work, count)]
    assert [row for part in parts for row in part] == list(range(len(rows)))
    assert all(parts)
    assert len(parts) == min(count, len(rows))


def test_a_documents_questions_stay_together_and_tokens_balance():
    lengths = np.random.default_rng(0).integers(100, 900, 40)
    shared = np.array([[0, *[length] * 4] for length in lengths]).ravel()
    work = np.array([[length + 20, *[20] * 4] for length in lengths]).ravel()
    parts = cut(shared, work, 4)
    assert all(part.start % 5 == 0 for part in parts)
    assert max(work[part].sum() for part in parts) < 1.1 * work.sum() / 4


def test_one_prefix_under_every_row_still_spreads():
    shared, work = np.array([0, *[5000] * 999]), np.array([5020, *[20] * 999])
    assert all(abs(work[part].sum() - work.sum() / 4) < 30 for part in cut(shared, work, 4))


@given(st.permutations(range(40)), st.integers(1, 3), st.randoms(use_true_random=False))
def test_a_retry_sends_the_same_rows_in_the_same_pieces(rows, samples, rng):
    def pieces():
        finished = rng.sample(rows * samples, len(rows) * samples)
        size = rng.randint(1, 9)
        batches = (pa.record_batch({"row_index": finished[at : at + size]}) for at in range(0, len(finished), size))
        return [
            sorted(each["row_index"].to_pylist())
            for each in in_pieces(pa.record_batch({"row_index": rows}), samples, batches)
        ]

    assert pieces() == pieces() == [sorted(rows[at : at + 3] * samples) for at in range(0, 40, 3)]


def resources(nodes, hardware=(), **executor):
    found = plan_resources(validate({"hardware": {"backend": "cpu", **dict(hardware)}, "executor": executor}), nodes)
    return found.workers, found.cores, found.gpus, round(found.options.hardware.memory_share, 2)


def test_workers_divide_their_machines(monkeypatch):
    nodes = [{"CPU": 16}, {"CPU": 16}, {"memory": 1}]
    assert resources(nodes) == (2, 16, 0, 0.4)
    assert resources([{"CPU": 4}, {"CPU": 64}, {"CPU": 64}]) == (2, 64, 0, 0.4)
    assert resources(nodes, workers=7) == (7, 4, 0, 0.1)
    assert resources(nodes, {"threads": 8}, prefill_workers=1) == (3, 8, 0, 0.2)
    with pytest.raises(Refusal, match="needs 5 workers of 8 cores each, and the cluster has room for 4"):
        resources(nodes, {"threads": 8}, workers=5)
    monkeypatch.setattr("pipeline.cluster.resource_plan.check_hardware", lambda _: "cuda")
    assert resources([{"CPU": 64, "GPU": 8}, {"CPU": 64, "GPU": 3}], {"tensor_parallel": 2}) == (5, 1, 2, 0.4)
    assert resources([{"CPU": 64, "GPU": 8}, {"CPU": 64, "GPU": 3}], {"expert_parallel": 4}) == (2, 1, 4, 0.4)
