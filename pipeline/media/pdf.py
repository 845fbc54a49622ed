"""Opens a PDF with PDFium, to render its pages or read its text. No script in it is run."""

import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

_PDFIUM = threading.Lock()  # it is not thread-safe, even for separate documents


@contextmanager
def open_pdf(data: bytes) -> Iterator[Any]:
    with _PDFIUM:
        import pypdfium2  # here, so that jobs without a PDF do not wait for it

        with closing(pypdfium2.PdfDocument(data)) as document:
            yield document


@contextmanager
def form_of(page: Any) -> Iterator[Any]:
    """The handle by which PDFium draws and reads the page's form fields.

    pypdfium2's `init_forms` would skip a document that kept its fields and lost its form, as merged ones often have.
    """
    from pypdfium2 import raw

    callbacks = raw.FPDF_FORMFILLINFO(version=2)
    form = raw.FPDFDOC_InitFormFillEnvironment(page.pdf, callbacks)
    try:
        raw.FORM_OnAfterLoadPage(page, form)
        yield form
    finally:
        raw.FORM_OnBeforeClosePage(page, form)
        raw.FPDFDOC_ExitFormFillEnvironment(form)
