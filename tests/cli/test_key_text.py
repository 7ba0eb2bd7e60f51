"""A key's text, given where a file's name belongs, is never printed."""

import base64
import json
import traceback

import pytest
from support import ROOT, cli

import fedseal
from fedseal import FedsealError

RUN = ROOT / "tests/stored/v1/robwe"
MODEL, KEY = RUN / "models/global.safetensors", RUN / "keys/server.key"
TEXT = KEY.read_text()
SECRET = json.loads(TEXT)["secret"]
FORMS = {
    "as stored": TEXT,
    "on one line": json.dumps(json.loads(TEXT)),
    "without quotes": TEXT.replace('"', "").replace("\n", ""),
    "quoted again": json.dumps(TEXT),
    "base64": base64.b64encode(TEXT.encode()).decode(),
    "the secret alone": SECRET,
}
pytestmark = pytest.mark.parametrize("text", FORMS.values(), ids=FORMS)


def shows(output, text):
    return any(part in output for part in (SECRET[:12], SECRET[-12:], text[-40:].strip()))


def test_no_command_prints_it(text):
    for words in (
        ["verify", MODEL, "--key", text],
        ["verify", MODEL, "--key", *text.split()],
        ["verify", MODEL, f"--key={text}", "--json"],
        ["verify", text, "--key", KEY],
        *(
            ["verify", MODEL, "--key", KEY, f"--{n}", text]
            for n in ("registry", "report", "timeout")
        ),
        ["trace", MODEL, "--keys", text],
        ["judge", text, "--suspect", MODEL],
        ["run", text],
        [text],
    ):
        result = cli(*words)
        assert result.exit_code == 2 and "key's text" in result.output
        assert not shows(result.output, text)


def test_no_function_prints_it(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for call in (
        lambda: fedseal.verify(MODEL, text),
        lambda: fedseal.verify(MODEL, text.encode()),
        lambda: fedseal.verify(text, KEY),
        lambda: fedseal.verify(MODEL, KEY, registry=text),
        lambda: fedseal.verify(MODEL, KEY, base=text),
        lambda: fedseal.trace(MODEL, text),
        lambda: fedseal.Fingerprinter(text),
        lambda: fedseal.run(text, "unwritten"),
        lambda: fedseal.export(text, 0, "unwritten.safetensors"),
    ):
        with pytest.raises(FedsealError, match="key's text") as caught:
            call()
        assert not shows("".join(traceback.format_exception(caught.value)), text)
