"""What is typed into a PDF, or drawn on it, is in the page's picture."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest

from pipeline.core.options import MediaOptions
from pipeline.errors import RowError
from pipeline.media.loader import AcceptedMedia, MediaLoader
from pipeline.media.pictures import decode_picture
from pipeline.media.source import Source
from tests.support.media import damaged

FORM = "/AcroForm<</Fields[4 0 R]/DR<</Font<</Helv 5 0 R>>>>%s>>"
PLAIN, REDRAWN, XFA, NO_FORM = FORM % "", FORM % "/NeedAppearances true", FORM % "/XFA 7 0 R", ""
FONT = "/DA(/Helv 14 Tf 0 g)"
FIELD = f"/Subtype/Widget/T(city){FONT}"
# Object 6 draws the value, and object 7 draws nothing.
ANNOTATIONS = {
    "text": (FIELD + "/FT/Tx/V(VALUE)/AP<</N 6 0 R>>", PLAIN),
    "text without an appearance": (FIELD + "/FT/Tx/V(VALUE)", PLAIN),
    "text with an old appearance": (FIELD + "/FT/Tx/V(VALUE)/AP<</N 7 0 R>>", REDRAWN),
    "text of a merged document that lost its form": (FIELD + "/FT/Tx/V(VALUE)/AP<</N 6 0 R>>", NO_FORM),
    "text of a form that is also XFA": (FIELD + "/FT/Tx/V(VALUE)/AP<</N 6 0 R>>", XFA),
    "drop-down list": (FIELD + "/FT/Ch/Ff 131072/Opt[(Lisbon)(Oslo)]/V(VALUE)", REDRAWN),
    "list": (FIELD + "/FT/Ch/Opt[(Lisbon)(Oslo)]/V(VALUE)", REDRAWN),
    "check box": (FIELD + "/FT/Btn/V/VALUE/AS/VALUE/AP<</N<</Lisbon 6 0 R/Oslo 7 0 R>>>>", PLAIN),
    "radio button": (FIELD + "/FT/Btn/Ff 32768/V/VALUE/AS/VALUE/AP<</N<</Lisbon 6 0 R/Oslo 7 0 R>>>>", PLAIN),
    "signature": (FIELD + "/FT/Sig/AP<</N 6 0 R>>", PLAIN),
    "text box": (f"/Subtype/FreeText/Contents(VALUE){FONT}", NO_FORM),
    "stamp": ("/Subtype/Stamp/AP<</N 6 0 R>>", NO_FORM),
}


def pdf(annotation, form, value="Lisbon", rotation=0):
    """One empty page with one annotation."""

    def drawing(content):
        box = "/Subtype/Form/BBox[0 0 160 40]/Resources<</Font<</Helv 5 0 R>>>>"
        return f"<<{box}/Length {len(content)}>>stream\n{content}\nendstream"

    objects = [
        f"<</Type/Catalog/Pages 2 0 R{form}>>",
        "<</Type/Pages/Kids[3 0 R]/Count 1>>",
        f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 200 80]/Rotate {rotation}/Annots[4 0 R]>>",
        f"<</Type/Annot/Rect[20 20 180 60]/P 3 0 R{annotation.replace('VALUE', value)}>>",
        "<</Type/Font/Subtype/Type1/BaseFont/Helvetica/Encoding/WinAnsiEncoding>>",
        drawing(f"BT /Helv 14 Tf 2 8 Td ({value}) Tj ET"),
        drawing(""),
    ]
    body = "".join(f"{number} 0 obj\n{content}\nendobj\n" for number, content in enumerate(objects, 1))
    return f"%PDF-1.7\n{body}trailer<</Root 1 0 R>>\n%%EOF".encode()


def ink(data):
    return np.asarray(decode_picture(data, None, MediaOptions()).convert("L")) < 128


@pytest.mark.parametrize("kind", ANNOTATIONS)
def test_the_picture_shows_the_value(kind, caplog):
    lisbon, oslo = (ink(pdf(*ANNOTATIONS[kind], city)) for city in ("Lisbon", "Oslo"))
    assert np.count_nonzero(lisbon != oslo) > 200
    assert not caplog.records


def test_a_field_turns_with_its_page():
    upright, turned = (ink(pdf(*ANNOTATIONS["text"], rotation=rotation)) for rotation in (0, 90))
    centres = [np.argwhere(pixels).mean(axis=0) for pixels in (np.rot90(upright, -1), turned)]
    assert centres[1] == pytest.approx(centres[0], abs=2)


def test_a_hidden_field_stays_hidden():
    assert not ink(pdf(FIELD + "/F 2/FT/Tx/V(VALUE)", REDRAWN)).any()


def test_a_damaged_form_is_a_picture_or_a_row_error():
    drawn = 0
    for data in damaged(pdf(*ANNOTATIONS["drop-down list"]), 60):
        with suppress(RowError):
            drawn += ink(data).any()
    assert drawn


def test_only_a_page_with_fields_leaves_its_stored_kv_behind():
    loader = MediaLoader(MediaOptions(), "/", AcceptedMedia(("image",)))
    (form,), (stamped,) = loader.measure([Source("image", data=pdf(*ANNOTATIONS[kind])) for kind in ("text", "stamp")])
    assert form.key != replace(form, revision=0).key
    assert stamped.revision == 0
