import base64
import json
import os
import subprocess
import sys
import threading
import zipfile
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.core.options import MediaOptions
from pipeline.errors import RowError
from pipeline.media import source as source_module
from pipeline.media.audio import decode_audio
from pipeline.media.source import Source, read, sniff, source_of_part, sources_in
from tests.support.media import encoded, paged, picture, sound, tone, video, wav

OPTIONS, REMOTE = MediaOptions(), MediaOptions(allow_remote=True)
JPEG = encoded(picture(), "JPEG")  # whose base64 begins with a slash, as a path does
BASE64 = base64.b64encode(JPEG).decode()
DATA_URL = f"data:image/jpeg;base64,{BASE64}"


def contents(cell, folder, options=OPTIONS):
    return [read(source, options, str(folder)) for source in sources_in(cell, "image", str(folder))]


@pytest.fixture
def server(monkeypatch):
    """A server on the loopback address, with its `url` and the paths that it was `asked` for."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            served.asked.append(self.path)
            if self.path == "/silent":
                done.wait()
                return
            self.send_response(404 if self.path == "/missing" else 200)
            if self.path != "/endless":
                self.send_header("Content-Length", len(JPEG) + (self.path == "/cut"))
            self.end_headers()
            with suppress(OSError):
                while self.wfile.write(JPEG) and self.path == "/endless":
                    pass

        def log_message(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "*")
    done = threading.Event()
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as served:
        served.url, served.asked = f"http://127.0.0.1:{served.server_port}", []
        threading.Thread(target=served.serve_forever, args=[0.01]).start()
        yield served
        done.set()
        served.shutdown()


def test_every_form_of_a_cell_gives_the_same_bytes(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    names = ["a b.jpg", "[1].jpg", " padded.jpg", "a::b.jpg", "0123456789abcdef0123456789abcdef01234567"]
    for name in names:
        (tmp_path / name).write_bytes(JPEG)
    path = tmp_path / "a b.jpg"
    cells = [*names, " a b.jpg ", str(path), path.as_uri(), "~/a b.jpg", JPEG, BASE64, DATA_URL]
    cells += [base64.encodebytes(JPEG).decode(), base64.urlsafe_b64encode(JPEG).decode().rstrip("=")]
    cells += [{"bytes": JPEG, "path": "gone.jpg"}, {"bytes": None, "path": "a b.jpg"}, {"bytes": BASE64}]
    cells += [json.dumps({"path": "a b.jpg"}), {"type": "image_url", "image_url": {"url": DATA_URL}}]
    for cell in cells:
        assert contents(cell, tmp_path) == [JPEG], cell
    assert contents([*cells, None, {"type": "text", "text": "a"}], tmp_path) == [JPEG] * len(cells)
    assert contents(json.dumps(names), tmp_path) == [JPEG] * len(names)


def test_short_base64_is_known_by_its_signature():
    data = encoded(picture(size=(1, 1)))
    assert contents(base64.b64encode(data).decode(), "/") == [data]


@pytest.mark.parametrize("cell", [None, float("nan"), "", " ", [], "[]", [None], {"bytes": None, "path": None}])
def test_an_empty_cell_has_no_media(cell):
    assert sources_in(cell, "image", "/") == []


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        (7, "not int"),
        ({"file": "a.png"}, "this has file"),
        ("data:image/png;base64,@@@", "base64"),
        ({"array": [0.0]}, "sampling_rate"),
        ({"type": "image_url", "image_url": None}, "one item"),
        ("missing.png", "No such file"),
        ("a\0.png", "null"),
        (".", "not a regular file"),
    ],
)
def test_a_bad_cell_is_a_row_error(cell, cause, tmp_path):
    with pytest.raises(RowError, match=cause):
        contents(cell, tmp_path)


KEYS = st.sampled_from(["type", "bytes", "path", "array", "sampling_rate", "page", "image_url", "data"])
LEAVES = st.none() | st.floats() | st.integers() | st.text() | st.binary() | st.sampled_from(["image", "data:,", "~"])


@given(st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner), max_leaves=8))
def test_any_cell_gives_named_sources_or_a_row_error(cell):
    with suppress(RowError):
        assert all(source.name.encode() for source in sources_in(cell, None, "/"))


def test_content_parts_with_the_keys_of_all():
    parts = [
        {"type": "image_url", "image_url": {"url": "a", "detail": "low"}},
        {"type": "input_audio", "input_audio": {"data": "YQ==", "format": "wav"}},
        {"type": "audio_url", "audio_url": {"url": "a"}},
        {"type": "video_url", "video_url": {"url": "a"}},
        {"type": "image", "image": "a", "page": 2},
        {"type": "audio", "url": "a"},
        {"type": "video", "path": "a"},
    ]
    assert [source_of_part(part, "/in") for part in pa.array(parts).to_pylist()] == [
        Source("image", "/in/a"),
        Source("audio", data=b"a"),
        Source("audio", "/in/a"),
        Source("video", "/in/a"),
        Source("image", "/in/a", page=2),
        Source("audio", "/in/a"),
        Source("video", "/in/a"),
    ]
    assert source_of_part({"type": "input_image", "image_url": DATA_URL}, "/") == Source("image", data=JPEG)
    with pytest.raises(RowError, match="'file' is not supported"):
        source_of_part({"type": "file"}, "/")


def test_an_array_keeps_its_samples_and_its_rate():
    def samples(array, rate=16_000):
        (data,) = contents({"array": array, "sampling_rate": rate, "path": "gone.wav"}, "/")
        return decode_audio(data, 16_000, OPTIONS)[0]

    assert np.array_equal(samples(tone().tolist()), tone())
    assert len(samples(tone().tolist(), 8_000)) == 32_000
    stereo = np.stack([0 * tone(), 2 * tone()])
    for array in (stereo, stereo.T, np.rint(tone() * 2**15).astype(int)):
        assert np.allclose(samples(array.tolist()), tone(), atol=1e-4)


def test_names_are_short_and_hold_no_secret():
    assert Source("image", "https://me:word@host/a.pdf?signature=b/c", page=2).name == "a.pdf, page 2"
    assert Source("audio", data=b"a").name == "the audio in the cell"


def test_a_pipe_is_not_read(tmp_path):
    os.mkfifo(tmp_path / "pipe.png")
    for cell in ("pipe.png", f"local://{tmp_path}/pipe.png"):
        with pytest.raises(RowError, match="file"):
            contents(cell, tmp_path, REMOTE)


def test_the_size_is_limited_wherever_the_bytes_are(tmp_path, server):
    (tmp_path / "a.jpg").write_bytes(JPEG)
    fsspec.filesystem("memory").pipe_file("/sized/a.jpg", JPEG)
    cells = ["a.jpg", JPEG, "memory://sized/a.jpg", f"{server.url}/a.jpg"]
    assert contents(cells, tmp_path, MediaOptions(allow_remote=True, max_size=len(JPEG))) == [JPEG] * 4
    for cell in [*cells, f"{server.url}/endless"]:
        with pytest.raises(RowError, match=r"media\.max_size"):
            contents(cell, tmp_path, MediaOptions(allow_remote=True, max_size=len(JPEG) - 1))


def test_a_url_is_fetched_only_when_allowed(server, tmp_path):
    url = f"{server.url}/ä b.jpg"
    for cell in (url, f"simplecache::{url}", f"zip://a.jpg::{url}", {"path": url}, "memory://a.jpg"):
        with pytest.raises(RowError, match=r"media\.allow_remote"):
            contents(cell, tmp_path)
    assert server.asked == []
    assert contents(url, tmp_path, REMOTE) == [JPEG]
    assert server.asked == ["/%C3%A4%20b.jpg"]


@pytest.mark.parametrize(("path", "cause"), [("missing", "404"), ("cut", "broke off"), ("silent", "timed out")])
def test_a_failed_download_is_a_row_error(server, path, cause, monkeypatch):
    if path == "silent":
        monkeypatch.setattr(source_module, "SILENCE_SECONDS", 0.1)
    with pytest.raises(RowError, match=cause):
        contents(f"{server.url}/{path}", "/", REMOTE)


def test_a_remote_dataset_owns_the_files_under_its_folder_and_no_others(server, tmp_path):
    fsspec.filesystem("memory").pipe({"/own/in/a.jpg": JPEG, "/own/input/a.jpg": JPEG})
    assert contents(["a.jpg", "./b/../a.jpg", "memory:///own/in/a.jpg"], "memory:///own/in") == [JPEG] * 3
    for cell in ("../input/a.jpg", "memory:///own/input/a.jpg", f"memory:///own/in/a.jpg::{server.url}/a"):
        with pytest.raises(RowError, match=r"media\.allow_remote"):
            contents(cell, "memory:///own/in")
    assert contents("a#1.jpg", f"{server.url}/in") == [JPEG]
    assert server.asked == ["/in/a%231.jpg"]
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr("in/a.jpg", JPEG)
    assert contents("a.jpg", f"zip://in::file://{tmp_path}/all.zip") == [JPEG]


def test_the_content_tells_the_kind():
    frames = [picture(0), picture(1)]
    kinds = {
        "image": [JPEG, paged(frames), encoded(picture(), "GIF"), encoded(picture(), "AVIF")],
        "audio": [wav(tone()), sound(tone(), format="mp3", codec="libmp3lame", cover=picture())],
        "video": [video(frames, samples=tone()), paged(frames, "GIF")],
    }
    for kind, files in kinds.items():
        assert [sniff(data) for data in files] == [kind] * len(files)
    for data, cause in [(b"", "empty"), (b"plain text\n" * 99, "not in a supported"), (b"\0\0\0\x18ftypheic", "HEIC")]:
        with pytest.raises(RowError, match=cause):
            sniff(data)


def test_importing_loads_neither_ffmpeg_nor_pdfium():
    modules = "pipeline.media.source, pipeline.media.audio, pipeline.media.video, pipeline.inputs.dataset"
    script = f"import sys, {modules}; sys.exit('av' in sys.modules or 'pypdfium2' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
