"""Decodes images and the pages of PDF and TIFF files to upright RGB."""

import ctypes
import io
import logging
import math
import re
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin, UnidentifiedImageError, _imaging

from pipeline.core.options import MediaOptions
from pipeline.errors import RowError
from pipeline.media.containers import HEIC, NO_HEIC, check_pixels, failing_as
from pipeline.media.pdf import form_of, open_pdf

PDF_DPI = 150

# The allowed formats. Pillow knows many more, and runs Ghostscript for one of them.
_SIGNATURES = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG",
    "GIF": rb"GIF8[79]a",
    "WEBP": rb"RIFF....WEBP",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "BMP": rb"BM.{12}[\x0c-\x7c]\0\0\0",
    "AVIF": rb"....ftyp(avi[fs]|mif1.{0,32}avif)",
    "JPEG2000": rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51",
    "PPM": rb"P[1-6f]\s",
    "PDF": rb"[\s\xef\xbb\xbf]{0,1024}%PDF-",
}

# Pillow warns of odd metadata and of sizes that media.max_pixels allows. `catch_warnings` is not thread-safe.
warnings.filterwarnings("ignore", module=r"PIL\.")
# Pillow's logger and libtiff would print errors that are raised as well.
logging.getLogger("PIL").addHandler(logging.NullHandler())
with suppress(OSError, AttributeError):
    ctypes.CDLL(_imaging.__file__).TIFFSetErrorHandler(None)


def picture_format(data: bytes) -> str | None:
    return next((name for name, start in _SIGNATURES.items() if re.match(start, data, re.DOTALL)), None)


def is_animated_gif(data: bytes) -> bool:
    with failing_as("cannot read the picture"):
        return picture_format(data) == "GIF" and bool(getattr(_open(data), "is_animated", False))


def count_pages(data: bytes) -> int:
    with failing_as("cannot count the pages"):
        if picture_format(data) == "PDF":
            with open_pdf(data) as document:
                return len(document)
        if picture_format(data) != "TIFF":
            return 1
        image, pages = TiffImagePlugin.TiffImageFile(io.BytesIO(data)), 1
        while True:
            try:
                image.seek(pages)
            except Exception as error:  # a damaged page counts, so that the loss shows as its row's error
                return pages if isinstance(error, EOFError) else pages + 1
            pages += 1


def measure_picture(data: bytes, page: int | None, options: MediaOptions) -> tuple[tuple[int, int], bool]:
    """The size that `decode_picture` will give, from the header alone, and whether it is a PDF page with a form."""
    with failing_as("cannot read the picture"):
        if picture_format(data) == "PDF":
            with _pdf_page(data, page, options) as (pdf_page, _, size):
                return size, _has_form_fields(pdf_page)
        return _read_header(data, page, options)[2], False


def decode_picture(data: bytes, page: int | None, options: MediaOptions) -> Image.Image:
    with failing_as("cannot decode the picture"):
        if picture_format(data) == "PDF":
            with _pdf_page(data, page, options) as (pdf_page, scale, size), closing(pdf_page.render(scale)) as bitmap:
                if _has_form_fields(pdf_page):
                    _draw_form_fields(pdf_page, bitmap)
                image: Image.Image = bitmap.to_pil().convert("RGB")
        else:
            image, orientation, size = _read_header(data, page, options)
            image.load()
            is_upright = image.format == "TIFF"  # Pillow rotates these as it loads them
            image = as_rgb(image)
            image.info = {}  # its EXIF data may be damaged, and a processor would apply the orientation again
            image.getexif()[ExifTags.Base.Orientation] = 1 if is_upright else orientation
            ImageOps.exif_transpose(image, in_place=True)
            image.getexif().clear()
        if image.size != size:
            raise RowError("the picture's size is not the one in its header")
        return image


def as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _eight_bits(image)
    if not image.has_transparency_data:
        return image.convert("RGB")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def _eight_bits(image: Image.Image) -> Image.Image:
    """Scale to 8 bits, where Pillow would clip. Floats and 32-bit integers use the first usual range that fits."""
    values = np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0)
    low, high = min(float(values.min()), 0.0), float(values.max())
    usual = (65535,) if image.mode.startswith("I;16") else (1, 255, 65535)
    high = next((top for top in usual if low == 0 and high <= top), high)
    scale = 255 / (high - low or 1)
    grey = np.rint(values * np.float64(scale) - low * scale).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _open(data: bytes) -> Image.Image:
    name = picture_format(data)
    if name is None:
        if HEIC.match(data):
            raise RowError(NO_HEIC)
        raise RowError(f"it is not a picture in any of {', '.join(_SIGNATURES)}" if data else "the file is empty")
    try:
        return Image.open(io.BytesIO(data), formats=[name])
    except UnidentifiedImageError:  # whose message has a memory address
        raise RowError(f"the {name} header is damaged, or of an unsupported variant") from None
    except Image.DecompressionBombError:
        raise RowError("the picture has more pixels than media.max_pixels allows") from None


def _read_header(data: bytes, page: int | None, options: MediaOptions) -> tuple[Image.Image, int, tuple[int, int]]:
    """The picture before decoding, its EXIF orientation and its upright size."""
    if Image.MAX_IMAGE_PIXELS and options.max_pixels > 2 * Image.MAX_IMAGE_PIXELS:
        Image.MAX_IMAGE_PIXELS = options.max_pixels  # Pillow has only this global, and would overrule the option
    image: Any = _open(data)
    if page is not None and page != 1:
        if image.format != "TIFF" or page < 1:
            raise RowError(f"there is no page {page}")
        try:
            image.seek(page - 1)
        except EOFError:
            raise RowError(f"there is no page {page}") from None
    try:
        # Not PNG's own method, which decodes the pixels to find EXIF data after them.
        orientation = int(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))
    except Exception:  # damaged metadata spoils no pixel
        orientation = 1
    width, height = image.size
    if image.format == "TIFF":
        width, height = image.tag_v2[ExifTags.Base.ImageWidth], image.tag_v2[ExifTags.Base.ImageLength]
    check_pixels(width, height, options)
    return image, orientation, (height, width) if 5 <= orientation <= 8 else (width, height)


@contextmanager
def _pdf_page(data: bytes, page: int | None, options: MediaOptions) -> Iterator[tuple[Any, float, tuple[int, int]]]:
    """The page, the scale to draw it at, and its size in pixels."""
    with open_pdf(data) as document:
        if page is not None and not 1 <= page <= len(document):
            raise RowError(f"there is no page {page}")
        pdf_page = document[(page or 1) - 1]  # closed with its document
        width, height = pdf_page.get_size()
        scale = min(PDF_DPI / 72, math.sqrt(options.max_pixels / (width * height)))
        while math.ceil(width * scale) * math.ceil(height * scale) > options.max_pixels:
            scale *= 0.999
        yield pdf_page, scale, (math.ceil(width * scale), math.ceil(height * scale))


def _has_form_fields(page: Any) -> bool:
    from pypdfium2 import raw

    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, index)
        subtype = raw.FPDFAnnot_GetSubtype(annotation)
        raw.FPDFPage_CloseAnnot(annotation)
        if subtype == raw.FPDF_ANNOT_WIDGET:
            return True
    return False


def _draw_form_fields(page: Any, bitmap: Any) -> None:
    """Draw a form's fields over the rendered page, which PDFium does only when asked."""
    from pypdfium2 import raw

    with form_of(page) as form:
        raw.FPDF_FFLDraw(form, bitmap, page, 0, 0, bitmap.width, bitmap.height, 0, raw.FPDF_ANNOT)
