"""What a job says when the hub, here a mock on loopback, withholds a model."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from pipeline.errors import Refusal

ROWS = [{"text": "a"}]
COMMIT = "a" * 40
ADVICE = r"spelling.*licence.*HF_TOKEN"


class Hub(BaseHTTPRequestHandler):
    """Serves one folder as every repository. A path that has `withheld` in it gets `status`."""

    def do_HEAD(self):
        server, path = self.server, self.path.partition("?")[0]
        status, headers = 200, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(path.encode()).hexdigest()}
        files = sorted(server.folder.iterdir())
        if server.withheld in path:
            status, headers, body = server.status, server.headers, b""
        elif "/tree/" in path:
            listed = [{"type": "file", "path": file.name, "size": file.stat().st_size, "oid": COMMIT} for file in files]
            body = json.dumps(listed).encode()
        elif path.startswith("/api/"):
            siblings = [{"rfilename": file.name} for file in files]
            body = json.dumps({"id": "owner/name", "sha": COMMIT, "siblings": siblings}).encode()
        else:
            body = (server.folder / path.rpartition("/")[2]).read_bytes()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        self.do_HEAD()

    def log_message(self, *_):
        pass


@pytest.fixture
def withhold(tiny, tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")

    def configure(withheld, status, code=None):
        server.folder, server.withheld, server.status = tiny, withheld, status
        server.headers = {"X-Error-Code": code} if code else {}

    yield configure
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("withheld", ["owner/name", "config.json", "model.safetensors"])
@pytest.mark.parametrize(
    ("status", "code"), [(401, None), (401, "GatedRepo"), (403, "GatedRepo"), (403, None), (404, "RepoNotFound")]
)
def test_a_gated_or_unknown_model(run, withhold, withheld, status, code):
    withhold(withheld, status, code)
    with pytest.raises(Refusal, match=rf"owner/name.*{status}.*{ADVICE}"):
        run(ROWS, "model=owner/name")


@pytest.mark.parametrize("status", [401, 403, 404])
def test_a_model_that_is_withheld_after_a_dry_run_has_cached_its_config(run, withhold, status):
    withhold("nothing", status)
    run(ROWS, "model=owner/name", "dry_run=true")
    withhold("owner/name", status, "RepoNotFound" if status == 404 else None)
    with pytest.raises(Refusal, match=ADVICE):
        run(ROWS, "model=owner/name")


@pytest.mark.parametrize("withheld", ["owner/name", "model.safetensors"])
def test_a_gated_draft_model(run, withhold, withheld):
    withhold(withheld, 401)
    with pytest.raises(Refusal, match=rf"speculation\.model.*owner/name.*{ADVICE}"):
        run(ROWS, "speculation=draft", "speculation.model=owner/name")


def test_an_unknown_revision(run, withhold):
    withhold("v9", 404, "RevisionNotFound")
    with pytest.raises(Refusal, match=r"no revision 'v9'.*model\.revision"):
        run(ROWS, "model=owner/name", "model.revision=v9")


def test_a_hub_id_as_an_adapter(run):
    with pytest.raises(Refusal, match=r"no such folder.*hf download"):
        run(ROWS, "model.adapter=owner/name")
