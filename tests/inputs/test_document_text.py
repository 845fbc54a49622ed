"""Each kind of document gives the text that a reader would see."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from pipeline.inputs.documents.pdf import pdf_text
from pipeline.inputs.documents.plain import plain_text
from pipeline.inputs.documents.web_page import web_page_text
from pipeline.inputs.documents.word import word_text
from tests.inputs.saved import read, stored
from tests.support.documents import SCAN, docx, lines_at, paragraph, pdf, run_of, text_pdf
from tests.support.media import damaged

GERMAN = "Grüße aus Zürich\n\nund Köln\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_text_as_editors_save_it(encoding, ending):
    assert plain_text(GERMAN.replace("\n", ending).encode(encoding), None) == GERMAN


def test_a_stray_nul_is_dropped():
    assert plain_text(GERMAN.replace("aus", "a\0us").encode(), None) == GERMAN


def test_a_chosen_encoding_leaves_the_utf_8_files_of_a_folder_alone():
    assert {plain_text("Привет".encode(saved), "cp1251") for saved in ("cp1251", "utf-8", "utf-16")} == {"Привет"}


@pytest.mark.parametrize(
    ("declaration", "encoding", "text"),
    [
        ("<meta charset=windows-1251>", "cp1251", "Привет"),
        ('<meta http-equiv="Content-Type" content="text/html; charset=Shift_JIS">', "shift_jis", "日本語"),
        ('<?xml version="1.0" encoding="koi8-r"?>', "koi8-r", "Привет"),
        ("<meta charset='iso-8859-1'>", "cp1252", "“5 €”"),
        ("<meta charset='iso-8859-1'>", "utf-8", "Grüße"),
        ("<meta charset=utf-8>", "cp1252", "Grüße"),
        ("<meta charset=rot13>", "utf-16", "Grüße"),
    ],
)
def test_a_page_s_encoding(declaration, encoding, text):
    assert web_page_text(f"{declaration}<p>{text}".encode(encoding), None) == text


@pytest.mark.parametrize(
    ("page", "text"),
    [
        ("<p>one\n  <b>t</b>wo &amp; <a href=x>three</a><p>four<br>five", "one two & three\n\nfour\nfive"),
        ("<title>Shop</title><style>p{}</style><h2>Mugs</h2><script>a<b</script><!-- c -->", "Shop\n\n## Mugs"),
        ("<title>Shop</title><h1>Shop</h1>", "# Shop"),
        ('a<p hidden>b<i hidden>c</i></p><div style="color:red; display: none"><script>d</script>e</div>', "a"),
        ('<head><script src="a.js"/></head><p>shown</p>', "shown"),
        ("<a><div>one</div><div>two</div></a>three", "one\n\ntwo\n\nthree"),
        ("<ol start=3><li>a<ul><li>b<li>c</ul><li value=9>d</ol>", "3. a\n  - b\n  - c\n9. d"),
        ("<ol type=I reversed><li>a<li>b</ol>", "II. a\nI. b"),
        ("<pre>if a:\n    <b>b</b>\n</pre>", "if a:\n    b"),
        (
            "<table><caption>Mugs</caption><tr><th colspan=2>a<th>b<tr><td rowspan=2>c<td>d|e<td><tr><td>f<td>g",
            "Mugs\n\n| a |  | b |\n| c | d\\|e |  |\n|  | f | g |",
        ),
        ("<table><tr><td>menu<td><p>one<table><tr><td>a<td>b</table></table>", "menu\n\none\n\n| a | b |"),
        (
            "10<sup>2</sup> on the 1<sup>st</sup> <math><mfrac><mn>1</mn><mn>2</mn></mfrac></math>",
            "10^2 on the 1st (1)/(2)",
        ),
        ("<input value=Lima><input type=checkbox checked><select><option>a<option selected>b</select>", "Lima ☒ b"),
        ("<del>$20</del><ins>$15</ins> <s></s>now", "~~$20~~$15 now"),
        ("<math><msqrt><mi>x</mi><mo>+</mo><mn>1</mn></msqrt></math>", "√(x+1)"),
        ('<p style="white-space: pre-wrap">1\n2</p><textarea>3\n4</textarea>', "1\n2\n\n3\n4"),
        ("<select multiple><option selected>a<option>b<option selected>c</select>", "a, c"),
        ("<button><div>Free?</div><div>Yes</div></button>", "Free?\n\nYes"),
        pytest.param("<font>a" * 3000, "a" * 3000, id="never closed"),
    ],
)
def test_a_web_page(page, text):
    assert web_page_text(page.encode(), None) == text


def cell(text, properties=""):
    return f"<tc><tcPr>{properties}</tcPr>{paragraph(text)}</tc>"


RAISED, STRUCK, SYMBOL = '<vertAlign w:val="superscript"/>', "<strike/>", '<rFonts w:ascii="Symbol"/>'
BOX = f"<txbxContent>{paragraph('boxed')}</txbxContent>"


@pytest.mark.parametrize(
    ("body", "text"),
    [
        (
            paragraph(run_of("a ") + run_of("b") + "<r><tab/><t>c</t><br/><t>d</t></r>") + "<p/>" + paragraph("e"),
            "a b\tc\nd\n\ne",
        ),
        (
            paragraph(f"{run_of('pay ')}<del><r><delText>10</delText><tab/></r></del><ins>{run_of('20')}</ins>"),
            "pay 20",
        ),
        (paragraph(f"<moveFrom>{run_of('a')}</moveFrom>{run_of('b')}<moveTo>{run_of('a')}</moveTo>"), "ba"),
        (paragraph("one ", "<rPr><del/></rPr>") + paragraph("line"), "one line"),
        (paragraph(run_of("secret", "<vanish/>") + run_of("shown", '<vanish w:val="0"/>')), "shown"),
        (paragraph(f"<r><instrText>DATE</instrText></r><fldSimple>{run_of('1 May')}</fldSimple>"), "1 May"),
        (f"<sdt><sdtContent>{paragraph('filled in')}</sdtContent></sdt>", "filled in"),
        (
            paragraph(
                f"{run_of('a')}<r><AlternateContent><Choice>{BOX}</Choice><Fallback>{BOX}</Fallback></AlternateContent></r>"
            ),
            "a\n\nboxed",
        ),
        (
            paragraph(
                run_of("10")
                + run_of("2", '<vertAlign w:val="superscript"/>')
                + '<r><sym w:font="Symbol" w:char="F06D"/></r>'
            ),
            "10^2μ",
        ),
        (paragraph(run_of("10") + run_of("-", RAISED) + "<proofErr/>" + run_of("1", RAISED) * 2), "10^-11"),
        (paragraph(run_of("3", STRUCK) + run_of("0", STRUCK) + run_of("60", '<strike w:val="0"/>')), "~~30~~60"),
        (paragraph(run_of("5 m", SYMBOL) + run_of("g ") + run_of("\uf0b3\uf032", SYMBOL)), "5 μg ≥2"),
        (paragraph("<r><fldChar><ffData><checkBox><checked/></checkBox></ffData></fldChar></r>"), "☒"),
        (
            "<tbl><tr>"
            + cell("a", '<gridSpan w:val="2"/>')
            + f"{cell('b')}</tr><tr><trPr><del/></trPr>{cell('gone')}</tr>"
            f"<tr>{cell('c')}{cell('')}{cell('d')}</tr></tbl>",
            "| a |  | b |\n| c |  | d |",
        ),
    ],
    ids=lambda value: "" if "<" in value else value,
)
@pytest.mark.parametrize("strict", [{}, {"namespace": "http://purl.oclc.org/ooxml/wordprocessingml/main"}], ids=len)
def test_a_word_file(body, text, strict):
    assert word_text(docx(body, **strict)) == text


def test_notes_and_margins():
    references = '<r><footnoteReference w:id="7"/><endnoteReference w:id="7"/></r>'
    section = '<sectPr><headerReference r:id="header"/><footerReference r:id="footer"/></sectPr>'
    data = docx(
        paragraph(run_of("Claim") + references, section) + section,
        footnotes=f'<footnote w:id="6">{paragraph("no")}</footnote><footnote w:id="7">{paragraph("foot")}</footnote>',
        endnotes=f'<endnote w:id="7">{paragraph("end")}</endnote>',
        header=paragraph("Letterhead"),
        footer=paragraph("Account 12"),
    )
    assert word_text(data) == "Letterhead\n\nClaim[^1][^2]\n\n[^1]: foot\n\n[^2]: end\n\nAccount 12"


def test_clauses_have_the_numbers_that_word_shows():
    def item(text, depth, list_id=1):
        return paragraph(text, f'<numPr><ilvl w:val="{depth}"/><numId w:val="{list_id}"/></numPr>')

    shapes = [("upperRoman", "%1."), ("decimal", "%1.%2"), ("lowerLetter", "(%3)"), ("bullet", "o")]
    levels = "".join(
        f'<lvl w:ilvl="{depth}"><start w:val="1"/><numFmt w:val="{style}"/><lvlText w:val="{pattern}"/></lvl>'
        for depth, (style, pattern) in enumerate(shapes)
    )
    numbering = (
        f'<abstractNum w:abstractNumId="0">{levels}</abstractNum><num w:numId="1"><abstractNumId w:val="0"/></num>'
        '<num w:numId="2"><abstractNumId w:val="0"/>'
        '<lvlOverride w:ilvl="0"><startOverride w:val="9"/></lvlOverride></num>'
    )
    styles = (
        '<style w:styleId="U1"><name w:val="heading 1"/><pPr><numPr><numId w:val="1"/></numPr></pPr></style>'
        '<style w:styleId="Mine"><basedOn w:val="U1"/></style>'
    )
    title = paragraph("Terms", '<pStyle w:val="Mine"/>')
    body = [title, item("a", 1), item("b", 2), item("c", 3), item("plain", 0, 0), item("d", 1), item("e", 2)]
    body += [title, item("f", 1), item("g", 0, 2), item("h", 0, 2)]
    assert word_text(docx("".join(body), numbering=numbering, styles=styles)).split("\n\n") == [
        *("# I. Terms", "  I.1 a\n    (a) b\n      - c", "plain", "  I.2 d\n    (a) e"),
        *("# II. Terms", "  II.1 f\nIX. g\nX. h"),
    ]


def test_a_missing_picture_costs_no_text():
    assert word_text(docx(paragraph("hello"), image=None)) == "hello"


def test_a_word_file_cannot_read_another(tmp_path):
    (tmp_path / "other").write_text("private")
    prologue = f'<!DOCTYPE document [<!ENTITY other SYSTEM "{(tmp_path / "other").as_uri()}">]>'
    assert word_text(docx(paragraph("a&other;"), prologue=prologue)) == "a"


@pytest.mark.parametrize("turn", ["", "0 1 -1 0 800 0 cm "])
@pytest.mark.parametrize("spacing", [12, 22])
def test_paragraphs_of_a_pdf(spacing, turn):
    places = [
        (50, 0, "one"),
        (50, 1, "two."),
        (50, 3, "After a gap"),
        (50, 4, "ends."),
        (70, 5, "Indented"),
        (50, 6, "and"),
    ]
    places += [(300, 0, "in the next column.")]
    page = (
        turn
        + lines_at((50, 525, "Title"), size=16)
        + lines_at(*((x, 500 - spacing * at, text) for x, at, text in places))
    )
    expected = "Title\n\none\ntwo.\n\nAfter a gap\nends.\n\nIndented\nand\nin the next column.\n\nNext page"
    assert pdf_text(pdf(page, lines_at((50, 700, "Next page")))) == (expected, [])


@pytest.mark.parametrize(
    ("lines", "text"),
    [
        (["A well-", "known one"], "A well-known one"),
        (["An example, an exam-", "ple, a manip-", "ulation"], "An example, an example, a manipulation"),
        (["A known example, a well-", "known exam-", "ple"], "A known example, a well-known example"),
    ],
)
def test_words_that_are_split_over_lines(lines, text):
    assert pdf_text(pdf(lines_at(*((50, 700 - 12 * at, line) for at, line in enumerate(lines)))))[0] == text


def test_digits_that_are_raised():
    assert pdf_text(pdf(lines_at((50, 664, "10")) + lines_at((61.2, 668, "23"), size=6)))[0] == "10^23"


def test_scanned_pages_are_marked_and_blank_ones_are_not(caplog):
    typed = lines_at((50, 700, "typed"))
    rows, errors = read(stored("mixed.pdf", pdf(typed, SCAN, "", SCAN + lines_at((50, 9, "4")))), format="documents")
    mark = "[Page {} has no text layer, and was not read.]"
    assert (rows[0]["text"], errors) == (f"typed\n\n{mark.format(2)}\n\n4\n\n{mark.format(4)}", [None])
    assert "page 2 of mixed.pdf" in caplog.text


def test_what_is_typed_onto_a_pdf():
    box = "/Rect [50 50 200 70]"
    annotations = (
        f"<< /Subtype /Widget /FT /Tx /T (f1) /TU (City) /V (Lima) {box} >>"
        f"<< /Subtype /Widget /FT /Tx /T (f2) {box} >>"
        f"<< /Subtype /Widget /FT /Btn /T (Paid) /V /Yes /AS /Yes /AP << /N << /Yes 3 0 R >> >> {box} >>"
        f"<< /Subtype /Widget /FT /Btn /T (Late) /V /Off /AS /Off {box} >>"
        f"<< /Subtype /FreeText /Contents (Seen) {box} >>"
    )
    assert (
        pdf_text(pdf(lines_at((50, 700, "Form")), annotations=annotations))[0] == "Form\n\nCity: Lima\nPaid: Yes\nSeen"
    )


def test_threads_read_the_same_text():
    with ThreadPoolExecutor(6) as pool:
        texts = pool.map(lambda number: pdf_text(text_pdf(number))[0], range(60))
    assert list(texts) == list(map(str, range(60)))


@pytest.mark.parametrize(
    ("name", "data"), [("a.pdf", text_pdf("hello")), ("a.docx", docx(paragraph("hello")))], ids=["pdf", "docx"]
)
def test_damage_gives_text_or_a_row_error(name, data):
    for broken in damaged(data, 40):
        (row,), (error,) = read(stored(name, broken), format="documents")
        assert bool(row["text"]) != bool(error)
