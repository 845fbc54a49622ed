"""Draws the fields of a PDF form. PDFium draws other annotations with the page, but these only when asked."""

from typing import Any


def has_fields(page: Any) -> bool:
    from pypdfium2 import raw

    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, index)
        subtype = raw.FPDFAnnot_GetSubtype(annotation)
        raw.FPDFPage_CloseAnnot(annotation)
        if subtype == raw.FPDF_ANNOT_WIDGET:
            return True
    return False


def draw_fields(page: Any, bitmap: Any) -> None:
    """Draw the fields over the rendered page. No script of the form is run.

    pypdfium2's `init_forms` would skip a document that kept its fields and lost its form, as merged ones often have.
    """
    from pypdfium2 import raw

    callbacks = raw.FPDF_FORMFILLINFO(version=2)
    form = raw.FPDFDOC_InitFormFillEnvironment(page.pdf, callbacks)
    try:
        raw.FORM_OnAfterLoadPage(page, form)
        raw.FPDF_FFLDraw(form, bitmap, page, 0, 0, bitmap.width, bitmap.height, 0, raw.FPDF_ANNOT)
    finally:
        raw.FORM_OnBeforeClosePage(page, form)
        raw.FPDFDOC_ExitFormFillEnvironment(form)
