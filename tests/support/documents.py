"""Small PDF and docx files, written by hand so that a test shows what is in them."""

import io
import zipfile

OFFICE = "http://schemas.openxmlformats.org/officeDocument/2006"
PACKAGE = "http://schemas.openxmlformats.org/package/2006"
WORD = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
SCAN = "q 600 0 0 800 0 0 cm BI /W 1 /H 1 /CS /G /BPC 8 ID x EI Q "  # a picture over the whole page


def lines_at(*lines, size=10):
    """A page's drawing commands, from each line's x, y and text."""
    return "".join(f"BT /F {size} Tf {x} {y} Td ({text}) Tj ET " for x, y, text in lines)


def pdf(*pages, annotations="", trailer=""):
    objects = ["<< /Type /Catalog /Pages 2 0 R >>", "", "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica >>"]
    for drawing in pages:
        objects.append(f"<< /Length {len(drawing)} >> stream\n{drawing}\nendstream")
        objects.append(
            f"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 600 800] /Contents {len(objects)} 0 R "
            f"/Resources << /Font << /F 3 0 R >> >> /Annots [{annotations}] >>"
        )
    kids = " ".join(f"{5 + 2 * page} 0 R" for page in range(len(pages)))
    objects[1] = f"<< /Type /Pages /Kids [{kids}] /Count {len(pages)} >>"
    body = "".join(f"{number} 0 obj {content} endobj\n" for number, content in enumerate(objects, 1))
    return f"%PDF-1.7\n{body}trailer << /Root 1 0 R {trailer} >>\n%%EOF".encode("latin-1")


def text_pdf(text):
    return pdf(lines_at((50, 700, text)))


def run_of(text, properties=""):
    return f'<r><rPr>{properties}</rPr><t xml:space="preserve">{text}</t></r>'


def paragraph(content, properties=""):
    return f"<p><pPr>{properties}</pPr>{content if content.startswith('<') else run_of(content)}</p>"


def docx(body, namespace=WORD, prologue="", **parts):
    """Each of `parts`, such as `footnotes`, is the content of that part's root. Its name is its id. None is missing."""

    def xml(root, content):
        spaces = f'xmlns="{namespace}" xmlns:w="{namespace}" xmlns:r="{OFFICE}/relationships"'
        return f"<{root} {spaces}>{content}</{root}>"

    def links(targets):
        entries = (
            f'<Relationship Id="{kind}" Type="{OFFICE}/relationships/{kind}" Target="{to}"/>' for kind, to in targets
        )
        return f'<Relationships xmlns="{PACKAGE}/relationships">{"".join(entries)}</Relationships>'

    types = f'<Types xmlns="{PACKAGE}/content-types"><Default Extension="xml" ContentType="application/xml"/></Types>'
    with zipfile.ZipFile(sink := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("[Content_Types].xml", types)
        archive.writestr("_rels/.rels", links([("officeDocument", "word/document.xml")]))
        archive.writestr("word/_rels/document.xml.rels", links((name, f"{name}.xml") for name in parts))
        archive.writestr("word/document.xml", prologue + xml("document", f"<body>{body}</body>"))
        for name, content in parts.items():
            if content is not None:
                archive.writestr(f"word/{name}.xml", xml(name, content))
    return sink.getvalue()
