"""A server on loopback that stands in for the Hub, and counts the bytes that it serves."""

import hashlib
import json
import os
import re
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

from huggingface_hub import constants
from support import serving

PAGE = 3


@dataclass
class Published:
    commits: dict[str, dict[str, Path]] = field(default_factory=dict)
    tags: list[str] = field(default_factory=list)
    token: str | None = None
    """The one that opens a gated repository."""


class Hub:
    def __init__(self):
        self.repositories, self.requests, self.tokens_seen = {}, [], set()
        self.bytes_served = 0
        self.serves_ranges = True
        self.interfere = lambda path: None
        """It may return a status and headers, which are then the answer."""
        self.headers = {}

    def publish(self, name, source, *, base=None, relation="finetune", token=None):
        """Pushes a file, or a folder's files, and returns the commit."""
        source = Path(source)
        root, found = (source, source.rglob("*")) if source.is_dir() else (source.parent, [source])
        repository = self.repositories.setdefault(name, Published(token=token))
        commit = hashlib.sha1(f"{name} {len(repository.commits)}".encode()).hexdigest()
        files = {file.relative_to(root).as_posix(): file for file in found if file.is_file()}
        repository.commits[commit] = files
        repository.tags = [f"base_model:{relation}:{base}"] if base else []
        return commit


class _Handler(BaseHTTPRequestHandler):
    hub: Hub

    def do_GET(self):
        url = urlsplit(self.path)
        path, query = unquote(url.path), dict(parse_qsl(url.query))
        self.hub.requests.append((path, self.headers["Range"]))
        self.hub.tokens_seen.add(self.headers["Authorization"])
        if answer := self.hub.interfere(path):
            return self._send(*answer)
        if path == "/api/models":
            named = self.hub.repositories.items()
            return self._page([{"id": n} for n, r in named if query["filter"] in r.tags], query)
        route = r"(?:/api/models|/storage)?/([^/]+/[^/]+)/(revision|tree|resolve)/([^/]+)/?(.*)"
        name, kind, revision, file = re.fullmatch(route, path).groups()
        if not (repository := self.hub.repositories.get(name)):
            return self._send(401, {"X-Error-Code": "RepoNotFound"})
        commit = list(repository.commits)[-1] if revision == "main" else revision
        if (files := repository.commits.get(commit)) is None:
            return self._send(404, {"X-Error-Code": "RevisionNotFound"})
        if kind == "revision":
            return self._send(200, {}, json.dumps({"id": name, "sha": commit}).encode())
        if kind == "tree":
            tree = [{"type": "file", "path": n, "size": f.stat().st_size} for n, f in files.items()]
            return self._page(tree, query)
        if repository.token and self.headers["Authorization"] != f"Bearer {repository.token}":
            return self._send(401, {"X-Error-Code": "GatedRepo"})
        if file not in files:
            return self._send(404, {"X-Error-Code": "EntryNotFound"})
        if self.command == "GET" and not path.startswith("/storage"):
            return self._send(302, {"Location": f"/storage{url.path}"})
        return self._file(files[file], commit)

    do_HEAD = do_GET

    def _page(self, items, query):
        start = int(query.get("cursor", 0))
        following = urlencode(query | {"cursor": start + PAGE})
        link = f"<http://127.0.0.1:{self.server.server_port}{urlsplit(self.path).path}?{following}>"
        headers = {"Link": f'{link}; rel="next"'} if start + PAGE < len(items) else {}
        self._send(200, headers, json.dumps(items[start : start + PAGE]).encode())

    def _file(self, file, commit):
        size = file.stat().st_size
        etag = hashlib.sha1(f"{commit} {file}".encode()).hexdigest()
        status, start, end, headers = 200, 0, size, {"X-Repo-Commit": commit, "ETag": f'"{etag}"'}
        if self.hub.serves_ranges and (span := self.headers["Range"]):
            first, last = span.removeprefix("bytes=").split("-")
            status, start, end = 206, int(first), int(last or size - 1) + 1
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"
        self._begin(status, headers, end - start)
        with file.open("rb") as content, suppress(ConnectionError):
            content.seek(start)
            while self.command == "GET" and (left := end - content.tell()):
                self._write(content.read(min(left, 1 << 20)))

    def _send(self, status, headers, body=b""):
        self._begin(status, headers, len(body))
        self._write(body)

    def _begin(self, status, headers, length):
        self.send_response(status)
        for name, value in (self.hub.headers | headers | {"Content-Length": length}).items():
            self.send_header(name, str(value))
        self.end_headers()

    def _write(self, content):
        self.hub.bytes_served += len(content)
        self.wfile.write(content)


@contextmanager
def standing_in():
    """This process and its children use the server, an empty cache, and no token."""
    hub = Hub()
    with serving(type("Handler", (_Handler,), {"hub": hub})) as url, TemporaryDirectory() as home:
        cache = f"{home}/hub"
        variables = {"HF_ENDPOINT": url, "HF_HOME": home, "HF_HUB_CACHE": cache, "HF_TOKEN": ""}
        with (
            patch.dict(os.environ, variables),
            patch.multiple(constants, HF_HUB_CACHE=cache, HF_TOKEN_PATH=f"{home}/token"),
        ):
            yield hub
