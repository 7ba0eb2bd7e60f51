"""Requests to the Hub, within its rate limits. No error quotes a token or a signed URL."""

import json
import logging
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

from fedseal.errors import CannotCheck, needs_extra
from fedseal.suspects.credentials import require_private_route
from fedseal.suspects.hub.address import Address

_ATTEMPTS = 5
_LONGEST_WAIT = 900
"""In seconds. The Hub counts requests in windows of five minutes."""
_PASSING_FAULTS = (408, 429, 500, 502, 503, 504)
_MAX_PAGE_BYTES = 32 << 20
_MAX_PAGES = 200
_CAUSES = {
    "GatedRepo": "is gated. Ask for access on its page, and put your token into HF_TOKEN",
    "RevisionNotFound": "names a revision that the repository does not have",
    "EntryNotFound": "names a file that the repository does not have",
}
_MISSING = "does not exist, or is private. A private one needs a valid token in HF_TOKEN"
log = logging.getLogger("fedseal")


class RateLimited(CannotCheck):
    """The Hub wants a longer pause than is worth waiting for, whichever repository is asked."""


class NotByRanges(CannotCheck):
    """A model cannot be read in small parts, though it may be read once it is downloaded."""


class HubClient:
    """It has `huggingface_hub`'s endpoint, token, proxies and cache."""

    def __init__(self, timeout: float = 30) -> None:
        self._hub = needs_extra("huggingface_hub", "hub")
        self._utils = needs_extra("huggingface_hub.utils", "hub")
        if not hasattr(self._utils, "parse_ratelimit_headers"):  # transformers 4 brings such a one
            raise CannotCheck(
                "hf:// needs huggingface_hub 1.2 or later. Install fedseal's `hub` extra, or "
                "download the model and give its folder."
            )
        self._endpoint = (os.environ.get("HF_ENDPOINT") or self._hub.constants.ENDPOINT).rstrip("/")
        self._headers = self._utils.build_hf_headers(library_name="fedseal")
        self._timeout, self._paused_until = timeout, 0.0
        if "authorization" in self._headers:
            url = urlsplit(self._endpoint)
            require_private_route(url.scheme, url.hostname or "", "your Hugging Face token")

    @property
    def cache(self) -> Path:
        return Path(self._hub.constants.HF_HUB_CACHE)

    def pages(self, route: str, query: str, subject: object) -> Iterator[Any]:
        """The JSON of each page of an answer of the API."""
        for _ in range(_MAX_PAGES):
            url = f"{self._endpoint}/api/{route}?{query}".removesuffix("?")
            response, content = self._get(url, {}, _MAX_PAGE_BYTES, subject)
            try:
                page = json.loads(content)
            except (ValueError, RecursionError):
                raise not_the_hub(subject) from None
            yield page
            if "next" not in response.links:
                return
            # Only the query is followed, so that the token goes to no other host.
            query = urlsplit(response.links["next"]["url"]).query
        raise CannotCheck(f"The Hub's list for {subject} runs past {_MAX_PAGES} pages.")

    def read(self, file: Address, start: int, length: int, size: int) -> bytes:
        """A range of a file that has `size` bytes."""
        url = f"{self._endpoint}/{file.repository}/resolve/{file.revision}/{quote(file.path)}"
        span = f"{start}-{start + length - 1}"
        headers = {"Range": f"bytes={span}", "Accept-Encoding": "identity"}
        response, content = self._get(url, headers, length, file)
        is_the_range = response.headers.get("Content-Range", "").startswith(f"bytes {span}/")
        if len(content) != length or not (is_the_range or length == size):
            raise NotByRanges(f"The server did not send the range of {file} that was asked for.")
        return content

    def download(self, file: Address, cache: Path) -> Path:
        """A file that is in the cache already costs no request."""
        self._pause()
        try:
            path = self._hub.hf_hub_download(
                file.repository,
                file.path,
                revision=file.revision,
                endpoint=self._endpoint,
                cache_dir=cache,
                library_name="fedseal",
            )
        except Exception as error:
            raise _failure(error, file) from None
        return Path(path)

    def _get(
        self, url: str, headers: Mapping[str, str], limit: int, subject: object
    ) -> tuple[Any, bytes]:
        """The body is cut just past the limit, because a server may ignore a range."""
        for attempt in range(1, _ATTEMPTS + 1):
            self._pause()
            try:
                with self._hub.get_session().stream(
                    "GET", url, headers={**self._headers, **headers}, timeout=self._timeout
                ) as response:
                    for hop in (*response.history, response):  # the Hub redirects to its storage
                        self._note_limits(hop.headers)
                    if response.is_success:
                        return response, self._body(response, limit)
            except Exception as error:  # a connection fails in many ways
                failure = _failure(error, subject)
            else:
                failure = _refusal(response, subject)
                if response.status_code not in _PASSING_FAULTS:
                    break
            self._pause_for(2**attempt / 4)
        raise failure

    def _body(self, response: Any, limit: int) -> bytes:
        content = bytearray()
        for chunk in response.iter_bytes():
            content += chunk
            if len(content) > limit:
                break
        return bytes(content)

    def _note_limits(self, headers: Mapping[str, str]) -> None:
        limit = self._utils.parse_ratelimit_headers(headers)
        if limit and limit.remaining == 0:
            self._pause_for(limit.reset_in_seconds + 1)
        after = headers.get("Retry-After", "")
        with suppress(ValueError):
            is_seconds = after.isdigit()
            self._pause_for(
                int(after) if is_seconds else parsedate_to_datetime(after).timestamp() - time.time()
            )

    def _pause_for(self, seconds: float) -> None:
        self._paused_until = max(self._paused_until, time.monotonic() + seconds)

    def _pause(self) -> None:
        seconds = self._paused_until - time.monotonic()
        if seconds > _LONGEST_WAIT:
            raise RateLimited(f"The Hub's rate limit lasts {seconds / 60:.0f} more minutes.")
        if seconds > 5:
            log.info("Waiting %.0f s for the Hub's rate limit. HF_TOKEN raises it.", seconds)
        if seconds > 0:
            time.sleep(seconds)
        self._paused_until = 0.0


def not_the_hub(subject: object) -> CannotCheck:
    return CannotCheck(f"The answer about {subject} is not the Hub's. Check HF_ENDPOINT.")


def _failure(error: Exception, subject: object) -> CannotCheck:
    """The libraries' messages can quote headers and signed URLs, so only their kind is kept."""
    for one in (error, error.__cause__):
        if (response := getattr(one, "response", None)) is not None:
            return _refusal(response, subject)
    cause = getattr(error, "strerror", None) or type(error).__name__
    return CannotCheck(f"Cannot fetch {subject} from the Hub ({cause}).")


def _refusal(response: Any, subject: object) -> CannotCheck:
    status = response.status_code
    if status == 429:
        return RateLimited("The Hub keeps refusing requests as too many. HF_TOKEN allows more.")
    if cause := _CAUSES.get(response.headers.get("X-Error-Code")):
        return CannotCheck(f"{subject} {cause}.")
    if status in (401, 404):
        return CannotCheck(f"{subject} {_MISSING}.")
    return CannotCheck(f"The Hub refused {subject} with the status {status}.")
