"""Suspects that can only be questioned: a function, an ONNX file, and an HTTP endpoint."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler

import pytest
import torch
from support import cli, key, model_of, serving

import fedseal
from fedseal import CannotCheck
from fedseal.suspects import connection

MODELS = [("client-0.safetensors", True), ("models/undefended.safetensors", False)]
TOKEN = "very-secret-token"


@pytest.fixture(autouse=True)
def _token(monkeypatch):
    monkeypatch.setenv("FEDSEAL_TOKEN", TOKEN)


@pytest.mark.parametrize(("file", "verifies"), MODELS)
def test_a_function_that_gives_scores_or_labels(sanitizer, file, verifies):
    model = model_of(sanitizer, file)
    for function in (lambda x: model(x).numpy(), lambda x: model(x).argmax(1).tolist()):
        assert fedseal.verify(function, key(sanitizer)).verified == verifies


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: 1 / 0, "ZeroDivisionError"),
        (lambda x: torch.full((len(x), 10), torch.nan), "NaN"),
        (lambda x: torch.ones(len(x), 7), "7 scores"),
        (lambda x: ["shirt"] * len(x), "did not answer"),
    ],
)
def test_a_function_that_fails(sanitizer, function, message):
    with pytest.raises(CannotCheck, match=message):
        fedseal.verify(function, key(sanitizer))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("file", "verifies"), MODELS)
def test_an_onnx_file_with_a_fixed_batch(sanitizer, tmp_path, file, verifies):
    exported = tmp_path / "model.onnx"
    torch.onnx.export(model_of(sanitizer, file), torch.rand(5, 1, 28, 28), exported, dynamo=False)
    assert fedseal.verify(exported, key(sanitizer)).verified == verifies
    exported.write_bytes(exported.read_bytes()[:1000])
    with pytest.raises(CannotCheck, match="truncated"):
        fedseal.verify(exported, key(sanitizer))


@contextmanager
def inference_server(model, most=1000, failures=(), reply=None, stall=None):
    """Gives labels alone, for at most `most` images at once, after the statuses in `failures`."""
    failures, batches = iter(failures), []

    class Handler(BaseHTTPRequestHandler):
        def send(self, status, content):
            self.send_response(
                status if self.headers["Authorization"] == f"Bearer {TOKEN}" else 401
            )
            self.end_headers()
            self.wfile.write(
                content if isinstance(content, bytes) else json.dumps(content).encode()
            )

        def do_GET(self):
            self.send(200, {"inputs": [{"name": "x", "datatype": "FP32", "shape": [-1, 784]}]})

        def do_POST(self):
            (given,) = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["inputs"]
            batches.append(given["shape"][0])
            if stall:
                return stall.wait()
            if self.path != "/v2/models/own/infer" or given["name"] != "x" or batches[-1] > most:
                return self.send(400, {"error": "bad request"})
            labels = model(torch.tensor(given["data"]).view(given["shape"])).argmax(1).tolist()
            return self.send(next(failures, 200), reply or {"outputs": [{"data": labels}]})

    with serving(Handler) as url:
        yield f"{url}/v2/models/own", batches


@pytest.mark.parametrize(("file", "verifies"), MODELS)
def test_an_endpoint_that_is_busy_at_first_and_takes_small_batches(sanitizer, file, verifies):
    with inference_server(model_of(sanitizer, file), 8, [503, 429]) as (url, batches):
        assert fedseal.verify(f"{url}/infer", key(sanitizer)).verified == verifies
    assert batches[:2] == [32, 8]


@pytest.mark.parametrize(
    ("options", "message", "requests"),
    [
        ({"failures": [500] * 99}, "HTTP 500", 7),
        ({"reply": b"<html>"}, "not JSON", 1),
        ({"reply": {"outputs": []}}, "no outputs", 1),
        ({"reply": {"outputs": [{"data": [1, 2, 3]}]}}, "did not answer 32 inputs", 1),
        ({"reply": b" " * 5000}, "past the limit", 1),
    ],
)
def test_a_failing_endpoint_could_not_be_checked(
    sanitizer, monkeypatch, options, message, requests
):
    monkeypatch.setattr(connection, "MAX_REPLY_BYTES", 4000)
    with inference_server(model_of(sanitizer), **options) as (url, batches):
        with pytest.raises(CannotCheck, match=message):
            fedseal.verify(url, key(sanitizer))
        assert len(batches) == requests


def test_an_endpoint_that_hangs(sanitizer):
    stall = threading.Event()
    with inference_server(None, stall=stall) as (url, _):
        with pytest.raises(CannotCheck, match="timed out"):
            fedseal.verify(url, key(sanitizer), timeout=0.3)
        stall.set()


def test_credentials_reach_no_output(sanitizer, tmp_path, monkeypatch):
    report = tmp_path / "report.txt"
    with inference_server(model_of(sanitizer)) as (url, _):
        good = cli("verify", url, "--key", key(sanitizer), "--json", "--report", report)
        monkeypatch.setenv("FEDSEAL_TOKEN", f"wrong-{TOKEN}")
        bad = cli("verify", f"{url}?key={TOKEN}", "--key", key(sanitizer))
    assert (good.exit_code, bad.exit_code) == (0, 2) and "FEDSEAL_TOKEN" in bad.output
    assert TOKEN not in good.output + bad.output + report.read_text()
