"""A stand-in for the Hugging Face hub on loopback: as much of its API as streaming a dataset and LFS uploads need."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

LFS_BATCH = "/info/lfs/objects/batch"
_API = re.compile(r"/api/datasets/([^/]+/[^/]+)(?:/(revision|tree|paths-info)/([^/]+)/?(.*))?")
_FILE = re.compile(r"/datasets/([^/]+/[^/]+)/(resolve)/([^/]+)/(.+)")


class InBackground:
    """Has a `socketserver` server answer on a thread for as long as a `with` block lasts."""

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class Hub(InBackground, ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions = {}  # by repository, then by branch or commit: the commit and its files
        self.gated = set()
        self.tokens = set()  # that have access to those
        self.cuts = []  # each of the next downloads breaks off after so many bytes
        self.refused = set()  # paths whose download fails
        self.limit = None  # given a request, the headers of a 429 to answer it with, or None
        self.downloads = []  # the path and the bytes sent, for each request
        self.uploads = {}  # what came by LFS, by its SHA-256

    def environment(self, home):
        """The client reads these as it is imported, so they must be set before that."""
        return {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(home),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "HF_HUB_DISABLE_XET": "1",
            "NO_PROXY": "127.0.0.1",
        }

    def publish(self, repository, files, branch="main"):
        """Makes these files the branch's latest commit, and returns that commit."""
        commit = hashlib.sha1(repr((repository, files)).encode()).hexdigest()
        self.revisions.setdefault(repository, {}).update({branch: (commit, files), commit: (commit, files)})
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        if self.server.limit and (headers := self.server.limit((self.command, self.path))):
            self.body()
            return self._fail(429, "", headers)
        if not (found := _API.fullmatch(url.path) or _FILE.fullmatch(url.path)):
            return self._fail(404, "")
        repository, action, revision, path = (unquote(each or "") for each in found.groups())
        if repository not in self.server.revisions:
            return self._fail(404, "RepoNotFound")
        if (revision or "main") not in self.server.revisions[repository]:
            return self._fail(404, "RevisionNotFound")
        commit, files = self.server.revisions[repository][revision or "main"]
        if action == "resolve":
            token = self.headers.get("Authorization", "").removeprefix("Bearer ")
            barred = repository in self.server.gated and token not in self.server.tokens
            return self._fail(403, "GatedRepo") if barred else self._file(commit, files, path)
        if action == "tree":
            return self._tree(files, path, "recursive=true" in url.query.lower())
        if action == "paths-info":
            asked = parse_qs(self.body().decode())["paths"]
            return self._json([entry for entry in _entries(files) if entry["path"] in asked])
        return self._json({"id": repository, "sha": commit, "siblings": [{"rfilename": path} for path in files]})

    do_HEAD = do_POST = do_GET

    def do_PUT(self):
        content = self.body()
        self.server.uploads[hashlib.sha256(content).hexdigest()] = content
        self._json({})

    def answer_lfs_batch(self, asked):
        action = {"actions": {"upload": {"href": f"{self.server.url}/lfs"}}}
        self._json({"objects": [each | action for each in asked["objects"]]})

    def content_of(self, added):
        """Return the bytes of a commit's file, which came by LFS or within the commit."""
        return self.server.uploads.get(added.get("oid")) or base64.b64decode(added["content"])

    def body(self):
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def _tree(self, files, folder, recursive):
        prefix = f"{folder}/" if folder else ""
        inside = [entry for entry in _entries(files) if entry["path"].startswith(prefix)]
        if not inside:
            return self._fail(404, "EntryNotFound")
        return self._json([entry for entry in inside if recursive or "/" not in entry["path"].removeprefix(prefix)])

    def _file(self, commit, files, path):
        if path not in files:
            return self._fail(404, "EntryNotFound", {"X-Repo-Commit": commit})
        if path in self.server.refused:
            return self._fail(400, "")
        content, status = files[path], 200
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(content).hexdigest()}"', "Accept-Ranges": "bytes"}
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            first, last = int(wanted[1]), min(int(wanted[2] or len(content)), len(content) - 1)
            headers["Content-Range"] = f"bytes {first}-{last}/{len(content)}"
            content, status = content[first : last + 1], 206
        if self.command == "GET" and self.server.cuts:
            headers["Content-Length"], content = len(content), content[: self.server.cuts.pop(0)]
        if self.command == "GET":
            self.server.downloads.append((path, len(content)))
        return self._send(status, content, headers)

    def _json(self, value):
        self._send(200, json.dumps(value).encode(), {"Content-Type": "application/json"})

    def _fail(self, status, code, headers=None):
        self._send(status, b"", {"X-Error-Code": code, **(headers or {})})

    def _send(self, status, content, headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *arguments):
        """Keeps the requests out of the tests' output."""


def _entries(files):
    folders = {path[: slash.start()] for path in files for slash in re.finditer("/", path)}
    return [
        *({"type": "directory", "path": folder, "oid": "0" * 40} for folder in sorted(folders)),
        *({"type": "file", "path": path, "size": len(files[path]), "oid": "0" * 40} for path in sorted(files)),
    ]
