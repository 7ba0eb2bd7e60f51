"""The one request to a timestamp authority. It never carries a suspect's token."""

import base64
import time
from http.client import HTTPException
from urllib import request
from urllib.parse import unquote, urlsplit

from fedseal.errors import FedsealError
from fedseal.registry.entries import MAX_STAMP_BYTES
from fedseal.suspects.credentials import is_loopback, require_private_route


def post_to_authority(url: str, query: bytes, timeout: float) -> bytes:
    """The reply's body. Redirections are not followed, and no error repeats a password."""
    try:
        parts = urlsplit(url.strip())
        _ = parts.port  # raises if it is no number
    except ValueError:
        parts = urlsplit("")
    if parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.path:
        raise FedsealError(
            "The authority's URL must begin with https:// or http://, and a password in it must "
            "be percent-encoded."
        )
    login, _, host = parts.netloc.rpartition("@")
    headers = {"Content-Type": "application/timestamp-query"}
    if login:
        require_private_route(parts.scheme, parts.hostname, "the URL's user and password")
        headers["Authorization"] = f"Basic {base64.b64encode(unquote(login).encode()).decode()}"
    opener = request.OpenerDirector()
    proxies = request.ProxyHandler({} if is_loopback(parts.hostname) else None)
    for handler in (proxies, request.HTTPHandler(), request.HTTPSHandler()):
        opener.add_handler(handler)
    asked = request.Request(parts._replace(netloc=host).geturl(), query, headers)
    subject, content, deadline = f"The authority at {host}", b"", time.monotonic() + timeout
    try:
        with opener.open(asked, timeout=timeout) as reply:
            if reply.status != 200:
                raise FedsealError(f"{subject} answered HTTP {reply.status}.")
            while chunk := reply.read1(MAX_STAMP_BYTES):
                if len(content := content + chunk) > MAX_STAMP_BYTES:
                    raise FedsealError(f"{subject} sent more than {MAX_STAMP_BYTES >> 10} kB.")
                if time.monotonic() > deadline:
                    raise TimeoutError("timed out")
    except OSError as error:
        raise FedsealError(
            f"{subject} gave no answer: {getattr(error, 'reason', error)}."
        ) from None
    except (HTTPException, ValueError) as error:  # their messages may quote the URL
        raise FedsealError(f"{subject} gave no answer ({type(error).__name__}).") from None
    return content
