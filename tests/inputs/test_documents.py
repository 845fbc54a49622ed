"""Which files become documents, what fails alone, and how jobs on them resume."""

import gzip
import os
import zipfile

import pytest

from pipeline.core.options import DatasetOptions
from pipeline.errors import BrokenRun, Refusal
from pipeline.inputs.dataset import Dataset
from pipeline.inputs.documents import pdf as pdf_module
from pipeline.inputs.documents import word, word_package
from pipeline.inputs.formats import documents
from tests.inputs.saved import read, stored
from tests.support.documents import SCAN, docx, lines_at, paragraph, pdf, text_pdf
from tests.support.media import encoded, picture

CONTENT = {
    ".html": b"<p>hello",
    ".docx": docx(paragraph("hello")),
    ".pdf": text_pdf("hello"),
    ".png": encoded(picture()),
    ".gz": gzip.compress(b"hello"),
}
XFA = b"/Catalog /NeedsRendering true /AcroForm << /XFA [] >>"
ENCRYPTED = f"/ID [<00> <00>] /Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O <{'1' * 64}> /U <{'2' * 64}> >>"


def filled(folder, *names):
    for name in names:
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(CONTENT.get(path.suffix.lower(), b"hello"))
    return folder


@pytest.mark.parametrize(
    ("names", "path", "format", "paths"),
    [
        (["b.md", "sub/a.DOCX", "c.html", "README.md"], "", None, ["README.md", "b.md", "c.html", "sub/a.DOCX"]),
        (["a.docx", "~$a.docx", ".b.md", ".git/c.md", "Thumbs.db", "_index.md"], "", None, ["_index.md", "a.docx"]),
        (["a.md", "b.md"], "a.md", None, ["a.md"]),
        (["a.md", "b.txt"], "*", None, ["a.md", "b.txt"]),
        (["2025/a.md", "2026/a.md", "2026/b.html"], "*/*.md", None, ["2025/a.md", "2026/a.md"]),
        (["a.txt", "b.pdf", "c.md.gz"], "", "documents", ["a.txt", "b.pdf", "c.md.gz"]),
        (["a.py", "b.md"], "*.py", "documents", ["a.py"]),
        ([".plan"], ".plan", "documents", [".plan"]),
    ],
)
def test_each_file_is_a_row(tmp_path, caplog, names, path, format, paths):
    rows, errors = read(filled(tmp_path, *names) / path, format=format)
    assert rows == [{"path": name, "text": "hello"} for name in paths]
    assert not any(errors)
    assert caplog.messages == []


def test_files_that_are_no_documents_are_named(tmp_path, caplog):
    assert len(read(filled(tmp_path, "a.md", "b.doc", "c.pptx"))[0]) == 1
    assert "leaves out 2: 'b.doc', 'c.pptx'" in caplog.text


@pytest.mark.parametrize("names", [["a.txt"], ["a.txt", "b.md"], ["a.csv", "b.md"], ["a.png", "b.docx"]])
def test_another_reading_names_the_option(tmp_path, caplog, names):
    rows, _ = read(filled(tmp_path, *names))
    assert all(list(row) != ["path", "text"] for row in rows)
    assert "dataset.format=documents" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("b.md", b"", "is empty"),
        ("b.html", b"<script>draw()</script>", "has no text"),
        ("b.txt", encoded(picture()), "not plain text"),
        ("b.txt", "Привет, мир\nДля тебя".encode("cp1251"), "dataset.encoding"),
        ("b.md.gz", gzip.compress(b"hello")[:-9], "damaged"),
        ("b.html", b"<ul><li>" * 2000, "nested too deeply"),
        ("b.html", b"<div>" * 10**6, "30,000 tags open"),
        ("b.pdf", b"<html>Not found</html>", "damaged, or is no PDF"),
        ("b.pdf", pdf(SCAN), "vision model"),
        ("b.pdf", pdf(SCAN + lines_at((50, 20, "Scanned with a phone"))), "vision model"),
        ("b.pdf", pdf(lines_at((50, 700, "hello")), trailer=ENCRYPTED), "encrypted"),
        ("b.pdf", text_pdf("Please wait").replace(b"/Catalog", XFA), "XFA form"),
        ("b.docx", CONTENT[".docx"][:300], "damaged"),
        ("b.docx", docx("<p>"), "damaged"),
        ("b.docx", docx("<altChunk/>"), "another format"),
        ("b.docx", word.OLE + "EncryptedPackage".encode("utf-16-le"), "password"),
        ("b.docx", word.OLE + b"WordDocument", "old .doc file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_fails_alone(tmp_path, name, content, cause):
    (filled(tmp_path, "a.pdf", "c.docx") / name).write_bytes(content)
    rows, errors = read(tmp_path, format="documents")
    assert [row["text"] for row in rows] == ["hello", None, "hello"]
    assert (errors[0], errors[2]) == (None, None)
    assert errors[1].startswith(f"{name}: ")
    assert cause in errors[1]


def test_a_pipe_and_a_broken_link_are_never_opened(tmp_path):
    os.mkfifo(filled(tmp_path, "a.md") / "b.md")
    (tmp_path / "c.md").symlink_to(tmp_path / "gone")
    (tmp_path / "d.md").symlink_to(tmp_path / "d.md")
    assert Dataset(DatasetOptions(str(tmp_path))).fingerprint
    _, errors = read(tmp_path)
    assert errors[:3] == [None, "b.md: it is not a regular file", "c.md: there is no such file"]
    assert "leads back to itself" in errors[3]


def test_files_past_a_limit_are_not_parsed(tmp_path, monkeypatch):
    monkeypatch.setattr(pdf_module, "_page_text", None)
    monkeypatch.setattr(word._Document, "_blocks", None)
    monkeypatch.setattr(word_package, "MAX_XML_BYTES", 2**20)
    with (tmp_path / "a.pdf").open("wb") as sparse:
        sparse.truncate(documents.MAX_BYTES + 1)
    (tmp_path / "b.pdf").write_bytes(pdf(*[""] * (pdf_module.MAX_PAGES + 1)))
    (tmp_path / "c.docx").write_bytes(docx("<p/>" * 2**18))
    size, pages, unpacked = read(tmp_path, format="documents")[1]
    assert "larger than 256 MiB" in size
    assert "5,001 pages" in pages
    assert "more than 1 MiB of XML" in unpacked


def test_the_fingerprint_follows_names_and_bytes_and_parses_nothing(tmp_path, monkeypatch):
    def fingerprint(folder, **options):
        dataset = Dataset(DatasetOptions(str(folder), **options))
        dataset.result_lineage("parquet", "")
        return dataset.fingerprint

    monkeypatch.setattr(documents.DocumentReader, "_text", None)
    first = fingerprint(filled(tmp_path / "here", "a.md", "b.docx"))
    assert fingerprint(filled(tmp_path / "there", "a.md", "b.docx"), limit=1) == first
    assert fingerprint(filled(tmp_path / "renamed", "a.md", "c.docx")) != first
    (tmp_path / "here" / "a.md").write_text("jello")
    assert fingerprint(tmp_path / "here") != first


@pytest.mark.parametrize("change", [lambda path: path.write_text("jello"), lambda path: path.unlink()])
def test_a_file_that_changes_under_a_job_ends_it(tmp_path, change):
    dataset = Dataset(DatasetOptions(str(filled(tmp_path, "a.md"))))
    assert dataset.fingerprint
    change(tmp_path / "a.md")
    with pytest.raises(BrokenRun, match=r"a\.md changed"):
        list(dataset.chunks())


def test_documents_in_a_store_and_in_an_archive(tmp_path):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr("in/a.docx", CONTENT[".docx"])
    folder = stored("documents/a.docx", CONTENT[".docx"]).rpartition("/")[0]
    for url in (folder, f"zip://in::file://{tmp_path}/all.zip"):
        assert read(url)[0] == [{"path": "a.docx", "text": "hello"}]


def test_a_text_model_reads_the_text_of_pdfs_and_an_update_keeps_the_rest(run, tmp_path, caplog):
    folder = filled(tmp_path / "in", "a.pdf", "b.md", "c.png")
    (folder / "d.pdf").write_bytes(pdf(SCAN))
    settings = [f"output.path={tmp_path}/out", "output.update=true"]
    table = run(folder, *settings).table
    assert table["text"].to_pylist() == ["hello", "hello", None]
    assert "vision model" in table["error"][2].as_py()
    assert "leaves out 1: 'c.png'" in caplog.text
    assert "'b.md'" not in caplog.text
    (folder / "d.pdf").write_bytes(text_pdf("typed"))
    result = run(folder, *settings)
    assert result.metrics["rows_reused"] == 2
    assert result.table["text"].to_pylist() == ["hello", "hello", "typed"]
    assert result.table["error"].null_count == 3


def test_a_job_parses_each_file_once(run, tmp_path, monkeypatch):
    parsed = []
    monkeypatch.setattr(documents, "plain_text", lambda data, _: parsed.append(data) or "hello")
    settings = [f"output.path={tmp_path}/out", "output.update=true", "dataset.key=path"]
    assert len(run(filled(tmp_path / "in", "a.md", "b.md"), *settings).table) == len(parsed) == 2
    table = run(filled(tmp_path / "in", "c.md"), *settings).table
    assert (table["text"].to_pylist(), len(parsed)) == (["hello"] * 3, 5)


def test_a_pdf_with_the_name_of_a_readme_is_a_document(tmp_path):
    assert Dataset(DatasetOptions(str(filled(tmp_path, "Notice.pdf")))).may_be_documents


def test_pdfs_beside_a_json_file_name_the_option(tmp_path):
    with pytest.raises(Refusal, match=r"dataset\.format=documents"):
        read(filled(tmp_path, "a.pdf", "index.json"))


def test_a_prompt_without_the_text_is_still_refused(run, tmp_path):
    folder = filled(tmp_path / "in", "a.pdf")
    with pytest.raises(Refusal, match=r"does not take.*put \{\{ text \}\} in the prompt"):
        run(folder, "prompt.template=Summarise this page.")
    with pytest.raises(Refusal, match=r"does not take.*Read as documents: .*txet"):
        run(folder, "prompt.template={{ txet }}")


def test_a_vision_model_sees_pages_unless_it_is_asked_about_the_text(run, multimodal, tmp_path):
    folder, model = filled(tmp_path / "in", "a.pdf"), f"model={multimodal('idefics3')}"
    assert run(folder, model, "prompt.template=What is it?").table["page"].to_pylist() == [1]
    assert run(folder, model, "prompt.template={{ text }}").table["text"].to_pylist() == ["hello"]
