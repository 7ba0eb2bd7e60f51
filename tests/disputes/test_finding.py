"""The finding, as the accused's expert reads it."""

import hashlib
import html
import json
import re

import pytest
from release_support import fill, weights
from safetensors.torch import load_file, save_file
from support import ROOT, cli

import fedseal
from fedseal import FedsealError
from fedseal.disputes.claims import load_claim
from fedseal.disputes.finding_page import chance_in_words, with_powers_of_ten

LEGAL = {"south": "South <i>Clinic</i> Ltd", "west": "West Clinic Ltd"}


@pytest.fixture
def release(tmp_path):
    source = fill(tmp_path / "model", {"model.safetensors": weights(), "config.json": {}})
    names = ["north", "south", "west"]
    return fedseal.issue(source, names, tmp_path / "keys", tmp_path / "out", label="spring")


def text_of(page):
    body = page.read_text().partition("<body>")[2]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", body)).split())


def test_a_finding_of_a_leak_has_what_a_lawyer_files(release, authority, tmp_path):
    file, page, suspect = tmp_path / "a.claim", tmp_path / "a.html", release.copies["south"]
    fedseal.stamp(release.keys, authority.url)
    dated = {"keys": release.keys, "registry": release.keys / "registry.json"}
    fedseal.claim(suspect, file, **dated, accused=LEGAL, found_at="a public forum")
    options = ["--case-reference", "A 12/3", "--arbiter", "The expert", "--out", page, "--json"]
    result = cli("judge", file, "--suspect", suspect, "--certificates", authority.root, *options)
    found, text = json.loads(result.stdout), text_of(page)
    assert found["rests_on_keeper"] is True and found["claims"][0]["rests_on_keeper"] is True
    assert "claim is conclusive" in found["summary"][1]
    assert found["summary"][2].startswith("It rests on the keeper's word.")
    (delivery,) = fedseal.copies(release.keys, to="south")
    for said in (
        *found["summary"],
        "Case reference A 12/3 the arbiter",
        f"“south” {LEGAL['south']} the claimant",
        "a public forum the claimant",
        f"Release spring Issued, by the claimant's own clock {delivery.time:%Y-%m-%d %H:%M:%S}",
        f"Hash of the unmarked model {delivery.models[0]}",
        f"{delivery.files['model.safetensors']} Compared with the suspect Each of its files",
        "also tested 2 other recipients",
        "signed by “notary”",
        "Score How strongly",
        "Name The expert Place and date Signature",
    ):
        assert said in text
    for unexplained in ("round 1", "CN=", "zeros", "e-290", "adapter", "rival", "trained copy"):
        assert unexplained not in text.replace(str(tmp_path), "")
    assert LEGAL["west"].encode() not in file.read_bytes()


def test_a_finding_says_if_it_is_not_conclusive_or_not_upheld(tmp_path):
    keeper = fedseal.Fingerprinter(tmp_path / "keys", secret=bytes(32))
    copy, file = keeper.issue(weights(), "south", round=3), tmp_path / "a.claim"
    assert "rests on the keeper's word" in str(fedseal.claim(copy, file, keys=keeper.folder))
    finding = fedseal.judge(file, copy, out=tmp_path / "a.html")
    assert finding and finding.rests_on_keeper and "not conclusive" in finding.summary()[1]
    assert "round 3, which counts the rounds of training" in text_of(tmp_path / "a.html")
    finding = fedseal.judge(file, weights())
    assert "not upheld" in finding.summary()[1] and "keeper's word" in finding.summary()[2]


def test_a_mark_rests_on_no_keeper_and_has_no_terms_of_a_leak(marked, tmp_path):
    file, page = tmp_path / "a.claim", tmp_path / "a.html"
    cli("claim", marked.suspect, *marked.options, "--out", file, "--accused", "Other Ltd")
    finding = fedseal.judge(file, marked.suspect, out=page)
    assert finding.to_dict()["rests_on_keeper"] is False
    assert "This claim is conclusive:" in finding.summary()[1]
    assert finding.summary()[2].startswith("It does not rest on a keeper's word.")
    text = text_of(page)
    assert "Accused Other Ltd the claimant" in text and "Bit One yes-or-no" in text
    assert hashlib.sha256(marked.suspect.read_bytes()).hexdigest() in text
    assert not any(word in text for word in ("Fingerprint", "Score", "delivery", "rival"))


def test_a_colluder_who_is_left_out_of_a_claim_is_counted_and_not_named(release, tmp_path):
    north, south = (load_file(release.copies[n] / "model.safetensors") for n in ("north", "south"))
    save_file({n: (north[n] + south[n]) / 2 for n in north}, mean := tmp_path / "m.safetensors")
    fedseal.claim(mean, file := tmp_path / "a.claim", keys=release.keys, recipients="south")
    finding = fedseal.judge(file, mean, out=tmp_path / "a.html")
    assert "2 other recipients, and that the suspect was traced to 1 of them" in str(finding)
    assert "Compared with the suspect" not in text_of(tmp_path / "a.html")
    assert "north" not in json.dumps(load_claim(file)[0].account.plain())


@pytest.mark.parametrize(
    ("accused", "cause"),
    [
        ("North Ltd", "Say which recipient"),
        ({"suoth": "South Ltd"}, "Did you mean 'south'"),
        ({"south": " "}, "printable"),
        ({"south": "South\u202e"}, "printable"),
    ],
)
def test_a_legal_name_never_stands_beside_anothers_fingerprint(accused, cause, release, tmp_path):
    file, suspect = tmp_path / "a.claim", release.copies["south"]
    with pytest.raises(FedsealError, match=cause):
        fedseal.claim(suspect, file, keys=release.keys, accused=accused)
    fedseal.claim(suspect, file, keys=release.keys)
    with pytest.raises(FedsealError, match=cause):
        fedseal.judge(file, suspect, accused=accused)


def test_an_older_claim_gives_a_finding_that_says_what_it_lacks(tmp_path):
    stored, page = ROOT / "tests/stored/v3/fingerprints", tmp_path / "a.html"
    finding = fedseal.judge(stored / "leak.claim", stored / "south-round-1.safetensors", out=page)
    assert finding.rests_on_keeper and "does not say when" in text_of(page)
    assert fedseal.copies(stored / "keys").deliveries[1].models[0] in text_of(page)


@pytest.mark.parametrize(
    ("p_value", "words"),
    [
        (1, "more than 1 in 10"),
        (1e-6, "at most 1 in 1,000,000"),
        (2e-6, "at most 1 in 100,000"),
        (2e-24, "less than 1 in a trillion (at most 1 in 10²³)"),
        (8e-31, "less than 1 in a trillion trillion (at most 1 in 10³⁰)"),
        (1e-300, "less than 1 in a trillion trillion (at most 1 in 10²⁹⁰)"),
    ],
)
def test_the_chance_in_words_is_never_overstated(p_value, words):
    assert chance_in_words(p_value) == words


def test_only_p_values_become_powers_of_ten():
    line = with_powers_of_ten("lr-1e-05.pt: p = 2.5e-31. A verdict needs 1e-06 or less")
    assert line == "lr-1e-05.pt: p = 2.5\xa0×\xa010⁻³¹. A verdict needs 10⁻⁶ or less"
