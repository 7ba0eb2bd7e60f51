"""Keepers and claims of each format version. The files are never made again."""

import shutil

import pytest
import torch
from safetensors.torch import load_file
from support import ROOT, assert_close

import fedseal
from fedseal import Fingerprinter
from fedseal.disputes.judging import judge
from fedseal.fingerprints.folder import RECORD_VERSION, KeeperFolder

FIRST, SECOND = ROOT / "tests/stored/v2/fingerprints", ROOT / "tests/stored/v3/fingerprints"


@pytest.mark.parametrize(("stored", "number"), [(FIRST, 2), (SECOND, 1)])
def test_a_stored_keeper_traces_its_old_copy_and_issues_it_again(tmp_path, stored, number):
    folder = shutil.copytree(stored / "keys", tmp_path / "keys")
    leaked = load_file(stored / f"south-round-{number}.safetensors")
    found = fedseal.trace(leaked, folder)
    assert found.recipients == ("south",) and found.leaks[0].round == number and found.conclusive
    models = list(KeeperFolder(folder).models.values())
    assert models[0].restored and models[0].recipients == {"north": 1, "south": 1}
    unmarked = dict(models[number - 1].weights())
    assert_close(Fingerprinter(folder).issue(unmarked, to="south"), leaked, 0)
    before = (stored / "keys/record.jsonl").read_bytes()
    assert (folder / "record.jsonl").read_bytes().startswith(before)
    assert fedseal.copies(folder).deliveries[-1].is_resend


def test_a_version_1_keeper_gives_a_newcomer_a_relative_offset_and_traces_both(tmp_path):
    folder = shutil.copytree(FIRST / "keys", tmp_path / "keys")
    unmarked = dict(list(KeeperFolder(folder).models.values())[-1].weights())
    copy = Fingerprinter(folder).issue(unmarked, to="east")
    assert all(torch.equal(copy[name].sign(), unmarked[name].sign()) for name in copy)
    assert KeeperFolder(folder).version == RECORD_VERSION
    assert fedseal.trace(copy, folder).recipients == ("east",)
    assert fedseal.trace(FIRST / "south-round-2.safetensors", folder).recipients == ("south",)


def test_a_version_2_claim_is_upheld():
    assert judge([SECOND / "leak.claim"], SECOND / "south-round-1.safetensors").conclusive
    for unmarked in (SECOND / "keys/models").iterdir():
        assert not judge([SECOND / "leak.claim"], unmarked).verified
