"""Servers of the Open Inference Protocol, with the habits of Triton and KServe."""

import json
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import cli, serving

import fedseal
from fedseal import CannotCheck
from fedseal.suspects import connection

JSON_LENGTH = "Inference-Header-Content-Length"
TYPES = {"FP16": np.float16, "FP32": np.float32}


@contextmanager
def server(outputs, takes="FP32", gives="FP32", metadata=200, most=99, errors=()):
    """`outputs` maps images to named tensors. `errors` are the first replies to be sent."""
    errors = iter(errors)

    class Handler(BaseHTTPRequestHandler):
        def send(self, status, content, headers=(), data=b""):
            head = json.dumps(content).encode()
            self.send_response(status)
            for header in [*headers, *[(JSON_LENGTH, len(head))] * bool(data)]:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(head + data)

        def do_GET(self):
            given = {"name": "input", "datatype": takes, "shape": [-1, 1, 12, 12]}
            self.send(metadata, {"inputs": [given], "outputs": [{"datatype": gives}]})

        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            end = int(self.headers.get(JSON_LENGTH, len(body)))
            request = json.loads(body[:end])
            (given,), binary = request["inputs"], "parameters" in request
            if error := next(errors, None):
                return self.send(*error)
            if given["datatype"] != takes or ("FP16" in (takes, gives) and not binary):
                return self.send(400, {"error": "Receiving FP16 data via JSON is not supported."})
            if given["shape"][0] > most:
                return self.send(500, {"error": "RuntimeError : out of memory"})
            values = np.frombuffer(body[end:], TYPES[takes]) if binary else given["data"]
            images = torch.tensor(values).float().view(given["shape"])
            arrays = {name: t.numpy().astype(TYPES[gives]) for name, t in outputs(images).items()}
            listed = [
                {"name": name, "shape": array.shape, "datatype": gives}
                | {"parameters": {"binary_data_size": array.nbytes} if binary else None}
                | ({} if binary else {"data": array.ravel().tolist()})
                for name, array in arrays.items()
            ]
            data = b"".join(array.tobytes() for array in arrays.values()) if binary else b""
            return self.send(200, {"outputs": listed}, data=data)

    with serving(Handler) as url:
        yield f"{url}/v2/models/own"


def scores(model):
    return lambda images: {"scores": model(images)}


def scores_second(model):
    return lambda images: {"features": images.flatten(1)[:, :10], "scores": model(images)}


@pytest.mark.parametrize(
    ("outputs", "options"),
    [
        (scores_second, {}),
        (lambda model: lambda images: {"scores": model(images).T}, {}),
        (lambda model: lambda images: {"scores": model(images / 255)}, {}),
        (scores, {"takes": "FP16"}),
        (scores_second, {"gives": "FP16"}),
        (scores, {"most": 3}),
        (scores, {"metadata": 400}),
        (scores, {"metadata": 400, "gives": "FP16"}),
    ],
)
def test_a_marked_model_is_verified_and_no_other(challenged, outputs, options):
    own, model = challenged()
    with server(outputs(model), **options) as url:
        assert fedseal.verify(url, own).match_rate == 1
        assert not fedseal.verify(url, challenged(2)[0])


def test_retry_after_is_obeyed_within_a_limit(challenged, monkeypatch):
    (own, model), pauses = challenged(), []
    clock = SimpleNamespace(sleep=pauses.append, monotonic=connection.time.monotonic)
    monkeypatch.setattr(connection, "time", clock)
    date = format_datetime(datetime.now(UTC) + timedelta(seconds=110), usegmt=True)
    busy = [(429, {}, [("Retry-After", value)]) for value in ("7", date, "soon")]
    with server(scores(model), errors=busy) as url:
        assert fedseal.verify(url, own)
    assert pauses[0] == 7 and 10 < pauses[1] <= 110 and pauses[2:] == [0]
    with server(scores(model), errors=[(503, {}, [("Retry-After", "3600")])]) as url:
        with pytest.raises(CannotCheck, match="3600 s"):
            fedseal.verify(url, own)
        assert len(pauses) == 3


@pytest.mark.parametrize("status", [200, 404])
def test_the_replys_error_is_shown_without_secrets_or_control_codes(
    challenged, monkeypatch, status
):
    monkeypatch.setenv("FEDSEAL_TOKEN", "t0ken")
    said = {"error": "Model is not ready\x1b[2J for t0ken, k3y"}
    with server(None, errors=[(status, said)]) as url, pytest.raises(CannotCheck) as raised:
        fedseal.verify(f"{url}?key=k3y", challenged()[0])
    assert 'It said: "Model is not ready [2J for ***, ***"' in str(raised.value)


@pytest.mark.parametrize(
    "url",
    [
        "user:hunter2@127.0.0.1/v2/models/own",
        "user:hunter2@127.0.0.1:8000",
        "//user:hunter2@127.0.0.1/v2/models/own",
        "htps://user:hunter2@127.0.0.1/v2/models/own",
        " http://user:hunter2@127.0.0.1/v2/models/own",
        "127.0.0.1/v2/models/own?key=hunter2",
        "http://127.0.0.1:1/hunter2@127.0.0.1/v2/models/own",
    ],
)
def test_a_mistyped_url_never_shows_its_password(challenged, tmp_path, url):
    challenged()[0].save(tmp_path / "own.key")
    result = cli("verify", url, "--key", tmp_path / "own.key", "--json")
    assert result.exit_code == 2 and "URL" in result.output and "hunter2" not in result.output
