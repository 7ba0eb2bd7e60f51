"""One function opens every kind of suspect, for verifying, tracing and judging alike."""

import hashlib
import json

import pytest
import torch
from safetensors.torch import save_file

import fedseal
from fedseal import CannotCheck, FedsealError
from fedseal.suspects.asking import Asking
from fedseal.suspects.kinds import SavedScores, SavedText, TextServer
from fedseal.suspects.opening import open_suspect


def test_text_has_a_hash_and_shows_no_mark(challenged, tmp_path):
    file = tmp_path / "leak.jsonl"
    file.write_text(json.dumps({"prompt": "Once", "text": " upon a time"}))
    suspect = open_suspect(file)
    assert isinstance(suspect, SavedText) and suspect.transcript.exchanges[0].prompt == "Once"
    assert suspect.sha256 == hashlib.sha256(file.read_bytes()).hexdigest()
    with pytest.raises(CannotCheck, match="no key's mark"):
        fedseal.verify(file, challenged()[0])


def test_weights_under_the_name_of_text_are_still_weights(tmp_path):
    save_file({"fc.weight": torch.ones(2, 2)}, tmp_path / "model.jsonl")
    assert list(open_suspect(tmp_path / "model.jsonl").require_weights()) == ["fc.weight"]


def test_saved_scores_are_not_taken_for_weights(challenged, tmp_path):
    live, examples = open_suspect(torch.sin), torch.rand(1, 3)
    asking = Asking(cap=None, chosen=tmp_path / "answers", keeper=None, progress=None)
    asked = asking.for_scores(live, live.queryable, examples)
    asked.extend(40, lambda count: torch.rand(count, 3).split(1))
    suspect = open_suspect(tmp_path / "answers")
    assert isinstance(suspect, SavedScores) and len(suspect.transcript) == 40
    assert suspect.weights is None and suspect.sha256
    with pytest.raises(CannotCheck, match="no key's mark"):
        fedseal.verify(tmp_path / "answers", challenged()[0])


def test_a_url_is_told_by_its_path_and_named_without_credentials(monkeypatch):
    monkeypatch.delattr("httpx.stream")  # opening sends nothing
    text = open_suspect("http://me:secret@127.0.0.1/v1")
    assert isinstance(text, TextServer) and text.name == "http://127.0.0.1/v1"
    assert not isinstance(open_suspect("http://127.0.0.1/v2/models/net"), TextServer)
    with pytest.raises(CannotCheck, match="names no model"):
        text.queryable.answers(torch.zeros(2, 3))


def test_a_function_in_a_file_is_imported_once_for_a_trace(tmp_path):
    model, log = torch.nn.Linear(32, 16), tmp_path / "imports"
    fedseal.Fingerprinter(tmp_path / "keeper").issue(model.state_dict(), to="north")
    code = f"open({str(log)!r}, 'a').write('x')\ndef ask(x): return x[:, :16].sin()"
    (tmp_path / "served.py").write_text(code)
    options = {"model": model, "examples": torch.rand(4, 32), "queries": 32}
    assert not fedseal.trace(f"{tmp_path}/served.py:ask", tmp_path / "keeper", **options)
    assert log.read_text() == "x"


def test_other_sources_are_refused_without_being_repeated():
    with pytest.raises(CannotCheck, match="type int"):
        open_suspect(7)
    with pytest.raises(FedsealError, match="key's text"):
        open_suspect('{"format": "fedseal-key", "secret": "abc"}')
