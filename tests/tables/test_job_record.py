import pytest

from pipeline.errors import Refusal
from pipeline.tables.result_folder import ResultFolder
from tests.tables.jobs import BareJob


@pytest.fixture
def source(tmp_path):
    (tmp_path / "rows.csv").write_text("text\n" + "a\n" * 600)
    return tmp_path / "rows.csv"


@pytest.fixture(params=["", "memory://"], ids=["local", "remote"])
def folder(request, tmp_path):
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
