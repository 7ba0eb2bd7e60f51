"""A token or a password never travels where others could read it."""

import os
import socket
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler

import httpx
import pytest
from support import serving

from fedseal import FedsealError
from fedseal.registry.authority import post_to_authority
from fedseal.suspects.connection import Connection
from fedseal.suspects.credentials import is_loopback
from fedseal.suspects.opening import open_suspect


@pytest.fixture(autouse=True)
def _plain_environment(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.delenv("FEDSEAL_TOKEN", raising=False)


@pytest.fixture
def mocked(monkeypatch):
    """The requests that httpx was given. Nothing can connect, or look up a name."""
    requests = []

    def answer(_, request):
        requests.append(request)
        return httpx.Response(200, json={})

    def forbidden(*_, **__):
        pytest.fail("The network was used.")

    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", answer)
    for name in ("getaddrinfo", "gethostbyname", "create_connection"):
        monkeypatch.setattr(socket, name, forbidden)
    monkeypatch.setattr(socket.socket, "connect", forbidden)
    return requests


@contextmanager
def recording(status=200, location=""):
    """A server on loopback, and the Authorization header of each request that it got."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            seen.append(self.headers["Authorization"])
            self.send_response(status)
            self.send_header("Location", location)
            self.end_headers()
            self.wfile.write(b"{}")

    with serving(Handler) as url:
        yield url, seen


@pytest.mark.parametrize(
    ("host", "expected"),
    [
        *[(host, True) for host in ("localhost", "127.0.0.1", "127.8.9.1", "::1")],
        *[(host, False) for host in ("localhost.invalid", "127.0.0.1.invalid", "192.0.2.1", "")],
    ],
)
def test_loopback_is_known_by_its_text(mocked, host, expected):
    assert is_loopback(host) == expected


@pytest.mark.parametrize(
    ("url", "token"),
    [
        ("http://suspect.invalid/v2/models/own", "hunter2"),
        ("HTTP://suspect.invalid:443/v2/models/own", "hunter2"),
        ("http://localhost@suspect.invalid/v2/models/own", "hunter2"),
        ("http://me:hunter2@suspect.invalid/v2/models/own", ""),
        ("http://suspect.invalid/v2/models/own?api_key=hunter2", ""),
    ],
)
def test_credentials_over_plain_http_are_refused_before_any_request(
    mocked, monkeypatch, url, token
):
    monkeypatch.setenv("FEDSEAL_TOKEN", token)
    with pytest.raises(FedsealError, match=r"unencrypted.*https://") as raised:
        open_suspect(url)
    assert "hunter2" not in str(raised.value) and not mocked


def test_an_authoritys_password_is_not_sent_over_plain_http(mocked):
    with pytest.raises(FedsealError, match="unencrypted") as raised:
        post_to_authority("http://me:hunter2@authority.invalid/tsr", b"query", 5)
    assert "hunter2" not in str(raised.value)


def test_plain_http_works_without_credentials_and_https_with_them(mocked, monkeypatch):
    Connection("http://suspect.invalid/v1?version=2", 5).request("GET")
    monkeypatch.setenv("FEDSEAL_TOKEN", "hunter2")
    Connection("https://suspect.invalid/v1", 5).request("GET")
    assert [request.headers.get("Authorization") for request in mocked] == [None, "Bearer hunter2"]


@pytest.mark.parametrize("variable", ["http_proxy", "HTTP_PROXY", "all_proxy"])
def test_a_proxy_never_sees_what_goes_to_loopback(monkeypatch, variable):
    monkeypatch.setenv("FEDSEAL_TOKEN", "hunter2")
    with recording() as (proxy, proxied), recording() as (url, seen):
        monkeypatch.setenv(variable, proxy)
        Connection(url, 5).request("POST", body={})
        post_to_authority(url.replace("//", "//me:hunter2@"), b"query", 5)
    assert not proxied and [header.split()[0] for header in seen] == ["Bearer", "Basic"]


@pytest.mark.parametrize("status", [301, 302, 307, 308])
def test_the_token_follows_no_redirection(monkeypatch, status):
    monkeypatch.setenv("FEDSEAL_TOKEN", "hunter2")
    with recording() as (elsewhere, followed), recording(status, elsewhere) as (url, seen):
        with pytest.raises(FedsealError, match="Redirections are not followed"):
            Connection(url, 5).request("POST", body={})
        assert seen == ["Bearer hunter2"] and not followed
