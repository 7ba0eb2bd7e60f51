"""Honest claims, from the claimant's folder to the arbiter's."""

import base64
import hashlib
import json
import shutil
import time
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import ROOT, cli

import fedseal
from fedseal.fingerprints.folder import KeeperFolder
from fedseal.registry.commitments import Commitment
from fedseal.registry.keys import Key, Secrets, bare_server_key, load_key
from fedseal.registry.registry import Registry, load_registry
from fedseal.watermarks.placement import private_mark

V1 = ROOT / "tests/stored/v1"


def claimed(case, file, *more):
    result = cli("claim", case.suspect, *case.options, "--out", file, *more)
    assert result.exit_code == 0, result.output
    return file


def judged(*words):
    result = cli("judge", *words, "--json")
    return result.exit_code, json.loads(result.stdout)


def holds(file, secret):
    content = file.read_bytes()
    return any(
        form in content for form in (secret, secret.hex().encode(), base64.b64encode(secret))
    )


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(Path(file).read_text())

    def handle_starttag(self, tag, _):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("kind", ["marked", "challenged", "leaked"])
def test_an_honest_claim_is_conclusive_in_an_empty_folder(kind, request, tmp_path, monkeypatch):
    case, court = request.getfixturevalue(kind), tmp_path / "court"
    assert claimed(case, court / "own.claim").stat().st_mode & 0o077 == 0
    shutil.copy(case.suspect, court / "found.safetensors")
    shutil.copy(case.innocent, court / "innocent.safetensors")
    for folder in set(tmp_path.iterdir()) - {court}:
        shutil.rmtree(folder, ignore_errors=True)
    monkeypatch.chdir(court)
    code, found = judged("own.claim", "--suspect", "found.safetensors")
    assert (code, found["verified"], found["conclusive"]) == (0, True, True)
    assert found["recipients"] == ["south"] * (kind == "leaked")
    text = Page(found["finding"]).text
    for file in ("own.claim", "found.safetensors"):
        assert hashlib.sha256(Path(file).read_bytes()).hexdigest() in text
    assert all(said in text for said in ("VERIFIED: found", "trillion", "not checked", "unproven"))
    code, found = judged("own.claim", "--suspect", "innocent.safetensors")
    assert (code, found["verified"], found["conclusive"]) == (1, False, False)
    assert "made about another file" in Page(found["finding"]).text
    code, found = judged(
        "own.claim", "--suspect", "found.safetensors", "--base", "found.safetensors"
    )
    assert code == 1 and "public model shows" in str(found)


@pytest.mark.parametrize("kind", ["marked", "challenged"])
def test_a_claim_holds_no_signing_secret_and_nothing_of_another_client(kind, request, tmp_path):
    case = request.getfixturevalue(kind)
    file, (server, own, other) = claimed(case, tmp_path / "own.claim"), case.keys
    found = judged(file, "--suspect", case.suspect)[1]
    assert holds(file, (own.mark or own.challenge).secret)
    assert not holds(Path(found["finding"]), (own.mark or own.challenge).secret)
    others = [proof.record for key in (server, other) for proof in key.proofs()]
    secrets = [
        record.secret for record in (server, own, other, *others) if hasattr(record, "secret")
    ]
    assert not any(holds(file, secret) for secret in secrets) and "decoy" not in file.read_text()
    assert found["p_value"] == fedseal.verify(case.suspect, own).p_value


def test_a_claim_of_a_leak_holds_only_the_accuseds_secrets(leaked, tmp_path):
    north, south = load_file(leaked.innocent), load_file(leaked.suspect)
    save_file({name: (north[name] + south[name]) / 2 for name in north}, leaked.suspect)
    kept = KeeperFolder(leaked.folder)
    for accused, options in ((["north", "south"], []), (["south"], ["--recipient", "south"])):
        file = claimed(leaked, tmp_path / "own.claim", *options)
        assert [name for name in kept.recipients if holds(file, kept.secret_of(name))] == accused
        assert judged(file, "--suspect", leaked.suspect)[1]["recipients"] == accused
        assert not holds(file, kept.secret)


@pytest.mark.slow
def test_a_leak_that_only_answers_is_judged_by_the_arbiters_own_queries(leaked, tmp_path):
    (tmp_path / "served.py").write_text(
        "from safetensors.torch import load_file\n"
        "from fedseal.models.build import Blueprint\n"
        "def answering(file):\n"
        "    model = Blueprint(name='mlp', shape=(1, 8, 8), classes=10, width=64).build().eval()\n"
        "    model.load_state_dict(load_file(file))\n"
        "    return lambda images: model(images)\n"
        f"leak, other = answering({str(leaked.suspect)!r}), answering({str(leaked.innocent)!r})\n"
    )
    np.save(tmp_path / "form.npy", np.zeros((2, 1, 8, 8), "float32"))
    leaked.suspect, asking = f"{tmp_path}/served.py:leak", ["--examples", tmp_path / "form.npy"]
    file = claimed(leaked, tmp_path / "own.claim", "--model", "mlp", *asking)
    code, found = judged(file, "--suspect", leaked.suspect, *asking)
    assert (code, found["conclusive"], found["recipients"]) == (0, True, ["south"])
    other = ["--suspect", f"{tmp_path}/served.py:other", "--queries", 256]
    assert judged(file, *other, *asking)[0] == 1
    (saved,) = (leaked.folder / "answers").iterdir()
    code, found = judged(file, "--suspect", saved)
    assert (code, found["conclusive"]) == (0, False) and "picked" in found["summary"][0]


@pytest.mark.parametrize("scheme", ["robwe", "sanitizer"])
def test_a_version_1_registry_gets_the_signing_secret_only_on_request(scheme, tmp_path):
    suspect = fedseal.export(V1 / scheme, 0, tmp_path / "suspect.safetensors")
    key, file = V1 / scheme / "keys/client-0.key", tmp_path / "own.claim"
    dated = ["--registry", V1 / scheme / "registry.json"]
    refused = cli("claim", suspect, "--key", key, "--out", file, *dated)
    assert refused.exit_code == 2 and "--reveal-secret" in refused.output and not file.exists()
    for options in ([], dated):
        said = cli(
            "claim", suspect, "--key", key, "--out", file, *options, "--reveal-secret"
        ).output
        code, found = judged(file, "--suspect", suspect)
        assert code == 0 and found["claims"][0]["committed"] is (True if options else None)
        assert holds(file, load_key(key).secret) == bool(options) == ("signing secret" in said)
        assert ("signing secret" in Page(found["finding"]).text) == bool(options)


def test_a_newer_registry_never_gets_the_signing_secret(marked, tmp_path):
    file = claimed(marked, tmp_path / "own.claim", "--reveal-secret")
    assert not holds(file, load_key(marked.options[1]).secret)


def test_a_stored_claim_that_holds_its_signing_secret_is_upheld(tmp_path):
    file = ROOT / "tests/stored/v2/disputes/signing-secret.claim"
    assert holds(file, load_key(V1 / "robwe/keys/client-0.key").secret)
    for client, is_upheld in ((0, True), (1, False)):
        suspect = fedseal.export(V1 / "robwe", client, tmp_path / f"{client}.safetensors")
        found = judged(file, "--suspect", suspect, "--out", tmp_path / f"{client}.html")[1]
        assert found["verified"] == is_upheld and found["claims"][0]["committed"]


def test_the_servers_claim_lists_the_slices(marked, tmp_path):
    marked.options[1] = marked.options[1].with_name("server.key")
    code, found = judged(claimed(marked, tmp_path / "own.claim"), "--suspect", marked.innocent)
    assert code == 0 and "Heart Consortium" in found["summary"][0] and "held: 0-1" in str(found)


def test_names_stay_text_in_the_finding(marked, tmp_path):
    name = "<script>alert(1)</script><img src=x>"
    keeper, suspect = fedseal.Fingerprinter(tmp_path / "keeper"), tmp_path / "<i>.safetensors"
    save_file(keeper.issue(load_file(marked.suspect), to=name), suspect)
    cli("claim", suspect, "--keys", tmp_path / "keeper", "--out", leak := tmp_path / "leak.claim")
    found = judged(leak, claimed(marked, tmp_path / "own.claim"), "--suspect", suspect)[1]
    page = Page(found["finding"])
    assert (
        name in page.text and "North <b>Clinic</b> & Co" in page.text and "small-mlp" in page.text
    )
    assert not page.tags & {"script", "img", "i"}


def test_no_claim_is_written_that_would_fail_and_no_other_file_is_replaced(
    marked, leaked, tmp_path
):
    file = tmp_path / "own.claim"
    assert cli("claim", marked.innocent, *marked.options, "--out", file).exit_code == 1
    assert cli("claim", marked.innocent, *leaked.options, "--out", file).exit_code == 1
    foreign = [*marked.options[:2], "--registry", V1 / "sanitizer/registry.json"]
    assert cli("claim", marked.suspect, *foreign, "--out", file).exit_code == 1
    assert cli("claim", marked.suspect, "--out", file).exit_code == 2 and not file.exists()
    key = marked.options[1]
    assert cli("claim", marked.suspect, *marked.options, "--out", key).exit_code == 2
    result = cli("judge", claimed(marked, file), "--suspect", marked.suspect, "--out", key)
    assert result.exit_code == 2 and load_key(key) == marked.keys[1]


def test_a_disguised_suspect_is_judged_with_the_claimants_copy_as_an_indication(marked, tmp_path):
    own_copy, weights = shutil.copy(marked.suspect, tmp_path), load_file(marked.suspect)
    head = marked.keys[1].mark.segments[0].tensor
    before = max(name for name in weights if name.endswith("weight") and name != head)
    order = torch.arange(len(weights[before])).roll(1)
    for name in (before, before.replace("weight", "bias")):
        weights[name] = weights[name][order]
    save_file(weights | {head: weights[head][:, order]}, marked.suspect)
    file = claimed(marked, tmp_path / "own.claim", "--reference", own_copy)
    code, found = judged(file, "--suspect", marked.suspect)
    assert (code, found["conclusive"]) == (0, False) and "indication" in found["summary"][0]


def thiefs_claim(marked, folder, authority, bits=100):
    """The thief adds its own mark to the stolen model, and registers it as an owner would."""
    weights, server = load_file(marked.suspect), bare_server_key("robwe", Secrets(None))
    layer, secret = min(name for name in weights if name.endswith("weight")), Secrets(None).of(0)
    mark = private_mark(secret, {layer: tuple(weights[layer].shape)}, bits, 0.5)
    mark.project(weights)
    save_file(weights, marked.suspect)
    key = Key(scheme="robwe", client=0, secret=secret, federation=server.federation, mark=mark)
    key.save(folder / "keys/client-0.key")
    Registry.gather(server, [Commitment.to(key)]).save(folder / "registry.json")
    cli("stamp", folder / "registry.json", "--authority", authority.url)
    options = ["--key", folder / "keys/client-0.key", "--registry", folder / "registry.json"]
    assert cli("claim", marked.suspect, *options, "--out", folder / "thief.claim").exit_code == 0
    return folder / "thief.claim"


def test_a_thief_who_adds_and_registers_a_mark_loses_to_the_earlier_stamp(
    marked, authority, tmp_path
):
    cli("stamp", marked.registry, "--authority", authority.url)
    time.sleep(1)  # times are read to the second
    thief = thiefs_claim(marked, tmp_path / "thief", authority)
    owner = claimed(marked, tmp_path / "owner.claim")
    for claims in ((thief, owner), (owner, thief)):
        code, found = judged(*claims, "--suspect", marked.suspect, "--certificates", authority.root)
        assert [claim["conclusive"] for claim in found["claims"]] == [True, True]
        assert (code, found["first"]) == (0, str(owner))
        assert f"Dated first: {owner}, by North" in Page(found["finding"]).text
    found = judged(thief, owner, "--suspect", marked.suspect)[1]
    assert found["first"] is None and "--certificates" in str(found)


@pytest.mark.parametrize(
    ("which", "bits"), [(1, 100), (0, 30)], ids=["own authority", "indication"]
)
def test_an_earlier_stamp_that_proves_nothing_does_not_win(
    marked, authorities, tmp_path, which, bits
):
    thief = thiefs_claim(marked, tmp_path / "thief", authorities[which], bits)
    cli("stamp", marked.registry, "--authority", authorities[0].url)
    owner = claimed(marked, tmp_path / "owner.claim")
    options = ["--suspect", marked.suspect, "--certificates", authorities[0].root]
    found = judged(thief, owner, *options)[1]
    assert found["claims"][0]["verified"] and found["first"] == str(owner)


def test_a_stamp_or_a_digest_does_not_date_a_key_that_was_appended_later(
    marked, authority, tmp_path
):
    server, own, other = marked.keys
    marked.registry.unlink()
    founded = Registry.gather(server, [Commitment.to(other)]).save(marked.registry)
    options = ["--suspect", marked.suspect, "--certificates", authority.root]
    for is_dated in (False, True):
        cli("stamp", marked.registry, "--authority", authority.url)
        load_registry(marked.registry).join(server, Commitment.to(own)).save(marked.registry)
        code, found = judged(file := claimed(marked, tmp_path / "own.claim"), *options)
        assert code == 0 and bool(found["claims"][0]["dated"]) == is_dated
    assert judged(file, *options, "--digest", founded.digest)[0] == 1
    assert judged(file, *options, "--digest", load_registry(marked.registry).digest)[0] == 0
    assert judged(file, *options, "--digest", "0" * 64)[0] == 2


def test_a_keepers_stamp_dates_its_recipients_and_models(leaked, authority, tmp_path):
    assert cli("stamp", leaked.folder, "--authority", authority.url).exit_code == 0
    file = claimed(leaked, tmp_path / "own.claim", "--registry", leaked.folder / "registry.json")
    result = cli("judge", file, "--suspect", leaked.suspect, "--certificates", authority.root)
    for part in ("key existed by", "secret of “south” existed by", "The unmarked model"):
        assert part in result.output
    foreign = ["--registry", V1 / "robwe/registry.json", "--out", file]
    assert cli("claim", leaked.suspect, *leaked.options, *foreign).exit_code == 1
