"""What a job does with `hardware.threads`, and what it reports of them."""

from pipeline.core.topology import Placement
from pipeline.tasks.constraints import matcher

ROWS = [{"prompt": text} for text in ("one", "and two")]


def test_masks_take_the_jobs_threads(run, monkeypatch):
    counts, executor = [], matcher.LLExecutor
    monkeypatch.setattr(matcher, "LLExecutor", lambda count: counts.append(count) or executor(count))
    run(ROWS, "sampling.regex='[a-z]+'", "hardware.threads=3")
    assert counts == [3]


def test_placement_changes_no_bit_and_the_threaded_time_is_part_of_the_kernels(run, monkeypatch):
    plain, asked = run(ROWS, "sampling.logprobs=0", "hardware.threads=1"), []
    placement = Placement([[0], [0, 1], [1]], [0, 1])
    monkeypatch.setattr("pipeline.backends.cpu.backend.placement_for", lambda count: asked.append(count) or placement)
    placed = run(ROWS, "sampling.logprobs=0", "hardware.threads=3")
    assert set(asked) == {3}
    assert placed.table["logprobs"] == plain.table["logprobs"]
    metrics = placed.metrics
    assert 0 < metrics["threaded_seconds"] < sum(metrics["kernel_seconds"].values()) < metrics["run_seconds"]
