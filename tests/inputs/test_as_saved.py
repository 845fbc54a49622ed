"""Files as people and spreadsheets save them."""

import zipfile
from datetime import date, datetime, time, timedelta

import pytest

from pipeline.errors import Refusal
from tests.inputs.saved import delimited, read, stored, workbook

ROWS = [
    {"id": "007", "text": "Café, très bon; 5 €", "note": "NA"},
    {"id": "1.10", "text": 'Größe “XL”\n"two" lines', "note": ""},
    {"id": "1e3", "text": " ¿qué año? ", "note": "null"},
]
CLEAN = delimited(ROWS)
SAVED = {
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32-le", "cp1252")},
    "semicolons": delimited(ROWS, ";"),
    "sep line": "sep=:\r\n" + delimited(ROWS, ":"),
    "title": "Reviews\r\n" + CLEAN,
    "title with a comma": "Reviews, March\r\n\r\n" + delimited(ROWS, ";"),
    "padded title": "Reviews,,\r\n,,\r\n" + CLEAN,
    "padded title without a gap": "Reviews,,\r\n" + CLEAN,
    "export details": "# Exported: today\nSource,shop\n" + CLEAN,
    "blank rows": "\n" + CLEAN.replace("\r\n", "\r\n,,\r\n  \r\n\r\n"),
    "old Mac": CLEAN.replace("\r\n", "\r"),
    "header spaces": CLEAN.replace("id,text,note", "\ufeff\ufeffid , text\xa0,\u200bnote"),
    "trailing separator": CLEAN.replace("\r\n", ",\r\n"),
    "DOS end": CLEAN + "\x1a",
}


@pytest.mark.parametrize("how", SAVED)
def test_j6_a_csv_gives_the_clean_result(how):
    assert read(stored("a.csv", SAVED[how])) == (ROWS, [None] * 3)


def test_j6_a_header_in_another_case_keeps_it():
    rows, _ = read(stored("a.csv", CLEAN.replace("id,text", "ID,Text")))
    assert rows[0] == {"ID": "007", "Text": ROWS[0]["text"], "note": "NA"}


@pytest.mark.parametrize(
    ("content", "header_row", "first"),
    [
        ("text\nHello,world\nGood,day\n", 2, {"Hello": "Good", "world": "day"}),
        ("Our reviews\n\ntext\ngood\nbad\n", 3, {"text": "good"}),
        ("Who,,What\nname,city,text\nAda,Rome,hi\n", 2, {"name": "Ada", "city": "Rome", "text": "hi"}),
        ("Source,shop,\nid,text,n\n1,a,2\n", 2, {"id": "1", "text": "a", "n": "2"}),
        ("Reviews, March\n\nid,text\n1,a\n2,b\n", 3, {"id": "1", "text": "a"}),
        ("text,,\nhello,a,b\nworld,c,d\nfoo,e,f\n", 1, {"text": "hello", "column_1": "a", "column_2": "b"}),
        ("Urteil,,\nhello,a,b\nworld,c,d\nfoo,e,f\n", 1, {"Urteil": "hello", "column_1": "a", "column_2": "b"}),
        ("review\n\nGood,cheap\nBad,slow\nFine,ok\n", 3, {"Good": "Bad", "cheap": "slow"}),
        ("Exported by,Alice\nProject,Apollo\n\nname,text\nx,a\ny,b\n", 4, {"name": "x", "text": "a"}),
        ("Von,Alice\nProjekt,Apollo\n\nAutor,Inhalt\nx,a\ny,b\n", 4, {"Autor": "x", "Inhalt": "a"}),
        ("1,good\n2,bad\n", 0, {"column_0": "1", "column_1": "good"}),
        ("land,2025\nPeru,34\n", 1, {"land": "Peru", "2025": "34"}),
    ],
)
def test_j6_a_doubt_about_the_header_names_the_option_that_settles_it(content, header_row, first):
    with pytest.raises(Refusal, match=f"dataset.header_row={header_row}"):
        read(stored("a.csv", content))
    assert read(stored("a.csv", content), header_row=header_row)[0][0] == first


@pytest.mark.parametrize(
    ("content", "first"),
    [
        (",text\n0,good\n1,bad\n", {"column_0": "0", "text": "good"}),
        ("0,1\n5,good\n", {"0": "5", "1": "good"}),
        ("id,text,note\n1,,\n2,,\n", {"id": "1", "text": "", "note": ""}),
        ("text\n\ngood\nbad\n", {"text": "good"}),
        ("id,text\n\nA,hello,\nB,world,\nC,foo,\n", {"id": "A", "text": "hello"}),
        ("id,text\nA,hello\n\nB,world\nC,foo\nD,bar\n", {"id": "A", "text": "hello"}),
        ('Autor,Inhalt\nx,"a\nb"\ny,c\nz,d\nw,e\n', {"Autor": "x", "Inhalt": "a\nb"}),
        ("Reviews,,\nname,city,mood\nAda,Rome,ok\nBo,Oslo,sad\n", {"name": "Ada", "city": "Rome", "mood": "ok"}),
        ("Umfrage im März,,\nWer,Wo,Wie\nAda,Rom,gut\nBo,Oslo,gut\n", {"Wer": "Ada", "Wo": "Rom", "Wie": "gut"}),
        ("Umfrage\n\nWer,Wo\nAda,Rom\nBo,Oslo\n", {"Wer": "Ada", "Wo": "Rom"}),
        ("text\ngood; cheap\nbad\nfine\n", {"text": "good; cheap"}),
        ("name;price\nTea;1,5\nPie;2,5\n", {"name": "Tea", "price": "1,5"}),
        ('id, text\n1, "a, b"\n', {"id": "1", "text": "a, b"}),
        ("id,text\n1, a\n", {"id": "1", "text": " a"}),
        ("id,text\n1,a\0\n", {"id": "1", "text": "a\0"}),
        ("text,\n" + "a,\n" * 200 + "b,late\n", {"text": "a", "column_1": ""}),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_an_ordinary_header_is_not_doubted(content, first):
    rows, errors = read(stored("a.csv", content))
    assert (rows[0], any(errors)) == (first, False)


def test_a_header_row_that_is_blank_or_absent_is_refused():
    for header_row in (2, 9):
        with pytest.raises(Refusal, match=f"dataset.header_row={header_row}"):
            read(stored("a.csv", "title\n\na\nb\n"), header_row=header_row)


def test_two_separators_that_fit_are_refused():
    with pytest.raises(Refusal, match=r"dataset\.delimiter"):
        read(stored("a.csv", "Last, first;age\nDoe, Jo;3\n"))


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1251", "очень хорошо"),
        ("cp1250", "příliš žluťoučký"),
        ("cp1250", "Első minőség"),
        ("cp1250", "egyszerű"),
        ("cp1250", "kuća čovjek"),
        ("cp1250", "măr pătrat"),
        ("cp1254", "çok şey değişti"),
        ("mac_roman", "très bon café"),
        ("gbk", "质量很好"),
        ("shift_jis", "とても良い"),
        ("utf-16-le", "质量很好质量很好质量很好"),
    ],
)
def test_another_encoding_is_refused_until_it_is_named(encoding, text):
    path = stored("a.csv", f"text\n{text}\n{text}\n".encode(encoding))
    with pytest.raises(Refusal, match=r"dataset\.encoding"):
        read(path)
    assert read(path, encoding=encoding)[0] == [{"text": text}] * 2


@pytest.mark.parametrize("text", ["opiniões, não, maçã", "dû, sûr, ère, crû", "città, è così", "træet, lærer"])
def test_western_spelling_is_not_taken_for_eastern(text):
    assert read(stored("a.txt", text.encode("cp1252")))[0] == [{"text": text}]


def test_windows_1252_is_seen_however_late():
    rows, errors = read(stored("a.txt", ("plain words\n" * 20_000 + "déjà vu\n").encode("cp1252")))
    assert (rows[-1], any(errors)) == ({"text": "déjà vu"}, False)


@pytest.mark.parametrize(
    "content",
    ["déjà\n".encode() + b"caf\xe9\n" + "vu é\n".encode(), "déjà\n\ud800x\nvu é\n".encode("utf-16", "surrogatepass")],
)
def test_damage_spoils_only_its_row(content):
    rows, errors = read(stored("a.txt", content))
    assert (rows[::2], errors[::2]) == ([{"text": "déjà"}, {"text": "vu é"}], [None, None])
    assert "line 2 of a.txt has bytes that do not decode" in errors[1]


def test_a_zip_archive_of_one_file(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "a.csv.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.csv", CLEAN)
    assert read(path)[0] == ROWS
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("b.csv", CLEAN)
    with pytest.raises(Refusal, match="holds 2 files"):
        read(path)


def test_workbook_cells_come_as_typed():
    cells = {
        "007": (7, "000"),
        "008": (8, "000_ "),
        "021341234": (21341234, "00000-0000"),
        "012345678": (12345678, "000\\-00\\-0000"),
        "0612345678": (612345678, '0#" "##" "##" "##" "##'),
        "2.50": (2.5, "_($* #,##0.00_);_($* (#,##0.00)"),
        "3": (3, "00.00E+00"),
        "12": 12.0,
        "0.3": 0.1 + 0.2,
        "-1.50": (-1.5, "#,##0.00"),
        "1.2345": (1.2345, "0.0"),
        "7%": (0.07, "0%"),
        "0.00001": 1e-5,
        "4006381333931": 4006381333931,
        "TRUE": True,
        "#N/A": "#N/A",
        "a\r\nb": "a_x000D_\nb",
        "2026-01-02": date(2026, 1, 2),
        "2026-01-02 00:00:00": datetime(2026, 1, 2),
        "09:30:00": time(9, 30),
        "26:05:00": timedelta(hours=26, minutes=5),
    }
    rows, _ = read(stored("a.xlsx", workbook(data=[["cell"], *([cell] for cell in cells.values())])))
    assert [row["cell"] for row in rows] == list(cells)


def test_a_sheet_with_a_title_and_margins():
    table = [[None, *row] for row in (ROWS[0], *(row.values() for row in ROWS))]
    path = stored("a.xlsx", workbook(empty=[], hidden=[["x"]], data=[["Reviews"], [], *table[:2], [], *table[2:]]))
    assert read(path)[0] == read(path, header_row=3)[0] == ROWS


def test_several_sheets_need_a_choice():
    path = stored("a.xlsx", workbook(Notes=[["a"], ["x"]], Data=[["b"], ["y"]]))
    for sheet in (None, "other"):
        with pytest.raises(Refusal, match=r"dataset\.sheet to one of 'Notes', 'Data'"):
            read(path, sheet=sheet)
    assert read(path, sheet="data")[0] == [{"b": "y"}]
