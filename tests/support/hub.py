"""A mock of the Hugging Face hub on loopback. It serves one folder as every repository."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from huggingface_hub import constants

COMMIT = "a" * 40


class Hub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.commit, self.sends_ranges = folder, COMMIT, True
        self.downloads, self.paths = [], []  # the files that were sent whole, and every request
        self.withhold("nothing", 404)

    def withhold(self, withheld, status, code=None):
        """A path that has `withheld` in it gets `status`."""
        self.withheld, self.status, self.headers = withheld, status, {"X-Error-Code": code} if code else {}


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub, path = self.server, unquote(self.path.partition("?")[0])
        hub.paths.append(path)
        status, headers = 200, {"X-Repo-Commit": hub.commit, "ETag": hashlib.sha256(path.encode()).hexdigest()}
        files = {str(file.relative_to(hub.folder)): file for file in sorted(hub.folder.rglob("*")) if file.is_file()}
        if hub.withheld in path:
            status, headers, body = hub.status, hub.headers, b""
        elif "/tree/" in path:
            listed = [{"type": "file", "path": at, "size": files[at].stat().st_size, "oid": COMMIT} for at in files]
            body = json.dumps(listed).encode()
        elif path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": "owner/name", "sha": hub.commit, "siblings": siblings}).encode()
        else:
            name = path.partition("/resolve/")[2].partition("/")[2]
            body = files[name].read_bytes()
            if hub.sends_ranges and (wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
                status, body = 206, body[int(wanted[1]) : int(wanted[2]) + 1]
            elif self.command == "GET" and "Range" not in self.headers:
                hub.downloads.append(name)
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


@contextmanager
def serving(folder, cache, monkeypatch):
    """Points the hub's client at a `Hub`, with `cache` as its cache."""
    with Hub(folder) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{hub.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield hub
        hub.shutdown()
