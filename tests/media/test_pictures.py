import io
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageFile

from pipeline.core.options import MediaOptions
from pipeline.errors import RowError
from pipeline.media.pictures import count_pages, decode_picture, measure_picture
from tests.support.media import damaged, encoded, paged, picture

# pytest undoes the module's own filter.
pytestmark = pytest.mark.filterwarnings(r"ignore:::PIL\.")

OPTIONS = MediaOptions()
# How a camera stores an upright picture under each orientation, from the EXIF standard's table.
STORED = {
    1: lambda pixels: pixels,
    2: np.fliplr,
    3: lambda pixels: np.rot90(pixels, 2),
    4: np.flipud,
    5: lambda pixels: pixels.swapaxes(0, 1),
    6: np.rot90,
    7: lambda pixels: np.rot90(pixels, 2).swapaxes(0, 1),
    8: lambda pixels: np.rot90(pixels, -1),
}
COLOURS = [(255, 0, 0), (0, 255, 0), (0, 0, 255)]
PAGES = [Image.new("RGB", (72, 72 * number), colour) for number, colour in enumerate(COLOURS, 1)]


def pixels(data, page=None, options=OPTIONS):
    image = decode_picture(data, page, options)
    assert (image.mode, image.size, dict(image.getexif())) == ("RGB", measure_picture(data, page, options)[0], {})
    return np.asarray(image).astype(int)


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP", "JPEG", "AVIF"])
def test_every_orientation_gives_the_upright_pixels(format):
    upright = np.asarray(picture(size=(64, 32)))
    settings = {"quality": 100, "lossless": True, "subsampling": "4:4:4"} if format != "TIFF" else {}
    for orientation, store in STORED.items():
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        data = encoded(Image.fromarray(store(upright)), format, exif=exif, **settings)
        assert np.abs(pixels(data) - upright).max() <= (4 if format in ("JPEG", "AVIF") else 0), orientation


@pytest.mark.parametrize(("mode", "format"), [("RGBA", "PNG"), ("LA", "PNG"), ("P", "PNG"), ("P", "GIF")])
def test_black_on_transparent_black_is_put_on_white(mode, format):
    ink = np.eye(8, dtype=np.uint8)
    if mode == "P":
        image = Image.fromarray(ink)
        image.putpalette([0] * 6)
        image.info["transparency"] = 0
    else:
        image = Image.new(mode, (8, 8))
        image.putalpha(Image.fromarray(ink * 255))
    assert (pixels(encoded(image, format, optimize=False)) == (255 - 255 * ink)[..., None]).all()


def test_cmyk_red_stays_red_and_one_bit_is_black_and_white():
    assert np.abs(pixels(encoded(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG")) - COLOURS[0]).max() <= 2
    assert (pixels(encoded(Image.fromarray(np.eye(8, dtype=bool))))[..., 0] == 255 * np.eye(8)).all()


@pytest.mark.parametrize(
    ("dtype", "low", "high", "format"),
    [
        ("<u2", 0, 65535, "PNG"),
        (">u2", 0, 65535, "TIFF"),
        ("<u2", 0, 65535, "PPM"),
        ("i4", 0, 255 * 10**6, "TIFF"),
        ("f4", 0, 1, "TIFF"),
        ("f4", 0, 255, "TIFF"),
        ("f4", -3, 9, "TIFF"),
    ],
)
def test_a_deep_ramp_is_scaled_and_not_clipped(dtype, low, high, format):
    ramp = Image.fromarray(np.linspace(low, high, 256).astype(dtype)[None])
    assert (pixels(encoded(ramp, format)) == np.arange(256)[:, None]).all()


@pytest.mark.parametrize(("format", "scale"), [("PDF", 150 / 72), ("TIFF", 1)])
def test_pages_count_from_one(format, scale):
    data = paged(PAGES, format)
    assert count_pages(data) == 3
    for page, colour in [(None, COLOURS[0]), *enumerate(COLOURS, 1)]:
        found = pixels(data, page)
        assert found.shape[:2] == pytest.approx((72 * (page or 1) * scale, 72 * scale), abs=1)
        assert np.abs(found[30, 30] - colour).max() <= 2
    for page in (0, 4):
        with pytest.raises(RowError, match=f"no page {page}"):
            decode_picture(data, page, OPTIONS)


def test_a_cut_tiff_keeps_its_good_pages_and_shows_the_loss():
    data = paged(PAGES, "TIFF")[: 72 * 72 * 3 * 2]
    assert count_pages(data) == 3
    assert (pixels(data, 1) == COLOURS[0]).all()
    for page in (2, 3):
        with pytest.raises(RowError):
            decode_picture(data, page, OPTIONS)


def test_the_frames_of_an_animation_are_not_pages():
    assert count_pages(paged(PAGES, "GIF")) == 1


def test_a_large_pdf_page_is_drawn_within_the_limit():
    height, width, _ = pixels(paged(PAGES), 3, MediaOptions(max_pixels=5000)).shape
    assert 4500 < width * height <= 5000


def test_threads_draw_the_same_pages():
    data, pages = paged(PAGES), [1, 2, 3] * 10
    with ThreadPoolExecutor(6) as pool:
        drawn = list(pool.map(lambda page: decode_picture(data, page, OPTIONS), pages))
    assert drawn == [decode_picture(data, page, OPTIONS) for page in pages]


@pytest.mark.parametrize("format", ["PNG", "JPEG", "TIFF", "WEBP"])
def test_measuring_and_the_limit_decode_nothing(format, monkeypatch):
    data = encoded(picture(size=(48, 32)), format)
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("decoded"))
    assert measure_picture(data, None, MediaOptions(max_pixels=48 * 32)) == ((48, 32), False)
    with pytest.raises(RowError, match=r"media\.max_pixels"):
        decode_picture(data, None, MediaOptions(max_pixels=48 * 32 - 1))


def test_the_option_and_not_pillow_sets_the_limit_and_nothing_is_printed():
    script = """
from pipeline.media.pictures import measure_picture
from pipeline.core.options import MediaOptions
print(measure_picture(b"P4 10000 10000 ", None, MediaOptions())[0])
print(measure_picture(b"P4 20000 20000 ", None, MediaOptions(max_pixels=2**30))[0])
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("(10000, 10000)\n(20000, 20000)\n", "")
    with pytest.raises(RowError, match=r"media\.max_pixels"):
        measure_picture(b"P4 20000 20000 ", None, OPTIONS)


@pytest.mark.parametrize("format", ["PNG", "JPEG", "GIF", "WEBP", "BMP", "TIFF", "JPEG2000", "PDF"])
def test_a_truncated_file_is_an_error(format):
    data = encoded(Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)), format)
    assert pixels(data).size
    with pytest.raises(RowError):
        decode_picture(data[: len(data) * 2 // 3], None, OPTIONS)


def test_postscript_is_not_opened():
    data = encoded(picture(), "EPS")
    assert Image.open(io.BytesIO(data)).format == "EPS"
    with pytest.raises(RowError, match="not a picture"):
        measure_picture(data, None, OPTIONS)


@pytest.mark.parametrize("format", ["PNG", "JPEG", "GIF", "WEBP", "BMP", "TIFF", "AVIF", "JPEG2000", "PDF"])
def test_damage_gives_the_measured_size_or_a_row_error(format, capfd):
    settings = {"compression": "tiff_lzw"} if format == "TIFF" else {}
    failures = 0
    for data in damaged(encoded(picture(), format, **settings), 80):
        try:
            pixels(data, count_pages(data), MediaOptions(max_pixels=2**18))
        except RowError:
            failures += 1
    assert failures
    assert capfd.readouterr() == ("", "")
