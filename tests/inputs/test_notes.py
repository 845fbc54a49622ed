"""A dataset that may not have been read as its owner meant says so, and an ordinary one says nothing."""

import os
import sys
import zipfile

import pytest

from tests.inputs.saved import delimited, read, stored, workbook
from tests.support.media import picture

latin_1_names = pytest.mark.skipif(sys.platform == "darwin", reason="its file system refuses such names")


def filled(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("image\na.png\n" if "captions" in name else "text\nhello\n")
    return folder


def but_for_lines(notes):
    return [note for note in notes if "each line of a .txt file" not in note]


@pytest.mark.parametrize(
    ("names", "path", "options", "said"),
    [
        (["a.txt", "b.txt", "c.md"], "", {}, "reads 2 files as text, and leaves out 1: 'c.md'."),
        (["a.txt", "sub/b.txt", "c.pdf"], "", {}, "reads 1 file as media, and leaves out 2: 'a.txt', 'sub/b.txt'."),
        (["a.txt", "c.pdf"], "*", {}, "leaves out 1: 'a.txt'."),
        (["a.csv", "b.txt", "more.tar.gz", "c.pdf"], "", {}, "leaves out 3: 'b.txt', 'c.pdf', 'more.tar.gz'."),
        (["a.csv", "b.tsv"], "", {"format": "csv"}, "leaves out 1: 'b.tsv'."),
        (["a.csv", "_2024.csv"], "", {}, "leaves out 1: '_2024.csv'."),
        (["complaint.txt", "notice.txt"], "", {}, "leaves out 1: 'notice.txt'."),
        (["a.png", "b.cr2"], "", {}, "leaves out 1: 'b.cr2'."),
        (["captions.csv", "a.png", "b.docx"], "", {}, "leaves out 1: 'b.docx'."),
        (["a.txt", *(f"{number:02}.md" for number in range(25))], "", {}, "'08.md', '09.md' and 15 more."),
        (["a.txt", "\x1b[2J.md"], "", {}, r"'\x1b[2J.md'"),
    ],
)
def test_files_that_are_left_out_are_counted_and_named(tmp_path, caplog, names, path, options, said):
    read(filled(tmp_path, *names) / path, **options)
    (note,) = but_for_lines(caplog.messages)
    assert note.startswith("Note: ")
    assert said in note


def test_files_left_out_of_an_archive_and_a_linked_folder(tmp_path, caplog):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        for name in ("in/a.txt", "in/c.md", "__MACOSX/in/._a.txt"):
            archive.writestr(name, "hello")
    read(f"zip://in::file://{tmp_path}/all.zip")
    (filled(tmp_path / "in", "a.txt") / "linked").symlink_to(filled(tmp_path / "elsewhere", "b.txt"))
    read(tmp_path / "in")
    archived, linked = but_for_lines(caplog.messages)
    assert "leaves out 1: 'c.md'." in archived
    assert "leaves out 1: 'linked'." in linked


@pytest.mark.parametrize(
    ("names", "path"),
    [
        (["a.csv", "README.md", "LICENSE", "_SUCCESS", ".DS_Store", ".git/config", "~$a.xlsx", ".old/a.csv"], ""),
        (["a.png", "Thumbs.db", "desktop.ini", ".a.png", "README.txt"], ""),
        (["captions.csv", "a.png"], ""),
        (["a.txt", "c.md"], "*.txt"),
        (["a.txt", "c.md"], "a.txt"),
    ],
)
def test_an_ordinary_folder_has_no_note(tmp_path, caplog, names, path):
    read(filled(tmp_path, *names) / path)
    assert but_for_lines(caplog.messages) == []


def saved_as(suffix, rows):
    if suffix == "xlsx":
        return stored("a.xlsx", workbook(data=rows))
    records = [dict(zip(rows[0], row, strict=True)) for row in rows[1:]]
    return stored(f"a.{suffix}", delimited(records, "\t" if suffix == "tsv" else ","))


REVIEWS = [["The battery died after two days"], ["Works as it should, and looks good."], ["Not worth the money"]]


@pytest.mark.parametrize("suffix", ["csv", "tsv", "xlsx"])
@pytest.mark.parametrize(
    "rows",
    [
        REVIEWS,
        [["Great product"], ["Terrible service"], ["Would buy again"]],
        [["Superb!"], *REVIEWS],
        [["这个产品质量很好"], ["物流太慢了"], ["不值这个价钱"]],
        [["Where is my order?"], ["How do I reset my password?"], ["Can I pay by card?"]],
        [["Superb", "positive"], ["Awful", "negative"], ["Fine", "positive"]],
        [["Where is it", "question"], ["Thanks", "praise"], ["When", "question"]],
        [["Loved every minute of it", "positive"], ["It was far too long", "negative"]],
        [["photos/cat.jpg", "cat"], ["photos/dog.jpg", "dog"]],
        [["A-101", "kettle"], ["A-102", "mug"]],
    ],
    ids=lambda rows: ascii(rows[0][0]),
)
def test_a_header_that_looks_like_data_is_shown(caplog, suffix, rows):
    path = saved_as(suffix, rows)
    assert len(read(path)[0]) == len(rows) - 1
    assert len(read(path, header_row=0)[0]) == len(rows)
    read(path, header_row=1)
    (note,) = caplog.messages
    assert note.startswith("Note: ")
    assert rows[0][0][:24] in note
    assert "dataset.header_row=0" in note


@pytest.mark.parametrize(
    "rows",
    [
        [["text"], *REVIEWS],
        [["Bewertung"], *REVIEWS],
        [["Customer review"], *REVIEWS],
        [["What did you think of the product?"], *REVIEWS],
        [["Product name"], ["Blue kettle"], ["Red mug"]],
        [["Shipping address", "Country"], ["12 Main Street", "Peru"], ["3 High Road", "Chile"]],
        [["Tell us what you liked most", "stars"], ["It is quick to boil", "5"], ["The lid, and the colour", "4"]],
        [["ship_to", "Tell us what you liked"], ["Peru", "It is quick to boil"], ["Chile", "The lid and the colour"]],
        [["sentence1", "sentence2"], ["A man runs.", "He moves."], ["It rains.", "It is dry."]],
        [["user.email", "Order no."], ["a@example.com", "A-1"], ["b@example.com", "A-2"]],
        [["Satz", "Klasse"], ["Gut", "ja"], ["Satz", "Klasse"], ["Schlecht", "nein"]],
        [["0", "1"], ["good", "1"], ["bad", "0"]],
        [["评论"], ["物流太慢了"], ["不值这个价钱"]],
    ],
    ids=lambda rows: ascii(rows[0][0]),
)
def test_an_ordinary_header_has_no_note(caplog, rows):
    read(saved_as("csv", rows))
    assert caplog.messages == []


def test_many_files_without_a_header_have_one_note(tmp_path, caplog):
    for number in range(3):
        (tmp_path / f"{number}.csv").write_text("Superb\x1b[2J,good\nAwful,bad\nFine,good\n")
    read(tmp_path)
    (note,) = caplog.messages
    assert r"0.csv ('Superb\x1b[2J', 'good')" in note
    assert "3 files" in note


@pytest.mark.parametrize("dry_run", ["true", "false"])
def test_a_job_gives_each_note_once(run, tmp_path, caplog, dry_run):
    (filled(tmp_path / "in", "c.md") / "a.csv").write_text("".join(f'"{review}"\n' for (review,) in REVIEWS))
    run(tmp_path / "in", f"dry_run={dry_run}", "prompt.template=Hello")
    assert [sum(part in note for note in caplog.messages) for part in ("'c.md'", "header_row=0")] == [1, 1]


@latin_1_names
@pytest.mark.parametrize(
    ("suffix", "content"),
    [("jsonl", '{"text": "a"}\n{"text":\n'), ("json", '[{"text": "a"}, 7]'), ("csv", "text,n\na,1\nb\n")],
)
def test_a_bad_row_in_a_file_and_partition_with_latin_1_names(run, tmp_path, caplog, suffix, content):
    path = tmp_path / "in" / os.fsdecode(b"r\xe9gion=Z\xfcrich/caf\xe9.")
    path.parent.mkdir(parents=True)
    path.with_name(path.name + suffix).write_text(content)
    good, bad = run(tmp_path / "in", "prompt.template={{ text }}").table.to_pylist()
    assert (good[r"r\xe9gion"], good["error"]) == (r"Z\xfcrich", None)
    assert rf"Z\xfcrich/caf\xe9.{suffix}" in bad["error"]
    assert sum("not UTF-8" in note for note in caplog.messages) == 1


@latin_1_names
def test_media_beside_a_table_in_a_folder_with_a_latin_1_name(run, multimodal, tmp_path):
    (folder := tmp_path / os.fsdecode(b"caf\xe9")).mkdir()
    picture().save(folder / "a.png")
    (folder / "rows.csv").write_text("image,text\na.png,What?\ngone.png,What?\n")
    good, bad = run(tmp_path / "*/rows.csv", f"model={multimodal('idefics3')}").table["error"].to_pylist()
    assert good is None
    assert "gone.png" in bad
