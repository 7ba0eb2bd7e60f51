"""`hf://` names a suspect or a base for every command, pinned to its commit."""

import json
import logging
import shutil
import time
from email.utils import formatdate
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from support import ROOT, cli

import fedseal
from fedseal.disputes.claims import load_claim
from fedseal.suspects.hub.address import Address
from fedseal.suspects.opening import open_base, open_suspect

TOKEN = "hf_" + "s3cret" * 6
RUN = ROOT / "tests/stored/v1/robwe"


@pytest.fixture
def model(tmp_path):
    (folder := tmp_path / "model").mkdir()
    save_file({"fc.weight": torch.randn(100, 200)}, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("hf://org/name", ("org/name", "main", "")),
        ("HF://org/name/", ("org/name", "main", "")),
        ("hf://org/name.v2@v1.0/sub/a b.gguf", ("org/name.v2", "v1.0", "sub/a b.gguf")),
        ("hf://org/name@refs/pr/7/x.bin", ("org/name", "refs/pr/7", "x.bin")),
        (
            "https://huggingface.co/org/name/blob/v1/a%20b.gguf?download=true",
            ("org/name", "v1", "a b.gguf"),
        ),
    ],
)
def test_an_address_has_a_repository_a_revision_and_a_file(text, expected):
    assert Address.parse(text) == Address(*expected)


@given(
    st.from_regex(r"\w[\w.-]{0,5}(/\w{1,4})?", fullmatch=True), st.sampled_from(["", "a/b c.gguf"])
)
def test_a_printed_address_is_read_back(revision, path):
    address = Address("org/name", revision, path)
    assert Address.parse(str(address)) == address


@pytest.mark.parametrize(
    "text", ["hf://name", "hf://../x", f"hf://me:{TOKEN}@a/b", f"hf://a/b@{TOKEN}"]
)
def test_a_wrong_address_is_refused_unsent_and_unquoted(hub, text):
    with pytest.raises(fedseal.CannotCheck, match="is named hf://ORG/NAME") as caught:
        open_suspect(text)
    assert TOKEN not in str(caught.value) and not hub.requests


def test_a_claim_and_its_finding_record_the_commits(hub, model, tmp_path):
    release = fedseal.issue(model, ["north", "south"], tmp_path / "keys", tmp_path / "copies")
    leak = f"hf://thief/leak@{hub.publish('thief/leak', tmp_path / 'copies/south')}"
    base = f"hf://lab/base@{hub.publish('lab/base', model)}"
    file = tmp_path / "leak.claim"
    assert cli("claim", "hf://lab/base", "--keys", release.keys, "--out", file).exit_code == 1
    assert cli("claim", "hf://thief/leak", "--keys", release.keys, "--out", file).exit_code == 0
    claim = load_claim(file)[0]
    assert claim.suspect == leak
    assert claim.suspect_sha256 == open_suspect(tmp_path / "copies/south").sha256

    hub.publish("thief/leak", model)  # the thief covers its tracks
    assert not fedseal.judge(file, "hf://thief/leak")
    judged = cli("judge", file, "--suspect", leak, "--base", "hf://lab/base", "--json")
    answer = json.loads(judged.stdout)
    assert answer["recipients"] == ["south"] and answer["claims"][0]["same_suspect"]
    assert f"--suspect {leak} --base {base}" in Path(answer["finding"]).read_text()


def test_a_mark_is_verified_in_one_file_of_a_repository(hub, tmp_path):
    (folder := tmp_path / "repository").mkdir()
    fedseal.export(RUN, 0, folder / "client.safetensors")
    shutil.copy(RUN / "models/global.safetensors", folder)
    commit, key = hub.publish("a/b", folder), RUN / "keys/client-0.key"
    verdict = fedseal.verify("hf://a/b/client.safetensors", key)
    assert verdict and verdict.suspect == f"hf://a/b@{commit}/client.safetensors"
    assert not any("global" in path for path, _ in hub.requests)
    assert not fedseal.verify("hf://a/b/client.safetensors", RUN / "keys/client-1.key")
    shown = fedseal.verify("hf://a/b", key, base="hf://a/b/client.safetensors")
    assert not shown and shown.base == verdict.suspect


def test_a_base_is_only_the_main_model_whatever_else_is_cached(hub, model):
    alone = open_suspect(model).sha256
    torch.save({"fc.weight": torch.randn(100, 200)}, model / "pytorch_model.bin")
    hub.publish("a/b", model)
    assert open_base("hf://a/b").sha256 == alone
    assert not any(path.endswith(".bin") for path, _ in hub.requests)
    assert open_suspect("hf://a/b").sha256 == open_suspect(model).sha256 != alone
    assert open_base("hf://a/b").sha256 == alone


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("hf://no/such", "does not exist, or is private"),
        ("hf://a/b@v9", "a revision that the repository does not have"),
        ("hf://a/b/other.gguf", "a file that the repository does not have"),
        ("hf://a/gated", "is gated"),
        ("hf://a/broken", r"hf://a/broken@\w{40}/model.safetensors is truncated or damaged"),
        (Path("hf://a/b"), "not as a Path"),
    ],
)
def test_what_cannot_be_fetched_says_why(hub, model, address, cause):
    file = model / "model.safetensors"
    file.write_bytes(file.read_bytes()[:999])
    for name, token in (("a/b", None), ("a/broken", None), ("a/gated", TOKEN)):
        hub.publish(name, model, token=token)
    with pytest.raises(fedseal.CannotCheck, match=cause):
        open_suspect(address)


def test_a_file_name_cannot_leave_the_folder(hub, model):
    commit = hub.publish("a/b", model)
    hub.repositories["a/b"].commits[commit]["../../x.safetensors"] = model / "model.safetensors"
    with pytest.raises(fedseal.CannotCheck, match="unsafe name"):
        open_suspect("hf://a/b")


def test_the_token_opens_a_gate_and_is_never_shown(hub, model, monkeypatch, caplog, pauses):
    caplog.set_level(logging.DEBUG, "fedseal")
    hub.publish("a/gated", model, token=TOKEN)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert open_suspect("hf://a/gated").weights and hub.tokens_seen == {f"Bearer {TOKEN}"}
    monkeypatch.setenv("HF_TOKEN", f"{TOKEN}\x0b!")  # the HTTP library quotes an illegal header
    with pytest.raises(fedseal.CannotCheck) as caught:
        open_suspect("hf://a/gated")
    assert TOKEN not in f"{caught.value} {caplog.text}"


def test_a_full_disk_is_found_before_the_download(hub, model, monkeypatch):
    hub.publish("a/b", model)
    usage = shutil.disk_usage(model)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(fedseal.CannotCheck, match="HF_HUB_CACHE"):
        open_suspect("hf://a/b")
    assert hub.bytes_served < 1000


@pytest.mark.parametrize("form", ["seconds", "date", "RateLimit"])
def test_a_refused_request_waits_as_long_as_it_is_told(hub, model, pauses, form):
    hub.publish("a/b", model)
    headers = {
        "seconds": {"Retry-After": 60},
        "date": {"Retry-After": formatdate(time.time() + 60, usegmt=True)},
        "RateLimit": {"RateLimit": '"api";r=0;t=60'},
    }
    refusals = [(429, headers[form])]
    hub.interfere = lambda path: refusals and refusals.pop()
    assert open_suspect("hf://a/b").weights
    assert pauses == [pytest.approx(60, abs=10)]


def test_a_spent_allowance_is_waited_out_before_any_refusal(hub, model, pauses):
    hub.publish("a/b", model)
    hub.headers = {"RateLimit": '"api";r=1;t=60'}
    assert open_suspect("hf://a/b") and not pauses
    hub.headers = {"RateLimit": '"api";r=0;t=60'}
    assert open_suspect("hf://a/b") and min(pauses) > 50
