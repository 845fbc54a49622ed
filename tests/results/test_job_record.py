import shutil

import pytest

from pipeline.errors import BrokenRun, Refusal
from pipeline.results import lock
from pipeline.results.folder import ResultFolder
from tests.results.bare_job import BareJob


@pytest.fixture
def source(tmp_path):
    (tmp_path / "rows.csv").write_text("text\n" + "a\n" * 600)
    return tmp_path / "rows.csv"


@pytest.fixture(params=["", "memory://"], ids=["local", "remote"])
def folder(request, tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "SETTLE_SECONDS", 0)
    return ResultFolder(f"{request.param}{tmp_path}/out")


def test_lines_that_are_missing_or_stale_are_written_again(source, folder):
    def job(**more):
        return BareJob(source, path=folder.url, format="openai", **more)

    def broken():
        yield b"half"
        raise KeyboardInterrupt

    assert job(limit=256).run(lines=[b"1", b"2\n"])
    assert not job(limit=256).run(lines=[b"never"])
    assert folder.read("data.jsonl") == b"1\n2\n"
    with pytest.raises(KeyboardInterrupt):
        job().run(lines=broken())
    assert not folder.exists("data.jsonl")
    assert folder.read_json("job.json")["status"] == "running"
    assert job().run(lines=[b"3"])
    folder.remove("data.jsonl")
    assert job().run(lines=[b"4"])
    assert folder.read("data.jsonl") == b"4\n"
    BareJob(source, path=folder.url, overwrite=True).run()
    assert not folder.exists("data.jsonl")


def test_someone_elses_lines_stay(source, folder):
    folder.write("data.jsonl", b"mine")
    BareJob(source, path=folder.url).run()
    BareJob(source, path=folder.url, overwrite=True).run()
    with pytest.raises(Refusal, match=r"data\.jsonl was not written by Prefold"):
        BareJob(source, path=folder.url, format="openai", overwrite=True).run(lines=[b"1"])
    assert folder.read("data.jsonl") == b"mine"


@pytest.mark.parametrize("content", [None, b"another job's"])
def test_a_job_is_not_complete_without_each_of_its_own_parts(source, folder, content):
    job, name = BareJob(source, path=folder.url), "data.parquet/part-00000001.parquet"
    with job.claimed():
        job.write_parts()
        folder.write(name, content) if content else folder.remove(name)
        with pytest.raises(BrokenRun, match=f"{name} is missing or has been changed"):
            job.record.finish({})
    assert folder.read_json("job.json")["status"] == "running"


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_job_writes_no_more_once_its_folder_is_removed(source, tmp_path, is_replaced):
    job = BareJob(source, path=tmp_path / "out")
    with job.claimed():
        job.record.start()
        shutil.rmtree(tmp_path / "out")
        if is_replaced:
            (tmp_path / "out").mkdir()
        with pytest.raises(BrokenRun, match="removed or replaced"):
            job.write_parts()
    assert list(tmp_path.glob("out*/**")) == [tmp_path / "out"] * is_replaced


@pytest.mark.parametrize("format", ["parquet", "arrow"])
def test_altered_bytes_in_a_finished_part_are_noticed(source, tmp_path, format):
    BareJob(source, path=tmp_path / "out", format=format).run()
    part = tmp_path / "out" / f"data.{format}" / f"part-00000001.{format}"
    content = part.read_bytes()
    part.write_bytes(content.replace(b"aaaa", b"aXaa") if format == "arrow" else content.replace(b"\0a", b"\0X", 1))
    with pytest.raises(BrokenRun, match="Run its job again"):
        ResultFolder(str(tmp_path / "out")).read_table(format)
    with pytest.raises(Refusal, match="missing or changed"):
        BareJob(tmp_path / "out", path=tmp_path / "next")
    job = BareJob(source, path=tmp_path / "out", format=format)
    with job.claimed() as metrics:
        assert (metrics, job.record.resume_state.rows_resumed) == (None, 600 - 256)
