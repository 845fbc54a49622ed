"""Rows that wait for the model are bounded by their bytes, and not only by their number."""

from stages.model_stage import ModelStage


def test_few_large_rows_wait_for_the_model_at_once(run, write_rows, monkeypatch):
    held, advance = [], ModelStage._advance

    def counting(stage):
        held.append(sum(row.nbytes for row, _, _ in stage._waiting.values()))
        return advance(stage)

    monkeypatch.setattr(ModelStage, "_advance", counting)
    rows = write_rows({"text": str(at), "page": "x" * 200_000} for at in range(100))
    result = run(rows, "prompt.template={{ text }}", "prefix_match.window_size=2MiB", "output.keep=[text]")
    assert result.table["text"].to_pylist() == list(map(str, range(100)))
    assert 4 * 2**20 < max(held) < 16 * 2**20  # of 40 MB
