"""An option that changes nothing in a job, and is not refused, gets a note."""

import pytest

from tests.support.encoders import save_encoder

ROWS = [{"text": "a", "heat": 1}]


@pytest.mark.parametrize(
    ("more", "is_idle"),
    [([], True), (["sampling.temperature=1"], False), (["sampling.temperature_column=heat"], False)],
)
def test_cut_offs_and_a_seed_need_a_temperature(run, caplog, more, is_idle):
    run(ROWS, "sampling.top_p=0.5", "sampling.seed=3", "dry_run=true", *more)
    for key in ("top_p", "seed"):
        assert (f"sampling.{key} has no effect, since every answer is greedy" in caplog.text) == is_idle
    assert "top_k" not in caplog.text


def test_only_a_decoder_has_pages(run, tmp_path, caplog):
    job = ["dag=embed", "cache.page_size=32", "scheduler.share_attention=false", "dry_run=true"]
    run(ROWS, *job)
    assert "no effect" not in caplog.text
    run(ROWS, *job, f"model={save_encoder(tmp_path / 'bert', 'bert')}")
    assert "cache.page_size has no effect" in caplog.text and "share_attention has no effect" in caplog.text
