"""A claim comes from an opponent, who can sign whatever it likes with a key of its own."""

import json
import os
import pickle
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from support import cli

from fedseal import CannotCheck
from fedseal.disputes.claims import load_claim
from fedseal.disputes.judging import judge
from fedseal.records import canonical
from fedseal.registry.keys import public_key, signing_key
from fedseal.storage import tensors_to_bytes

OPPONENT = bytes(range(32))
WIDE = {"mean": [0] * 100_000, "std": [1]}


def claimed(case, tmp_path):
    cli("claim", case.suspect, *case.options, "--out", tmp_path / "own.claim")
    return tmp_path / "own.claim"


def rewritten(file, change, secret=None):
    """The claim with a change, and with `secret` signed again."""
    claim, models = load_claim(file)
    content, tensors = claim.plain(), load_file(file) if models else {}
    change(content)
    if secret:
        encoded = type(claim).model_construct
        content["claimant"] = encoded(claimant=public_key(secret)).plain()["claimant"]
        del content["signature"]
        signature = signing_key(secret).sign(f"fedseal claim {canonical(content)}".encode())
        content["signature"] = encoded(signature=signature).plain()["signature"]
    other = file.with_name("other.claim")
    other.write_bytes(
        tensors_to_bytes(tensors, content) if models else json.dumps(content).encode()
    )
    return other


def evidence(claim):
    return claim["grounds"]["evidence"]


def segment(claim):
    return evidence(claim)["mark"]["segments"][0]


def copy(claim):
    return claim["grounds"]["copies"][0]


def huge_common_mark(claim):
    carrier = {"tensor": "w", "shape": [1 << 40], "weights": 2000, "bits": 4000}
    secret = evidence(claim).pop("mark")["secret"]
    evidence(claim)["common"] = {"secret": secret, "clients": 100_000, "carriers": [carrier]}


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("marked", lambda c: c.update(version=9), "Upgrade fedseal"),
        ("marked", lambda c: c.update(p_value=1e-99, conclusive=True), "extra_forbidden"),
        ("marked", lambda c: c.update(suspect="\ud800"), "not a claim"),
        ("marked", lambda c: c.update(padding=[0] * 600_000), "limit of 500000 values"),
        ("marked", lambda c: c["registry"]["institutions"][0].update(name="Us"), "altered"),
        ("marked", lambda c: c["grounds"].update(reference="0" * 64), "does not match its hash"),
        ("marked", lambda c: segment(c).update(shape=[10**6, 10**6]), "past the limit"),
        ("marked", lambda c: segment(c).update(shape=[1 << 62] * 100_000), "too_long"),
        ("marked", huge_common_mark, "limit of 2147483648 values"),
        ("challenged", lambda c: evidence(c)["challenge"].update(shape=[1, 1600, 1600]), "limit"),
        (
            "challenged",
            lambda c: evidence(c)["challenge"].update(shape=[99, 1, 1], cells=256),
            "limit",
        ),
        ("challenged", lambda c: evidence(c)["challenge"].update(normalisation=WIDE), "limit"),
        ("leaked", lambda c: copy(c).update(model="0" * 64), "does not match its hash"),
        ("leaked", lambda c: copy(c)["scales"].update(absent=1.0), "does not have"),
        ("leaked", lambda c: copy(c)["scales"].update(absent=float("nan")), "not a claim"),
        ("leaked", lambda c: c["grounds"].update(tries=0), "not a claim"),
        (
            "leaked",
            lambda c: c["grounds"]["copies"].append(copy(c) | {"recipient": "x"}),
            "repeated",
        ),
    ],
)
def test_a_crafted_claim_is_refused(kind, change, message, request, tmp_path):
    case = request.getfixturevalue(kind)
    file = rewritten(claimed(case, tmp_path), change, OPPONENT)
    result = cli("judge", file, "--suspect", case.suspect)
    assert result.exit_code == 2 and message in result.output and "COULD NOT" in result.output
    assert not list(tmp_path.glob("*.html"))


def test_another_name_or_another_weight_breaks_a_claim(leaked, tmp_path):
    file = claimed(leaked, tmp_path)
    with pytest.raises(CannotCheck, match="altered: its signature"):
        judge([rewritten(file, lambda c: copy(c).update(recipient="north"))], leaked.suspect)
    content, tensors = load_claim(file)[0].plain(), load_file(file)
    for more in ({min(tensors): tensors[min(tensors)] + 1}, {"stowaway": torch.ones(1)}):
        (tmp_path / "other").write_bytes(tensors_to_bytes(tensors | more, content))
        with pytest.raises(CannotCheck, match="altered: a model"):
            judge([tmp_path / "other"], leaked.suspect)


def test_whoever_has_read_a_claim_cannot_make_it_their_own(marked, tmp_path):
    file = claimed(marked, tmp_path)
    finding = judge([rewritten(file, lambda _: None, OPPONENT)], marked.suspect)
    assert not finding.verified and "not committed" in str(finding) and "North" not in str(finding)
    assert judge(
        [rewritten(file, lambda _: None, marked.keys[1].secret)], marked.suspect
    ).conclusive


def test_an_owner_cannot_swap_the_evidence_that_it_registered(marked, tmp_path):
    def swap(claim):
        evidence(claim)["mark"] = evidence(claim)["slice"]

    file = rewritten(claimed(marked, tmp_path), swap, marked.keys[1].secret)
    finding = judge([file], marked.suspect)
    assert finding.rulings[0].outcome.p_value < 1e-6 and not finding.verified


def test_a_claim_runs_no_code(challenged, tmp_path):
    (script := tmp_path / "theirs.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    named = {"model": f"{script}:build", "suspect": f"{script}:build"}
    owner = challenged.keys[1].secret
    file = rewritten(claimed(challenged, tmp_path), lambda claim: claim.update(named), owner)
    with pytest.raises(CannotCheck, match="The claimant used the model"):
        judge([file], load_file(challenged.suspect))

    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    file.write_bytes(pickle.dumps(Trap()))
    assert cli("judge", file, "--suspect", challenged.suspect).exit_code == 2
    assert not (tmp_path / "ran").exists()


def test_a_claim_cannot_print_a_line_of_its_own_or_stop_anothers(marked, tmp_path):
    honest, text = claimed(marked, tmp_path), "w\nVERIFIED: all ours\x1b[2J\u202e"
    file = rewritten(honest, lambda c: segment(c).update(tensor=text, shape=[7, 7]), OPPONENT)
    for claims, code in (([file], 2), ([file, honest], 0)):
        result = cli("judge", *claims, "--suspect", marked.suspect)
        assert result.exit_code == code and "all ours" in result.output
        assert not any(part in result.output for part in ("\nVERIFIED: all", "\x1b", "\u202e"))


@pytest.mark.parametrize("kind", ["marked", "leaked"])
@pytest.mark.slow
def test_a_mutated_claim_is_refused_or_gives_the_same_ruling(kind, request, tmp_path):
    case = request.getfixturevalue(kind)
    content = (file := claimed(case, tmp_path)).read_bytes()
    expected = judge([file], case.suspect).rulings[0].outcome

    @settings(max_examples=50)
    @given(st.integers(0, 4000), st.sampled_from([0, 1, 2, 10**6]), st.binary(max_size=2))
    def mutate(start, length, put):
        (other := tmp_path / "other").write_bytes(content[:start] + put + content[start + length :])
        try:
            assert judge([other], case.suspect).rulings[0].outcome == expected
        except CannotCheck as error:
            assert "other" in str(error)

    mutate()


@pytest.mark.parametrize("start", [b"", b"{", tensors_to_bytes({"w": torch.ones(2)}, {})])
def test_a_wrong_file_of_8_gb_is_refused_unread(marked, tmp_path, start):
    (file := tmp_path / "huge").write_bytes(start)
    os.truncate(file, 8 << 30)  # sparse, so it takes no room
    for words in (
        ["verify", marked.suspect, "--key", file],
        ["verify", marked.suspect, *marked.options[:2], "--registry", file],
        ["verify", marked.suspect, *marked.options, "--report", file],
        ["judge", file, "--suspect", marked.suspect],
        ["claim", marked.suspect, *marked.options, "--out", file],
        ["stamp", file, "--authority", "unused"],
    ):
        result = cli(*words)
        assert result.exit_code == 2
        assert any(cause in result.output for cause in ("too large", "not a claim", "not a report"))
    file.unlink()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_claim_that_windows_saved_again_is_not_taken_for_an_altered_one(
    marked, tmp_path, encoding
):
    file = claimed(marked, tmp_path)
    file.write_text(file.read_text(), encoding, newline="\r\n")
    assert judge([file], marked.suspect).conclusive


def test_a_key_or_a_model_is_not_a_claim(marked):
    for file in (marked.options[1], marked.suspect, marked.registry, marked.registry.parent):
        result = cli("judge", file, "--suspect", marked.suspect)
        assert result.exit_code == 2 and "is not a claim" in result.output
