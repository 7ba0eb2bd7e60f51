"""A suspect behind the Open Inference Protocol (KServe v2), as Triton and MLServer speak it."""

import json
import os
import re
import time
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from fedseal.errors import CannotCheck
from fedseal.evidence.suspects.answers import BATCH, Signature, declared, needs_extra

TOKEN_VARIABLE = "FEDSEAL_TOKEN"
MAX_REPLY_BYTES = 32 << 20
_PAUSES = (0.25, 1.0, 3.0)
_WORTH_RETRYING = (408, 429, 500, 502, 503, 504)
_MAY_BE_TOO_MANY = (400, 413)
_TYPES = {"FP32": np.float32, "FP16": np.float16, "FP64": np.float64, "UINT8": np.uint8}


class _Refused(CannotCheck):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Endpoint:
    def __init__(self, url: str, timeout: float) -> None:
        self._httpx, self._timeout, self._batch = needs_extra("httpx"), timeout, BATCH
        try:
            parsed = self._httpx.URL(url)
        except self._httpx.InvalidURL:
            raise CannotCheck("The suspect's URL is malformed.") from None
        self._url = parsed.copy_with(path=parsed.path.rstrip("/").removesuffix("/infer"))
        # A URL's user part and query may hold credentials.
        self.name = str(self._url.copy_with(userinfo=b"", query=None, fragment=None))
        if not re.search("/models/[^/]+", self._url.path):
            raise CannotCheck(f"{self.name} names no model. Write it as .../v2/models/NAME.")
        token = os.environ.get(TOKEN_VARIABLE, "").strip()
        if not (token.isascii() and token.isprintable()):
            raise CannotCheck(f"{TOKEN_VARIABLE} holds characters that no header can carry.")
        self._trust = self._httpx.create_ssl_context()  # slow to load, so not once a request
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}

    def ask(self, images: Tensor, classes: int) -> Tensor:
        name, datatype, signature = self._input
        while True:
            try:
                return signature.ask(
                    lambda batch: self._infer(name, datatype, batch), images, classes, self._batch
                )
            except _Refused as refusal:
                # The protocol has no way to state a largest batch.
                if refusal.status not in _MAY_BE_TOO_MANY or self._batch == 1:
                    raise
                self._batch = max(1, self._batch // 4)

    @cached_property
    def _input(self) -> tuple[str, str, Signature]:
        """From the model's metadata, which a server need not fill in."""
        try:
            (given,) = self._request("GET", self._url)["inputs"]
            datatype = given["datatype"]
            return given["name"], datatype, Signature(declared(given["shape"]), _TYPES[datatype])
        except _Refused as refusal:
            if refusal.status not in (404, 405):
                raise
        except (KeyError, TypeError, ValueError):
            pass
        return "input", "FP32", Signature([None] * 4, np.float32)

    def _infer(self, name: str, datatype: str, batch: np.ndarray) -> Any:
        tensor = {"name": name, "shape": batch.shape, "datatype": datatype}
        body = {"inputs": [tensor | {"data": batch.ravel().tolist()}]}
        reply = self._request("POST", self._url.copy_with(path=f"{self._url.path}/infer"), body)
        try:
            return reply["outputs"][0]["data"]
        except (KeyError, IndexError, TypeError):
            raise CannotCheck(f"The reply of {self.name} holds no outputs.") from None

    def _request(self, method: str, url: Any, body: Any = None) -> Any:
        # Neither a library's message nor the server's is quoted: either may repeat the token.
        for pause in (*_PAUSES, None):
            try:
                status, content = self._exchange(method, url, body)
            except (self._httpx.TimeoutException, TimeoutError):
                raise CannotCheck(f"{self.name} timed out after {self._timeout:g} s.") from None
            except self._httpx.HTTPError as error:
                status, cause = 0, f"could not be reached ({type(error).__name__})"
            else:
                cause = f"answered HTTP {status}"
            if pause is None or status not in (0, *_WORTH_RETRYING):
                break
            time.sleep(pause)
        if status != 200:
            remedy = f" Set {TOKEN_VARIABLE} to a valid token." if status in (401, 403) else ""
            raise _Refused(f"{self.name} {cause}.{remedy}", status)
        try:
            return json.loads(content)
        except (ValueError, RecursionError):
            raise CannotCheck(f"The reply of {self.name} is not JSON.") from None

    def _exchange(self, method: str, url: Any, body: Any) -> tuple[int, bytearray]:
        deadline, content = time.monotonic() + self._timeout, bytearray()
        options = {"json": body, "headers": self._headers, "timeout": self._timeout}
        with self._httpx.stream(method, url, verify=self._trust, **options) as response:
            for chunk in response.iter_bytes():
                content += chunk
                if len(content) > MAX_REPLY_BYTES:
                    raise CannotCheck(
                        f"The reply of {self.name} is past the limit of {MAX_REPLY_BYTES >> 20} MB."
                    )
                if time.monotonic() > deadline:
                    raise TimeoutError
            return response.status_code, content
