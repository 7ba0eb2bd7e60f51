"""A thief who has the public base, and cancels the score outside the leading directions."""

import pytest
import torch
from safetensors.torch import save_file
from support import cli

import fedseal
from fedseal import Fingerprinter
from fedseal.fingerprints import by_weights
from fedseal.simulation.attacks.leaking import against_base
from tests.fingerprints.test_tracing import network, trained


@pytest.fixture(scope="module")
def issued(tmp_path_factory):
    torch.manual_seed(0)
    base = trained(network().state_dict(), 0, steps=30)
    tuned = trained(base, 1, steps=100, decay=0)
    keeper = Fingerprinter(tmp_path_factory.mktemp("keeper"), secret=b"hiding")
    return keeper.folder, base, tuned, [keeper.issue(tuned, to=name) for name in "abc"][1]


def cancelled(issued, rank):
    """The thief is as lucky as can be: its factor brings the score of the whole to zero."""
    folder, base, _, copy = issued
    low, high = 0.0, 1.0
    for _ in range(10):
        suspect = against_base(copy, base, rank, middle := (low + high) / 2)
        found = fedseal.trace(suspect, folder)
        if not found:
            return suspect
        low, high = (middle, high) if found.leaks[0].share > 0 else (low, middle)
    raise AssertionError("No factor hides the thief from the test of the whole.")


@pytest.mark.parametrize("rank", [2, 8])
def test_the_leading_part_names_a_thief_whom_the_whole_does_not(
    issued, rank, monkeypatch, tmp_path
):
    folder, base, tuned, _ = issued
    with monkeypatch.context() as patch:
        patch.setattr(by_weights, "RANKS", ())
        suspect = cancelled(issued, rank)
    assert fedseal.trace(suspect, folder, base).recipients == ("b",)
    assert not fedseal.trace(against_base(tuned, base, rank, 0.1), folder, base)
    save_file(suspect, file := tmp_path / "suspect.safetensors")
    save_file(base, public := tmp_path / "base.safetensors")
    cli("claim", file, "--keys", folder, "--base", public, "--out", tmp_path / "claim")
    assert cli("judge", tmp_path / "claim", "--suspect", file, "--base", public).exit_code == 0


def test_taking_off_too_much_is_evidence_too(issued):
    folder, base, _, copy = issued
    (leak,) = fedseal.trace(against_base(copy, base, 8, 1.0), folder).leaks
    assert leak.recipient == "b" and leak.share < -0.3
