"""HTTP requests to a suspect, with a token, retries and limits. No error repeats a secret."""

import base64
import json
import logging
import os
import re
import time
from collections.abc import Container
from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import quote

from fedseal.errors import CannotCheck, needs_extra
from fedseal.suspects.credentials import is_loopback, require_private_route

log = logging.getLogger("fedseal")
TOKEN_VARIABLE = "FEDSEAL_TOKEN"
MAX_REPLY_BYTES = 32 << 20
MAX_PAUSE = 120
PAUSES = (0.25, 1.0, 3.0)
RATE_LIMIT_PAUSES = (1.0, 2.0, 4.0, 8.0, 15.0, 30.0, 60.0)
"""Most limits count requests by the minute, so these outlast two."""
_TOO_MANY_REQUESTS = 429
_WORTH_RETRYING = (0, 408, 500, 502, 503, 504)
_NOTICEABLE_PAUSE = 4
_SECRET_PARAMETER = re.compile("key|token|secret|pass|auth|sig|credential", re.IGNORECASE)


class Refused(CannotCheck):
    """A reply other than 200. The status is 0 when no reply came."""

    def __init__(self, message: str, status: int, said: str = "") -> None:
        super().__init__(message)
        self.status, self.said = status, said


@dataclass(frozen=True)
class Reply:
    """What a server sent back."""

    status: int
    headers: Any
    content: bytes


class Connection:
    """One server, at the address that the user gave. Redirections are not followed."""

    def __init__(self, url: str, timeout: float) -> None:
        self._httpx, self._timeout = needs_extra("httpx"), timeout
        try:
            self._url = self._httpx.URL(url)
        except self._httpx.InvalidURL:
            raise CannotCheck("The suspect's URL is malformed.") from None
        if "@" in self._url.path + self._url.fragment or not self._url.host:
            raise CannotCheck(
                "The suspect's URL is malformed. A password in it must be percent-encoded."
            )
        self.path: str = self._url.path.rstrip("/")
        # A URL's user part and query may hold credentials.
        self.name = str(self._url.copy_with(userinfo=b"", query=None, fragment=None))
        self._token = os.environ.get(TOKEN_VARIABLE, "").strip()
        if not (self._token.isascii() and self._token.isprintable()):
            raise CannotCheck(f"{TOKEN_VARIABLE} holds characters that no header can carry.")
        if credential := self._credential():
            require_private_route(self._url.scheme, self._url.host, credential)
        self._trust = self._httpx.create_ssl_context()  # slow to load, so not once a request

    def _credential(self) -> str | None:
        """What to call the secret that each request would carry, if there is one."""
        if self._token:
            return TOKEN_VARIABLE
        if self._url.userinfo:
            return "the URL's user and password"
        if any(_SECRET_PARAMETER.search(name) for name in self._url.params):
            return "the key in the URL's query"
        return None

    def request(self, method: str, path: str | None = None, body: Any = None) -> Any:
        """Sends `body` as JSON, and returns the reply's JSON."""
        return self.parsed(self.send(method, path, json=body).content)

    def parsed(self, content: bytes) -> Any:
        try:
            return json.loads(content)
        except (ValueError, RecursionError):
            raise CannotCheck(f"The reply of {self.name} is not JSON.") from None

    def send(
        self, method: str, path: str | None = None, no_retry: Container[int] = (), **options: Any
    ) -> Reply:
        """The reply, once its status is 200. The options are those of an httpx request."""
        url = self._url if path is None else self._url.copy_with(path=path)
        pauses = dict.fromkeys(_WORTH_RETRYING, iter(PAUSES))  # they share one series
        pauses[_TOO_MANY_REQUESTS] = iter(RATE_LIMIT_PAUSES)
        while True:
            try:
                reply = self._exchange(method, url, options)
            except (self._httpx.TimeoutException, TimeoutError):
                reply, cause = Reply(0, {}, b""), f"timed out after {self._timeout:g} s"
            except self._httpx.HTTPError as error:  # its message may repeat the token
                reply, cause = Reply(0, {}, b""), f"could not be reached ({type(error).__name__})"
            else:
                cause = f"answered HTTP {reply.status}"
            if reply.status == 200:
                return reply
            if reply.status in no_retry or reply.status not in pauses:
                break
            if (pause := next(pauses[reply.status], None)) is None:
                break
            if (asked := _retry_after(reply)) > MAX_PAUSE:
                cause += f", and asks to be left alone for {asked:.0f} s"
                break
            if (pause := max(pause, asked)) >= _NOTICEABLE_PAUSE:
                log.info("%s %s. Trying again in %.0f s.", self.name, cause, pause)
            time.sleep(pause)
        remedy = f" Set {TOKEN_VARIABLE} to a valid token." if reply.status in (401, 403) else ""
        said = "" if remedy else self.quoted_error(reply.content)  # it may quote part of the token
        if 300 <= reply.status < 400:
            remedy = " Redirections are not followed. Give the final URL, if you trust its host."
        raise Refused(f"{self.name} {cause}.{said}{remedy}", reply.status, said)

    def quoted_error(self, content: bytes) -> str:
        """A sentence with the reply's own error text, without any of our credentials."""
        try:
            reply = json.loads(content)
            said = reply.get("error") or reply["detail"]
            text = str(said["message"] if isinstance(said, dict) else said)[:10_000]
        except (ValueError, RecursionError, AttributeError, KeyError):
            return ""
        for secret in sorted(self._secrets(), key=len, reverse=True):
            text = text.replace(secret, "***")
        text = " ".join("".join(c if c.isprintable() else " " for c in text).split())
        return f' It said: "{text[:300]}".'

    def _secrets(self) -> set[str]:
        user, password = self._url.username, self._url.password
        found = {self._token, user, password, *(v for _, v in self._url.params.multi_items())}
        found |= {part.rpartition("=")[2] for part in self._url.query.decode().split("&")}
        if user or password:
            found.add(base64.b64encode(f"{user}:{password}".encode()).decode())
        return {form for secret in found if secret for form in (secret, quote(secret, safe=""))}

    def _exchange(self, method: str, url: Any, options: dict[str, Any]) -> Reply:
        deadline, content = time.monotonic() + self._timeout, bytearray()
        headers = {"Authorization": f"Bearer {self._token}"} if self._token else {}
        options = options | {"headers": headers | options.get("headers", {})}
        # A proxy would read plain HTTP, and its own loopback is another machine.
        options["trust_env"] = not is_loopback(url.host)
        with self._httpx.stream(
            method, url, verify=self._trust, timeout=self._timeout, **options
        ) as response:
            for chunk in response.iter_bytes():
                content += chunk
                if len(content) > MAX_REPLY_BYTES:
                    raise CannotCheck(
                        f"The reply of {self.name} is past the limit of {MAX_REPLY_BYTES >> 20} MB."
                    )
                if time.monotonic() > deadline:
                    raise TimeoutError
            return Reply(response.status_code, response.headers, bytes(content))


def _retry_after(reply: Reply) -> float:
    """The header gives seconds or a date."""
    value = reply.headers.get("Retry-After", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]*)?", value):
        return float(value)
    try:
        return (parsedate_to_datetime(value) - datetime.now(UTC)).total_seconds()
    except (ValueError, TypeError):
        return 0
