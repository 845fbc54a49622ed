import os
import sys
import zipfile

import fsspec
import pyarrow as pa
import pytest

from pipeline.core.options import DatasetOptions, MediaOptions
from pipeline.errors import Refusal
from pipeline.inputs.data_file import DataFile
from pipeline.inputs.dataset import Dataset
from pipeline.media.source import read, sources_in
from tests.results.bare_job import BareJob
from tests.support.media import paged, picture


def filled(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text('[{"a": 1}]' if name.endswith(".json") else f"a\n{name}\n")
    return folder


def opened(path, **options):
    return Dataset(DatasetOptions(str(path), **options))


def rows(dataset):
    found = [tuple(row.values()) for chunk in dataset.chunks() for row in chunk.rows.to_pylist()]
    assert len(found) == dataset.rows
    return found


def test_a_folder_is_a_row_for_each_media_file(tmp_path):
    media = ["_DSC1.JPG", "a/deep/c.mp4", "a/x=1/b.wav", "z.png"]
    others = ["notes.txt", ".hidden.png", ".cache/a.png", "out/chart.png"]
    BareJob(filled(tmp_path / "first", "a.png"), path=tmp_path / "photos" / "out").run()
    dataset = opened(filled(tmp_path / "photos", *reversed(media), *others))
    assert (dataset.is_media, dataset.folder, dataset.name) == (True, str(tmp_path / "photos"), "photos")
    assert dataset.schema == pa.schema({"path": pa.string()})
    assert rows(dataset) == [(name,) for name in media]


def test_a_glob_and_a_single_file(tmp_path):
    filled(tmp_path, "in/a/1.png", "in/a/2.jpg", "in/a/notes.txt")
    for path, folder, name, expected in [
        ("in/**/*.png", "in", "in", ["a/1.png"]),
        ("in/a/*", "in/a", "a", ["1.png", "2.jpg"]),
        ("in/a/2.jpg", "in/a", "2", ["2.jpg"]),
    ]:
        dataset = opened(tmp_path / path)
        assert (dataset.folder, dataset.name) == (str(tmp_path / folder), name)
        assert rows(dataset) == [(path,) for path in expected]


def test_each_page_is_a_row_and_so_is_an_unreadable_file(tmp_path):
    filled(tmp_path, "a.png", "c.pdf")
    (tmp_path / "b.pdf").write_bytes(paged([picture()] * 2))
    (tmp_path / "d.TIF").write_bytes(paged([picture()] * 2, "TIFF"))
    (tmp_path / "e.png").symlink_to("gone.png")
    expected = [("a.png", None), ("b.pdf", 1), ("b.pdf", 2), ("c.pdf", 1), ("d.TIF", 1), ("d.TIF", 2), ("e.png", None)]
    for limit in (None, 0, 1, 2):
        dataset = opened(tmp_path, limit=limit)
        assert (rows(dataset), dataset.schema.field("page").type) == (expected[:limit], pa.int32())


def test_a_pipe_is_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "a.pdf")
    assert rows(opened(tmp_path)) == [("a.pdf", 1)]


@pytest.mark.skipif(sys.platform == "darwin", reason="its file system refuses such names")
def test_a_name_that_is_not_unicode_fails_its_own_row(tmp_path):
    (filled(tmp_path, "a.png") / os.fsdecode(b"caf\xe9.png")).touch()
    (chunk,) = opened(tmp_path).chunks()
    assert chunk.errors == [None, "the file's name is not UTF-8"]


def test_tables_beside_media(tmp_path):
    assert opened(filled(tmp_path, "1.png", "2.png", "1.json", "2.png.supplemental.json")).is_media
    with pytest.raises(Refusal, match=r"album\.json.*dataset\.format=media"):
        opened(filled(tmp_path, "album.json"))
    assert not opened(tmp_path, format="json").is_media
    assert rows(opened(filled(tmp_path, "metadata.csv"), format="media")) == [("1.png",), ("2.png",)]
    dataset = opened(filled(tmp_path / "labelled", "images/1.png", "sub/metadata.csv"))
    assert (dataset.is_media, dataset.folder) == (False, str(tmp_path / "labelled"))
    for path in ("labelled/sub/metadata.csv", "labelled/*/*.csv"):
        assert opened(tmp_path / path).folder == str(tmp_path / "labelled/sub")


def test_the_format_takes_files_without_a_suffix(tmp_path):
    assert rows(opened(filled(tmp_path, "1", "2"), format="media")) == [("1",), ("2",)]


def test_the_fingerprint_follows_all_the_names_and_nothing_else(tmp_path):
    first, copy, renamed, changed = (filled(tmp_path / name, "1.png", "2.png") for name in "abcd")
    (renamed / "2.png").rename(renamed / "3.png")
    (changed / "2.png").write_text("a\n3.png\n")
    assert opened(first).fingerprint == opened(copy, limit=1).fingerprint == opened(changed).fingerprint
    assert opened(first, limit=1).fingerprint != opened(renamed, limit=1).fingerprint


def test_a_limit_leaves_the_other_files_unread(tmp_path, monkeypatch):
    names, original = set(), DataFile.open
    monkeypatch.setattr(DataFile, "open", lambda file: names.add(file.name) or original(file))
    opened(filled(tmp_path, "1.pdf", "2.png", "3.pdf", "4.png"), limit=2)
    assert names == {"1.pdf"}


def test_the_paths_of_a_remote_folder_can_be_read_without_permission(tmp_path):
    fsspec.filesystem("memory").pipe_file("/album/in/a.png", b"pixels")
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr("in/a.png", b"pixels")
    zipped = f"::file://{tmp_path}/all.zip"
    for url in ("memory://album/", "simplecache::memory://album/in/a.png", f"zip://in{zipped}", f"zip://**{zipped}"):
        dataset = opened(url)
        (source,) = sources_in(rows(dataset)[0][0], None, dataset.folder)
        assert read(source, MediaOptions(), dataset.folder) == b"pixels"
