import pytest

from pipeline.core.options import DatasetOptions
from pipeline.errors import Refusal
from pipeline.inputs.dataset import Dataset
from tests.results.bare_job import BareJob


def opened(path, **options):
    return Dataset(DatasetOptions(path=str(path), **options))


def errors(dataset):
    return [error for chunk in dataset.chunks() for error in chunk.errors]


def folders(dataset):
    return [dataset.folder_of(chunk) for chunk in dataset.chunks() for _ in chunk.errors]


@pytest.fixture
def source(tmp_path):
    (tmp_path / "tickets.csv").write_text("text\na\nb\nc\n")
    return tmp_path / "tickets.csv"


@pytest.mark.parametrize("store", ["", "memory://"])
@pytest.mark.parametrize("format", ["parquet", "arrow"])
def test_a_chain_of_jobs(source, tmp_path, store, format, monkeypatch):
    monkeypatch.setattr("pipeline.results.lock.SETTLE_SECONDS", 0)
    first, second = f"{store}{tmp_path}/first", f"{store}{tmp_path}/second"
    assert opened(source).prefix is None
    BareJob(source, path=first, format=format, prefix="my_").run(failing=[1])
    result = opened(first + "/")
    assert (result.rows, result.prefix, result.name) == (3, "step2_", "tickets-step2")
    assert errors(result) == [None, "failed in step 1: decode: no luck", None]
    assert errors(opened(first, limit=1)) == [None]

    BareJob(first, path=second, keep=("text",)).run(failing=[0])
    result = opened(second)
    assert (result.prefix, result.name) == ("step3_", "tickets-step3")
    assert errors(result)[1:] == ["failed in step 2: failed in step 1: decode: no luck", None]
    assert folders(result) == [str(tmp_path)] * 3


def test_media_paths_start_at_each_rows_own_table_however_long_the_chain(tmp_path):
    for name in "ab":
        (tmp_path / "in" / name).mkdir(parents=True)
        (tmp_path / "in" / name / "rows.csv").write_text("image\n1.png\n2.png\n")
    a, b = str(tmp_path / "in" / "a"), str(tmp_path / "in" / "b")
    BareJob(tmp_path / "in", path=tmp_path / "first", samples=2).run()
    assert folders(opened(tmp_path / "first")) == [a] * 4 + [b] * 4
    BareJob(tmp_path / "first", path=tmp_path / "second", limit=6).run()
    assert folders(opened(tmp_path / "second")) == [a] * 4 + [b] * 2


def test_a_result_that_is_not_whole_is_refused(source, tmp_path):
    job = BareJob(source, path=tmp_path / "out")
    with job.claimed():
        job.write_parts()
    with pytest.raises(Refusal, match=r"not finished.*Run its command again"):
        opened(tmp_path / "out")
    BareJob(source, path=tmp_path / "out").run()
    next((tmp_path / "out").glob("data.parquet/*")).unlink()
    with pytest.raises(Refusal, match="missing or changed"):
        opened(tmp_path / "out")


def test_a_result_is_not_written_over_itself(source, tmp_path):
    BareJob(source, path=tmp_path / "out").run()
    with pytest.raises(Refusal, match="would replace the dataset"):
        BareJob(tmp_path / "out", path=tmp_path / "out", overwrite=True).run()
