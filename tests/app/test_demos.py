import pytest

import pipeline


@pytest.mark.parametrize(
    ("overrides", "rows"),
    [(["dataset=demo_pictures"], 6), (["dataset=demo_clips"], 4), (["dataset=demo_speech", "model=whisper_tiny"], 3)],
    ids=["pictures", "clips", "speech"],
)
def test_a_media_demo_finds_its_model_and_files_from_any_folder(overrides, rows, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    metrics = pipeline.run(overrides=[*overrides, "dry_run=true"]).metrics
    assert (metrics["rows"], metrics["rows_failed"], metrics["media_items"]) == (rows, 0, rows)
